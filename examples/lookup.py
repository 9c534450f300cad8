"""Multi-turn tool use, where only the tool knows the answer: `distaff run examples/lookup.yaml`."""

import zlib
from typing import Any

from envlib import BaseEnv, Episode, Policy, Split, ToolCall

MAX_TURNS = 3


def shelf_of(item: str) -> str:
    """Look up which shelf an item is on.

    Args:
        item: The item's code, such as P-17.
    """
    return f"shelf {zlib.crc32(item.encode()) % 900 + 100}"


def use(call: ToolCall) -> str:
    """Run a tool call. A wrong call is the model's mistake, so the model is told and the episode goes on."""
    if call.name != "shelf_of" or not isinstance(call.arguments.get("item"), str):
        return "The only tool is shelf_of, and it takes an item."
    return shelf_of(call.arguments["item"])


def worked_example(item: str) -> list[dict[str, Any]]:
    """Return a one-shot example. A very small model calls a tool only after it has seen that done."""
    call = {
        "id": "example00",
        "type": "function",
        "function": {"name": "shelf_of", "arguments": {"item": item}},
    }
    return [
        {"role": "user", "content": f"Which shelf is {item} on?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": shelf_of(item)},
        {"role": "assistant", "content": f"It is on {shelf_of(item)}."},
    ]


class Lookup(BaseEnv):
    """Rewards the correct shelf, with a small bonus in training for calling the tool."""

    def tasks(self, split: Split) -> list[str]:
        return [f"P-{number}" for number in (range(50) if split == "eval" else range(50, 1000))]

    async def rollout(self, task: str, policy: Policy) -> Episode:
        question, calls = {"role": "user", "content": f"Which shelf is {task} on?"}, 0
        chat = [*worked_example("P-1000"), question]
        for _ in range(MAX_TURNS):
            completion = await policy.chat(chat, tools=[shelf_of], max_tokens=40)
            if not completion.tool_calls:
                break
            chat += [completion.message, *(call.result(use(call)) for call in completion.tool_calls)]
            calls += len(completion.tool_calls)
        correct = shelf_of(task) in completion.answer.lower()
        bonus = 0.1 if policy.training and calls else 0.0
        return Episode(reward=correct + bonus, metrics={"calls": calls})


if __name__ == "__main__":
    Lookup.cli()
