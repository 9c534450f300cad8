import { go, place } from "./address.js";
import { byId, counted, element, fill, isOutdated, offer, short } from "./dom.js";

// Each standard chart's title, and a pattern for the metrics that it draws. The capture group names the line.
// A third entry says whether the chart has a use for a run.
const STANDARD = [
  ["Reward", /^train\/([^/]+)\/reward$/],
  ["Held-out reward", /^eval\/([^/]+)\/reward$/],
  ["Reward parts and players", /^train\/[^/]+\/reward\/(.+)$/],
  ["Loss", /^(train|eval)\/loss$/, (run) => "train/epoch" in run.curves], // only supervised runs have epochs
  ["KL to the teacher", /^train\/(teacher_kl)$/],
  ["Tokens in an episode", /^train\/(episode_tokens)$/],
  ["Train/inference mismatch", /^train\/logprob_gap_?(stale|)$/],
  ["Tokens a second", /^train\/(tokens_per_second)$/],
];
const COLOURS = ["#3b7ddd", "#e0822b", "#2a9d62", "#a35bd1", "#d9503f", "#1fa6b8", "#b5952a", "#d15ba0"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const AXIS = { gridcolor: "#8883", zeroline: false, automargin: true };
const OPTIONS = { displayModeBar: false, showTips: false, doubleClick: false };

export const runColour = (index) => COLOURS[index % COLOURS.length];

// The library is large, so it loads after the page has shown its episodes.
let library;
async function loadLibrary() {
  const ids = await (await fetch("plotly/inline-styles")).json();
  document.head.append(...ids.map((id) => element("meta", { id })));
  await new Promise((load, error) => document.head.append(element("script", { src: "plotly/plotly.min.js", load, error })));
  return window.Plotly;
}

const chosenMetrics = () => (place().metrics ?? "").split("\n").filter(Boolean);
const figures = new Map();

export function showCharts(runs) {
  const { smoothing = "0", from, to } = place();
  const chosen = chosenMetrics();
  const logged = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  byId("chart-controls").hidden = !logged.length;
  byId("smoothing").value = byId("smoothing-value").textContent = smoothing;
  byId("all-steps").hidden = !(from || to);
  offer(byId("metric"), [["", "Add a metric…"], ...logged.filter((name) => !chosen.includes(name)).map((name) => [name, name])], "");

  const wanted = new Map([
    ...STANDARD.map(([title, pattern, applies]) => [title, linesOf(runs, (name, run) => (applies?.(run) ?? true) && name.match(pattern)?.[1])])
      .filter(([, lines]) => lines.length),
    ...chosen.map((metric) => [metric, linesOf(runs, (name) => name === metric && name)]),
  ]);
  for (const [title, chart] of figures) if (!wanted.has(title)) chart.remove(), figures.delete(title);
  const range = [Number(from ?? 0), Number(to ?? Math.max(1, ...runs.map((run) => run.step ?? 0)))];
  [...wanted].forEach(([title, lines], index) => {
    if (!figures.has(title)) figures.set(title, new Chart(title, chosen.includes(title)));
    const [chart, next] = [figures.get(title), byId("charts").children[index] ?? null];
    if (next !== chart.figure) byId("charts").insertBefore(chart.figure, next);
    chart.draw(lines, range, Math.min(0.99, Math.max(0, Number(smoothing) || 0)));
  });
}

// `labelOf` returns a text for each metric that the chart draws. With several runs, a colour stands for a run.
function linesOf(runs, labelOf) {
  const found = runs.flatMap((run) => Object.keys(run.curves).sort()
    .map((metric) => ({ run, metric, kind: labelOf(metric, run) })).filter(({ kind }) => typeof kind === "string"));
  return found.map(({ run, metric, kind }) => {
    const own = found.filter((line) => line.run === run);
    const index = own.findIndex((line) => line.metric === metric);
    const ambiguous = own.filter((line) => line.kind === kind).length > 1;
    return {
      label: [runs.length > 1 && run.name, own.length > 1 && (ambiguous ? metric : kind || "fresh")].filter(Boolean).join(" "),
      colour: runColour(runs.length > 1 ? run.index : index),
      dash: DASHES[runs.length > 1 ? index % DASHES.length : 0],
      width: run.widths[metric] ?? 1,
      metric,
      points: run.curves[metric],
    };
  });
}

// An exponential moving average, divided by the weight so far so that it does not start from zero.
function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (value == null) return null;
    [sum, total] = [weight * sum + value, weight * total + 1];
    return sum / total;
  });
}

// One figure. The library gets numbers only, since it would read a name as markup. The page writes all text.
class Chart {
  constructor(title, removable) {
    this.legend = element("span", { class: "legend" });
    this.readout = element("div", { class: "readout", role: "status", hidden: "" });
    this.plot = element("div", {
      class: "plot", tabindex: 0, role: "group", "aria-label": `${title}. The arrow keys read its values.`,
      keydown: (event) => this.onKey(event), blur: () => this.read(null),
    });
    const remove = () => go({ metrics: chosenMetrics().filter((name) => name !== title).join("\n") });
    this.figure = element("figure", {},
      element("figcaption", {}, element("span", { class: "title" }, title,
        removable && element("button", { "aria-label": `Remove ${title}`, click: remove }, "×")), this.legend),
      this.plot, this.readout);
    this.resizes = new ResizeObserver(() => this.drawn && window.Plotly.Plots.resize(this.plot));
    this.resizes.observe(this.plot);
  }

  remove() {
    this.resizes.disconnect();
    window.Plotly?.purge(this.plot);
    this.figure.remove();
  }

  async draw(lines, range, smoothing) {
    if (!isOutdated(this.plot, lines, range, smoothing)) return;
    Object.assign(this, { range, smoothing });
    this.lines = lines.map((line) => {
      const [steps, values] = [0, 1].map((axis) => line.points.map((point) => point[axis]));
      return { ...line, steps, values, smooth: smoothed(values, smoothing) };
    });
    fill(this.legend, lines.length ? this.lines.map((line) => entry(line, short(line.values.at(-1)))) : "not logged");
    const Plotly = await (library ??= loadLibrary());
    if (!this.figure.isConnected) return;
    const first = !this.drawn;
    this.drawn = true;
    await Plotly.react(this.plot, this.lines.flatMap((line) => this.traces(line)), this.layout(), OPTIONS);
    if (!first) return;
    this.plot.on("plotly_hover", ({ points }) => this.read(points[0].x));
    this.plot.on("plotly_unhover", () => this.read(null));
    this.plot.on("plotly_click", ({ points }) => this.pick(points[0].x));
    this.plot.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
      if (from != null) go({ from: Math.max(0, Math.floor(from)), to: Math.ceil(to) });
    });
  }

  traces({ steps, values, smooth, colour, dash }) {
    const line = { color: colour, dash, width: 1.7 };
    const mode = steps.length > (dash === "solid" ? 30 : 8) ? "lines" : "lines+markers";
    const main = { x: steps, y: smooth, mode, line, marker: { size: 4 }, hoverinfo: "none", cliponaxis: false };
    return this.smoothing ? [{ x: steps, y: values, mode: "lines", line, opacity: 0.25, hoverinfo: "skip" }, main] : [main];
  }

  layout() {
    const [from, to] = this.range;
    const spikes = { showspikes: true, spikemode: "across", spikethickness: -1, spikedash: "solid", spikecolor: "#888" };
    return {
      margin: { l: 30, r: 10, t: 6, b: 20 }, showlegend: false, hovermode: "x", hoverdistance: -1,
      paper_bgcolor: "#0000", plot_bgcolor: "#0000", font: { size: 10, color: "#858a93", family: "system-ui, sans-serif" },
      xaxis: { ...AXIS, ...spikes, range: [from, to], showgrid: false, nticks: 6, dtick: to - from < 6 ? 1 : undefined },
      yaxis: { ...AXIS, fixedrange: true, nticks: 5, exponentformat: "e" },
    };
  }

  // Shows the values of all lines at a step, beside that step.
  read(step) {
    this.step = step;
    this.readout.hidden = step == null;
    if (step == null) return;
    const share = (step - this.range[0]) / (this.range[1] - this.range[0]);
    this.readout.style.setProperty("--share", share);
    fill(this.readout, element("div", {}, `step ${step}`), this.lines.map((line) => {
      const index = line.steps.indexOf(step);
      const notes = [line.width > 1 && `mean of up to ${counted(line.width, "value")}`, this.smoothing > 0 && `smoothed ${short(line.smooth[index], 4)}`];
      return index >= 0 && element("div", {}, entry(line, short(line.values[index], 4)),
        notes.filter(Boolean).map((note) => element("small", {}, ` ${note}`)));
    }));
  }

  // Lists the groups behind a point.
  pick(step) {
    const line = this.lines.find(({ steps }) => steps.includes(step));
    const first = line.width > 1 ? (line.steps[line.steps.indexOf(step) - 1] ?? step - line.width) + 1 : step;
    this.figure.dispatchEvent(new CustomEvent("pick", { bubbles: true, detail: { metric: line.metric, first, step } }));
  }

  onKey(event) {
    const steps = [...new Set(this.lines.flatMap((line) => line.steps))].sort((a, b) => a - b);
    const index = steps.indexOf(this.step);
    const next = { ArrowLeft: index < 0 ? steps.length - 1 : index - 1, ArrowRight: index + 1, Home: 0, End: steps.length - 1 }[event.key];
    if (event.key === "Enter" && index >= 0) this.pick(this.step);
    if (next == null) return;
    event.preventDefault();
    this.read(steps[next] ?? this.step);
  }
}

function entry({ label, colour, dash }, value) {
  return element("span", { class: `entry ${dash}`, vars: { "--colour": colour } }, label && `${label} `, element("b", {}, value));
}

byId("metric").addEventListener("change", ({ target }) => go({ metrics: [...chosenMetrics(), target.value].join("\n") }));
byId("smoothing").addEventListener("input", ({ target }) => go({ smoothing: Number(target.value) || null }, "smoothing"));
byId("all-steps").addEventListener("click", () => go({ from: null, to: null }));
