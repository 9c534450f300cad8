// The held-out view: the tasks of two evaluations, and one task's episodes from both side by side.
import { place, settle } from "./address.js";
import { asMessage } from "./api.js";
import { chat, chips, turnRewards } from "./chat.js";
import { byId, clear, counted, element, facts, fill, isOutdated, offer, short, signed } from "./dom.js";
import { defaultRow, mark, showList } from "./list.js";

const [form, pane] = [byId("held-out-filter"), byId("group")];
const SIDES = ["before", "after"];
const NONE = "This run has no held-out episodes yet. A run keeps them at each evaluation, and `distaff eval` adds those of a checkpoint.";

// The evaluations of all runs. The address names one by its `value`, and the server by its `request`.
export function evaluationsOf(runs) {
  const severalEnvs = new Set(runs.flatMap((run) => run.evaluations.map(({ env }) => env))).size > 1;
  return runs.flatMap((run) => run.evaluations.map((one) => ({
    ...one, run: run.index, value: `${run.name}:${one.id}`, request: `${run.index}:${one.id}`,
    label: facts(runs.length > 1 && run.name, severalEnvs && one.env, `step ${one.step}`, one.file && `distaff eval, ${one.file}`),
  })));
}

// Unless the address says otherwise, the run's latest evaluation is compared with its first of that environment.
function chosenPair(all, run, state) {
  const named = (value) => all.find((one) => one.value === value) ?? { value, label: value, missing: true };
  const own = all.filter((one) => one.run === run.index);
  const after = state.after ? named(state.after) : own.findLast((one) => !one.file) ?? own.at(-1);
  const before = state.before ? named(state.before) : all.find((one) => one.run === after?.run && one.env === after.env);
  return { before: before ?? after, after };
}

export async function showHeldOut(run, runs, get) {
  const [state, all] = [place(), evaluationsOf(runs)];
  const pair = chosenPair(all, run, state);
  for (const side of SIDES) offer(form[side], all.map(({ value, label }) => [value, label]), pair[side]?.value ?? "");
  const missing = SIDES.map((side) => pair[side]).find((one) => one?.missing);
  if (!pair.after || missing) return showProblem(missing ? `${missing.value} is no longer there. Choose another evaluation.` : NONE);
  const request = { before: pair.before.request, after: pair.after.request };
  const result = await get("held-out", { ...request, text: state.text, order: state.order, page: state.page }).catch(asMessage);
  if (result.problem) return showProblem(result.problem);
  byId("held-out-totals").textContent = facts(`${result.better} better`, `${result.worse} worse`,
    result.unpaired && `${result.unpaired} without a reward on both sides`,
    result.kept < result.sampled && `${result.kept.toLocaleString("en")} of ${counted(result.sampled, "episode")} were kept`);
  const rows = result.tasks.map(row);
  showList(result, rows, "task");
  if (state.open == null) settle({ open: defaultRow(rows) });
  const { open } = place();
  mark(byId("groups"), open);
  if (open == null) return clear(pane);
  settle({ before: pair.before.value, after: pair.after.value }); // so that a link still shows these after later evaluations
  const task = await get(`held-out/${open}`, request).catch(asMessage);
  if (!isOutdated(pane, task, pair)) return;
  fill(pane, task.problem ? element("p", { class: "error" }, task.problem) : taskView(task, pair));
}

function showProblem(text) {
  showList({ total: 0, page_size: 1 }, [], "task");
  byId("held-out-totals").textContent = "";
  if (isOutdated(pane, text)) fill(pane, element("p", {}, text));
}

function row(task) {
  const trend = task.change > 0 ? "better" : task.change < 0 ? "worse" : null;
  const describe = () => [element("b", { class: trend }, `${short(task.before)} → ${short(task.after)}`), `task ${task.id}`];
  return { ...task, name: task.id, id: task.place, facts: describe };
}

function taskView(task, pair) {
  const shared = sharedStart(SIDES.flatMap((side) => task[side]).flatMap((episode) => Object.values(episode.chats)));
  return [
    element("h2", {}, `${pair.after.env} · held-out task ${task.id}`),
    shared.length > 0 && element("div", { id: "shared" }, chat(shared)),
    element("div", { id: "sides" }, SIDES.map((side) => element("section", { id: side },
      element("h3", {}, `${side === "before" ? "Before" : "After"} `, element("small", {}, pair[side].label)),
      task[side].length ? task[side].map((episode) => episodeView(episode, shared.length)) : element("p", {}, "This evaluation has no episode of this task.")))),
  ];
}

// The messages with which all the chats begin, up to the first reply. They are shown once.
function sharedStart([first = [], ...others]) {
  const differs = (message, index) => others.some((other) => JSON.stringify(other[index]) !== JSON.stringify(message));
  return first.slice(0, first.findIndex((message, index) => message.role === "assistant" || differs(message, index)));
}

function episodeView({ reward, error, metrics = {}, turn_rewards: turns = [], truncated, chats, output, answer }, skipped) {
  const lastTexts = Object.values(chats).map((messages) => messages.at(-1));
  const said = lastTexts.some((last) => last?.reasoning || last?.tool_calls?.length || last?.content === output);
  const extra = (name, value) => value != null && element("p", { class: "text" }, element("small", {}, `${name} `), typeof value === "string" ? value : JSON.stringify(value));
  return element("div", { class: "sample" },
    error ? element("p", { class: "error" }, `The episode failed. ${error}`)
      : element("span", { class: "facts" }, "reward", element("b", {}, short(reward)), truncated && "truncated"),
    chips(metrics), Object.entries(Array.isArray(turns) ? { "": turns } : turns).map(([player, rewards]) => turnRewards(rewards, player)),
    Object.entries(chats).map(([player, messages]) => [player ? element("h4", {}, `Player ${player}`) : null, chat(messages.slice(skipped))]),
    !said && extra("graded output", output), extra("extracted answer", answer));
}
