// Draws the page from its address and from the runs' summaries, which it asks for again and again.
import { address, go, place, settle } from "./address.js";
import { asMessage, get, newDrawing, server, Superseded } from "./api.js";
import { runColour, showCharts } from "./charts.js";
import { byId, clear, counted, element, facts, fill, isOutdated } from "./dom.js";
import { showTraining } from "./group.js";
import { evaluationsOf, showHeldOut } from "./held_out.js";
import { CLOSED } from "./list.js";

const REFRESH_MS = 2000;
const KEPT = ["sampling", "queued", "leased", "trained", "saved"];
const ABSENT = { curves: {}, widths: {}, totals: [], players: [], evaluations: [] };
const FORMS = [byId("filter"), byId("held-out-filter")];
const FIRST_PAGE = { ...CLOSED, page: null };
const UNFILTERED = { ...FIRST_PAGE, ...Object.fromEntries(FORMS.flatMap((form) => [...form.elements]).map(({ name }) => [name, null])) };
let [names, runs, loadedRange, drawnRuns, typing] = [null, [], null, "", null];

const chosenIndex = () => Math.max(0, names.indexOf(place().run));
const range = () => ({ first_step: place().from, last_step: place().to });

async function load() {
  const wanted = range();
  names ??= await get("runs");
  const summaries = await Promise.all(names.map((_, index) => get(`runs/${index}/summary`, wanted).catch(asMessage)));
  const settings = names.length > 1 ? await get("settings").catch(asMessage) : {};
  if (JSON.stringify(wanted) !== JSON.stringify(range())) throw new Superseded();
  runs = summaries.map((summary, index) => ({ ...ABSENT, ...summary, name: names[index], index }));
  loadedRange = JSON.stringify(wanted);
  showSettings(settings);
}

async function draw() {
  const get = newDrawing();
  if (loadedRange !== JSON.stringify(range())) await load();
  const [state, run] = [place(), runs[chosenIndex()]];
  const heldOut = state.view === "held-out";
  drawnRuns = JSON.stringify(runs);
  document.body.classList.toggle("supervised", Boolean(run.supervised));
  FORMS.forEach((form, index) => {
    form.hidden = heldOut !== Boolean(index);
    if (!typing) for (const field of form.elements) setField(field, state[field.name]);
  });
  byId("training").setAttribute("aria-pressed", !heldOut);
  byId("held-out").setAttribute("aria-pressed", heldOut);
  showHeader(run);
  notify("notice", runs.map((one) => one.problem || (one === run && one.notice)).filter(Boolean).join(" "));
  try {
    if (run.problem) forgetEpisodes();
    else await (heldOut ? showHeldOut(run, runs, get) : showTraining(run, get));
  } finally {
    showCharts(runs);
  }
}

function setField(field, value) {
  // Assigning an equal value would move the caret, and would erase a half-typed number such as "0.".
  if (field.value !== (value ?? "")) field.value = value ?? field.options?.[0]?.value ?? "";
}

function report(error) {
  if (error instanceof Superseded) return;
  drawnRuns = "";
  notify("notice", error.offline ? "The viewer has stopped. Start `distaff view` again." : error.message);
  if (!error.status && !error.offline) throw error;
}

function notify(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

function forgetEpisodes() {
  for (const id of ["groups", "group", "found"]) clear(byId(id));
}

function showHeader(run) {
  const { name, model, step, totals, sampling, reading, supervised } = run;
  const states = new Map(KEPT.map((state) => [state, state === "sampling" ? sampling : 0]));
  for (const { state, groups } of totals) states.set(state, (states.get(state) ?? 0) + groups);
  const episodes = totals.reduce((sum, total) => sum + total.episodes, 0);
  document.title = `${name} · Distaff`;
  byId("name").textContent = name;
  byId("about").textContent = facts(model, step != null && `step ${step}`, counted(episodes, supervised ? "row" : "episode"), reading && "still reading");
  fill(byId("states"), [...states].filter(([state, count]) => !supervised && (count || (state === "queued" && step != null)))
    .map(([state, count]) => element("li", { class: KEPT.includes(state) ? null : "dropped" },
      element("b", {}, count.toLocaleString("en")), KEPT.includes(state) ? ` ${state}` : ` dropped: ${state.replace("_", " ")}`)));
  if (names.length > 1 && isOutdated(byId("runs"), names)) {
    fill(byId("runs"), names.map((name, index) =>
      element("button", { click: () => go({ ...FIRST_PAGE, run: name, before: null, after: null }) }, runLabel(index))));
  }
  [...byId("runs").children].forEach((button, index) => button.setAttribute("aria-pressed", index === run.index));
}

const runLabel = (index) => element("span", { class: "entry", vars: { "--colour": runColour(index) } }, names[index]);

function showSettings(settings) {
  const pane = byId("settings");
  pane.hidden = names.length < 2;
  if (!isOutdated(pane, settings, names)) return;
  if (typeof settings.problem === "string") return fill(pane, element("summary", { class: "error" }, settings.problem));
  const rows = Object.entries(settings);
  pane.open = rows.length <= 8;
  fill(pane,
    element("summary", {}, rows.length ? `${counted(rows.length, "setting")} ${rows.length > 1 ? "differ" : "differs"}` : "No saved setting differs"),
    rows.length > 0 && element("table", {}, element("tr", {}, element("td"), names.map((_, index) => element("th", {}, runLabel(index)))),
      rows.map(([key, values]) => element("tr", {}, element("th", {}, key), values.map((value) => element("td", {}, value ?? "–"))))));
}

async function refresh() {
  try {
    await load();
    if (JSON.stringify(runs) !== drawnRuns) await draw();
  } catch (error) {
    report(error);
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

address.addEventListener("change", () => draw().catch(report));

server.addEventListener("replaced", ({ detail: changed }) => {
  if (names && changed.includes(chosenIndex())) settle({ ...UNFILTERED, from: null, to: null });
  const time = new Date().toLocaleTimeString();
  notify("replaced", changed.length && names
    ? `The folder of ${changed.map((index) => names[index]).join(" and ")} was deleted or replaced (noticed at ${time}). Nothing of the earlier run is shown.`
    : `The viewer was restarted (noticed at ${time}), so the page has read everything again.`);
  [names, runs, loadedRange] = [changed.length ? names : null, [], null];
  forgetEpisodes();
  draw().catch(report);
});
byId("replaced").addEventListener("click", () => notify("replaced", ""));

for (const form of FORMS) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    function apply() {
      const fields = [...form.elements].map((field) => [field.name, field.name === "order" && !field.selectedIndex ? null : field.value]);
      const keepsTask = target.name === "before" || target.name === "after";
      typing = null;
      go({ ...(keepsTask ? {} : FIRST_PAGE), ...Object.fromEntries(fields) }, target.options ? null : target.name);
    }
    clearTimeout(typing);
    if (target.options) apply();
    else typing = setTimeout(apply, 200);
  });
}
for (const [id, view] of [["training", null], ["held-out", "held-out"]]) {
  byId(id).addEventListener("click", () => (place().view ?? null) === view || go({ ...UNFILTERED, view }));
}

// A point of a held-out curve opens that evaluation, if it was kept. Any other point selects its step's groups.
byId("charts").addEventListener("pick", ({ detail: { metric, first, step } }) => {
  const evaluation = evaluationsOf(runs).find((one) => one.run === chosenIndex() && one.step === step && metric.startsWith(`eval/${one.env}/`));
  const filters = place().view ? UNFILTERED : FIRST_PAGE;
  if (evaluation) go({ ...UNFILTERED, view: "held-out", after: evaluation.value });
  else if (!runs[chosenIndex()].supervised) go({ ...filters, view: null, first_step: Math.max(1, first), last_step: Math.max(1, step) });
});
refresh();
