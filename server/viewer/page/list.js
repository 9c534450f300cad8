// The list on the left, of groups or of held-out tasks, and the keys that move through it and the episodes.
import { go, place } from "./address.js";
import { byId, counted, element, fill, isOutdated } from "./dom.js";

const list = byId("groups");
export const CLOSED = { open: null, episode: null };

// Draws one page. Each row has an `id`, a `preview`, its `kind` and a function that returns its `facts`.
export function showList({ total, page_size: size }, rows, noun) {
  const first = Number(place().page ?? 0) * size;
  const range = total > size && rows.length ? `${first + 1}–${first + rows.length} of ` : "";
  byId("found").textContent = total ? range + counted(total, noun) : `No ${noun} matches`;
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + size >= total;
  if (!isOutdated(list, rows)) return;
  list.hadFocus ||= list.contains(document.activeElement);
  fill(list, rows.map((row) => element("li", {}, element("button", { "data-id": row.id, click: () => go({ ...CLOSED, open: row.id }) },
    element("span", { class: "facts" }, row.facts()), element("span", { class: "preview" }, distinctPart(row, rows))))));
}

// Marks the open row or episode. It is the only one that Tab stops at, and the focus follows it.
export function mark(container, id) {
  const buttons = [...container.querySelectorAll("button")];
  const chosen = buttons.find((button) => button.dataset.id === id) ?? buttons[0];
  for (const button of buttons) {
    button.setAttribute("aria-pressed", button.dataset.id === id);
    button.tabIndex = button === chosen ? 0 : -1;
  }
  const moved = container.chosen !== chosen?.dataset.id;
  if (container.hadFocus || container.contains(document.activeElement)) chosen?.focus({ preventScroll: !moved });
  else if (moved && chosen && container === list) list.scrollTop = chosen.offsetTop - list.offsetTop - list.clientHeight / 3;
  Object.assign(container, { hadFocus: false, chosen: chosen?.dataset.id });
}

// The row to open when the address names none. After a step back over a page's edge, that is the last one.
let fromBelow = false;
export function defaultRow(rows) {
  const row = rows.at(fromBelow ? -1 : 0);
  fromBelow = false;
  return row?.id;
}

// An environment's prompts usually share a prefix, so the list shows each from the first word that differs.
function distinctPart({ kind, preview }, rows) {
  let shared = preview.length;
  for (const other of rows.filter((row) => row.kind === kind && row.preview && row.preview !== preview)) {
    const parting = preview.split("").findIndex((unit, index) => unit !== other.preview[index]);
    shared = Math.min(shared, parting < 0 ? shared : parting);
  }
  const start = shared < preview.length ? preview.lastIndexOf(" ", shared - 1) + 1 : 0;
  return start > 20 ? `… ${preview.slice(start)}` : preview;
}

const turnPage = (change, more = {}) => go({ page: Number(place().page ?? 0) + change || null, ...more });

// Opens the neighbour of the open row or episode. The address is used, since the drawing may lag behind the keys.
function move(container, id, change) {
  const buttons = [...container?.querySelectorAll("button") ?? []];
  const index = buttons.findIndex((button) => button.dataset.id === id);
  const next = buttons[index < 0 ? 0 : index + change];
  if (id == null) return; // the page is about to open one
  if (next) {
    next.focus();
    next.click();
  } else if (container === list && !byId(change > 0 ? "next" : "previous").disabled) {
    [fromBelow, list.hadFocus] = [change < 0, true];
    turnPage(change, CLOSED);
  }
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  if (event.key === "Escape") return list.querySelector("[tabindex='0']")?.focus();
  if (event.target.matches("input, select")) return;
  const arrows = { ArrowDown: "j", ArrowUp: "k", ArrowRight: "l", ArrowLeft: "h" };
  const key = (event.target.closest("#groups, #episodes") && arrows[event.key]) || event.key;
  if (key === "j" || key === "k") move(list, place().open, key === "j" ? 1 : -1);
  else if (key === "l" || key === "h") move(byId("episodes"), place().episode, key === "l" ? 1 : -1);
  else if (key === "/") document.querySelector("form:not([hidden]) [name=text]").focus();
  else return;
  event.preventDefault();
});
byId("previous").addEventListener("click", () => turnPage(-1));
byId("next").addEventListener("click", () => turnPage(1));
