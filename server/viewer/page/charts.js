import { element, short } from "./dom.js";

// Each chart's title, and a pattern for the metrics that it draws. The pattern's capture group names the line.
// A third entry says whether the run has a use for the chart.
const CHARTS = [
  ["Reward", /^train\/([^/]+)\/reward$/],
  ["Held-out reward", /^eval\/([^/]+)\/reward$/],
  ["Loss", /^(train|eval)\/loss$/, (curves) => "train/epoch" in curves], // only supervised runs have epochs
  ["KL to the teacher", /^train\/(teacher_kl)$/],
  ["Tokens in an episode", /^train\/(episode_tokens)$/],
  ["Train/inference mismatch", /^train\/logprob_gap_?(stale|)$/],
  ["Tokens a second", /^train\/(tokens_per_second)$/],
];
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [260, 104, 44, 8, 88];

export function charts(curves, lastStep, pickStep) {
  return CHARTS.filter(([, , applies]) => !applies || applies(curves)).map(([title, pattern]) => {
    const names = Object.keys(curves).filter((name) => pattern.test(name)).sort();
    const lines = names.map((name) => ({ label: name.match(pattern)[1] || "fresh", points: curves[name] }));
    return lines.length ? chart(title, lines, Math.max(1, lastStep), pickStep) : null;
  }).filter(Boolean);
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return value && unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((round) => round * unit >= value * (1 - 1e-9));
}

function chart(title, lines, lastStep, pickStep) {
  const values = lines.flatMap((line) => line.points.map(([, value]) => value));
  const low = -roundedUp(-Math.min(0, ...values));
  const high = roundedUp(Math.max(0, ...values)) || (low ? 0 : 1);
  const x = (step) => LEFT + ((WIDTH - LEFT - 8) * step) / lastStep;
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low);
  const legend = element("span", { class: "legend" });
  const cursor = element("line", { class: "cursor", y1: TOP, y2: BOTTOM, visibility: "hidden" });

  function show(step) {
    const nearest = (line) => line.points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
    legend.replaceChildren(...lines.map((line, index) =>
      element("b", { class: `line${index % 5}` }, `${lines.length > 1 ? line.label + " " : ""}${short(nearest(line)[1])}`)));
  }
  function stepAt(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const share = (((event.clientX - box.left) / box.width) * WIDTH - LEFT) / (WIDTH - LEFT - 8);
    return Math.round(Math.max(0, Math.min(1, share)) * lastStep);
  }
  function point(step, visibility) {
    show(step);
    for (const [name, value] of Object.entries({ x1: x(step), x2: x(step), visibility })) cursor.setAttribute(name, value);
  }

  show(lastStep);
  const picture = element("svg", {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title,
    pointermove: (event) => point(stepAt(event), "visible"),
    pointerleave: () => point(lastStep, "hidden"),
    click: (event) => pickStep(stepAt(event)),
  },
  [low, (low + high) / 2, high].flatMap((value) => [
    element("line", { class: "grid", x1: LEFT, x2: WIDTH - 8, y1: y(value), y2: y(value) }),
    element("text", { x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, short(value)),
  ]),
  element("text", { x: LEFT, y: HEIGHT - 3 }, "0"),
  element("text", { x: WIDTH - 8, y: HEIGHT - 3, "text-anchor": "end" }, `step ${lastStep}`),
  cursor,
  lines.flatMap(({ points }, index) => [
    element("path", { class: `line${index % 5}`, d: "M" + points.map(([s, value]) => `${x(s)},${y(value)}`).join("L") }),
    ...(points.length > 30 ? [] : points).map(([s, value]) =>
      element("circle", { class: `line${index % 5}`, cx: x(s), cy: y(value), r: 2 })),
  ]));
  return element("figure", {}, element("figcaption", {}, title, legend), picture);
}
