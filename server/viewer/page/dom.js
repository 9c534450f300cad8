// Every string becomes a text node. No file of this page writes HTML.
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name === "vars") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (value != null) node.setAttribute(name, value);
  }
  return fill(node, children);
}

// Replaces a node's children. Nested lists are flattened, and `null` and `false` are left out.
export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

export const byId = (id) => document.getElementById(id);

const shown = new WeakMap();

// Says whether a node was last drawn from other data. Drawing only then keeps the focus and the scroll position.
export function isOutdated(node, ...data) {
  const key = JSON.stringify(data);
  return shown.get(node) !== key && Boolean(shown.set(node, key));
}

export function clear(node) {
  shown.delete(node);
  node.replaceChildren();
}

// Gives a select its options, as pairs of a value and a label. A value from the address is always among them.
export function offer(select, options, value) {
  const all = options.some(([known]) => known === value) ? options : [...options, [value, value]];
  if (isOutdated(select, all)) fill(select, all.map(([value, label]) => element("option", { value }, label)));
  select.value = value;
}

export function short(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size !== 0 && size < 0.001) return value.toExponential(digits - 2);
  return size >= 10 ** (digits - 1) ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(digits)));
}

export const signed = (value) => (value > 0 ? "+" : "") + short(value);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const facts = (...all) => all.filter(Boolean).join(" · ");
