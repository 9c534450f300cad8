// Messages, with their reasoning and tool calls set apart, and the numbers that make up a reward.
import { element, short, signed } from "./dom.js";

export const isStructured = (message) => Boolean(message.reasoning || message.tool_calls?.length);

export function messageParts({ reasoning, content, tool_calls: calls = [] }) {
  return [
    reasoning ? element("span", { class: "reasoning" }, reasoning) : null,
    content ? element("span", { class: "content" }, content) : null,
    calls.map((call) => element("span", { class: "call" }, element("b", {}, call.name), ` ${call.arguments}`)),
  ];
}

export function chat(messages) {
  return element("div", { class: "chat" }, messages.map((message) =>
    element("div", { class: "message", "data-role": message.role },
      element("small", {}, message.role), element("div", { class: "text" }, messageParts(message)))));
}

export function chips(values, format = short) {
  const entries = Object.entries(values);
  return entries.length > 0 && element("span", { class: "parts" },
    entries.map(([name, value]) => element("span", {}, `${name} `, element("b", {}, format(value)))));
}

export function turnRewards(rewards, player = "") {
  return rewards.length > 0 && chips({ [player ? `turns of ${player}` : "turns"]: rewards }, (all) => all.map(signed).join(", "));
}
