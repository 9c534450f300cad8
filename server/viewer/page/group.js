// The training view: the list of groups, and the open group with one of its episodes.
import { go, link, place, settle } from "./address.js";
import { asMessage } from "./api.js";
import { chat, chips, isStructured, messageParts, turnRewards } from "./chat.js";
import { byId, clear, counted, element, facts, fill, isOutdated, offer, short, signed } from "./dom.js";
import { CLOSED, defaultRow, mark, showList } from "./list.js";

const DISPLAYS = {
  chat: ["chat", "The messages as the environment gave them."],
  mask: ["trained tokens", "Marked tokens are trained."],
  logprob: ["log-probability", "The redder, the less likely the token was when it was sampled."],
  version: ["weight version", "Each version has a colour. Point at a token for its number."],
};
const [form, pane] = [byId("filter"), byId("group")];
const spaced = (state) => state.replace("_", " ");

export async function showTraining(run, get) {
  const state = place();
  const known = { env: run.totals.map((total) => total.env), state: run.totals.map((total) => total.state), player: run.players };
  for (const [name, values] of Object.entries(known)) {
    offer(form[name], [["", "all"], ...[...new Set(values)].filter(Boolean).map((value) => [value, spaced(value)])], state[name] ?? "");
  }
  form.player.parentNode.hidden = !run.players.length && !state.player;
  const filters = Object.fromEntries([...[...form.elements].map(({ name }) => name), "page"].map((name) => [name, state[name]]));
  const groups = `runs/${run.index}/groups`;
  const result = await get(groups, filters);
  showList(result, result.groups.map((group) => row(group, run.supervised)), run.supervised ? "row" : "group");
  if (state.open == null) settle({ open: defaultRow(result.groups) });
  const { open } = place();
  mark(byId("groups"), open);
  if (open == null) return clear(pane);

  const listed = result.groups.find((group) => String(group.id) === open) ?? (await get(groups, { id: open })).groups[0];
  if (!listed) {
    clear(pane);
    return fill(pane, element("p", {}, run.reading ? "Reading the run…" : `This run has no group ${open}.`));
  }
  const key = [run.index, open, run.model];
  if (pane.firstChild?.key !== String(key)) {
    const group = await get(`${groups}/${open}`).catch(asMessage);
    const others = listed.player ? (await get(groups, { env: listed.env, task: listed.key.split(".")[0] })).groups : [];
    clear(pane);
    showGroup(listed, group, others.filter((other) => other.id !== listed.id), run.supervised);
    pane.firstChild.key = String(key);
  }
  byId("status").textContent = run.supervised ? "" : [listed.step && `step ${listed.step}`, spaced(listed.state)].filter(Boolean).join(", ");
  if (byId("episodes")?.children.length) await openEpisode(`${groups}/${open}`, get);
}

function row(group, supervised) {
  const [low, high] = [Math.min(0, ...group.rewards), Math.max(1, ...group.rewards)];
  const bars = () => group.rewards.toSorted((a, b) => b - a).slice(0, 16)
    .map((reward) => element("i", { vars: { "--share": (reward - low) / (high - low) } }));
  const text = facts(group.env, group.player, group.step && `step ${group.step}`,
    !["trained", "saved"].includes(group.state) && spaced(group.state), group.errors && counted(group.errors, "error"));
  const scored = () => [element("b", {}, group.mean?.toFixed(2) ?? "–"), element("span", { class: "bars" }, bars()), text];
  return { ...group, kind: group.env, facts: supervised ? () => `row ${group.id}` : scored };
}

function showGroup(listed, group, others, supervised) {
  const name = supervised ? `Row ${listed.id}` : facts(listed.env, `task ${listed.key}`, listed.player && `player ${listed.player}`);
  const title = element("h2", {}, `${name} `, element("small", { id: "status" }), others.map((other) =>
    element("a", { href: link({ ...CLOSED, open: other.id }), click: (event) => (event.preventDefault(), go({ ...CLOSED, open: other.id })) },
      `player ${other.player}`)));
  if (group.problem) return fill(pane, title, element("p", { class: "error" }, group.problem), listed.preview);
  fill(pane,
    title,
    element("details", {}, element("summary", {}, `Prompt: ${listed.preview}`), element("pre", {}, group.prompt)),
    group.errors.map((error) => element("p", { class: "error" }, `An episode failed. ${error}`)),
    element("div", { id: "episodes" }, group.episodes.toSorted((a, b) => b.reward - a.reward).map((episode) => card(episode, listed.mean, supervised))),
    element("section", { id: "episode" }));
}

function card(episode, mean, supervised) {
  const side = episode.reward > mean + 1e-9 ? "above" : episode.reward < mean - 1e-9 ? "below" : "";
  return element("button", { class: `card ${side}`, "data-id": episode.number, click: () => go({ episode: episode.number }) },
    element("span", { class: "facts" }, !supervised && element("b", {}, short(episode.reward)),
      facts(episode.turns > 1 && counted(episode.turns, "turn"), counted(episode.tokens, "token"), episode.truncated && "truncated")),
    chips(episode.parts, signed), turnRewards(episode.turn_rewards),
    element("span", { class: "reply", tabindex: -1 }, isStructured(episode.message) ? messageParts(episode.message) : episode.reply));
}

async function openEpisode(groupPath, get) {
  const [cards, detail] = [byId("episodes"), byId("episode")];
  if (![...cards.children].some((card) => card.dataset.id === place().episode)) settle({ episode: cards.firstChild.dataset.id });
  const { episode, show } = place();
  mark(cards, episode);
  if (detail.episode !== episode) Object.assign(detail, { turns: await get(`${groupPath}/${episode}`), episode });
  if (isOutdated(detail, episode, show)) showEpisode(detail, Number(episode), detail.turns, show);
}

function showEpisode(detail, number, turns, wanted) {
  const displays = Object.keys(DISPLAYS).filter((name) => name !== "chat" || turns.every((turn) => turn.messages.length));
  const structured = displays.includes("chat") && turns.some((turn) => turn.messages.some(isStructured));
  const display = displays.includes(wanted) ? wanted : structured ? "chat" : "mask";
  const hadFocus = document.activeElement.id === "colouring";
  const choice = element("select", { id: "colouring", change: () => go({ show: choice.value }) });
  offer(choice, displays.map((name) => [name, DISPLAYS[name][0]]), display);
  detail.className = `as-${display}`;
  fill(detail,
    element("div", { class: "bar" }, element("h3", {}, `Episode ${number + 1}`), element("label", {}, "Show ", choice), element("small", {}, DISPLAYS[display][1])),
    turns.map((turn, index) => element("div", { class: "turn" },
      turns.length > 1 && element("h4", {}, `Turn ${index + 1}`),
      display === "chat"
        ? element("div", {}, chat(turn.messages), turnRewards(turn.rewards.map(([, reward]) => reward)))
        : element("pre", { tabindex: 0 }, tokens(turn)),
      turn.changes && element("p", { class: "changes" }, element("small", {}, "Since the last completion"),
        turn.changes.map(([kind, text]) => element({ kept: "span", gone: "del", new: "ins" }[kind], {}, text))))));
  if (hadFocus) choice.focus();
}

// A sequence's tokens, with each turn's reward after the last token of that turn.
function tokens(turn) {
  let [end, trained] = [0, 0];
  const rewards = new Map(turn.rewards.map(([length, reward]) => [(end += length), reward]));
  return turn.tokens.map(({ text, id, logprob, version }) => {
    if (id === undefined) return text;
    const title = [`id ${id}`, logprob != null && `log-probability ${short(logprob)}`, version != null && `version ${version}`];
    const vars = { "--surprise": logprob == null ? 0 : Math.min(1, -logprob / 5), "--hue": (210 + 137 * (version ?? 0)) % 360 };
    const reward = rewards.get(++trained);
    return [element("mark", { title: title.filter(Boolean).join(", "), vars }, text), reward != null && chips({ "turn reward": reward }, signed)];
  });
}
