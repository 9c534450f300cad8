"""Several turns, with a tool that alone knows the answer. Train with `distaff run examples/lookup.yaml`."""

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
    """A wrong call is the model's mistake. It is told so, and the episode goes on."""
    if call.name != "shelf_of" or not isinstance(call.arguments.get("item"), str):
        return "The only tool is shelf_of, and it takes an item."
    return shelf_of(call.arguments["item"])


def worked_example(item: str) -> list[dict[str, Any]]:
    """A model as small as the laptop's calls a tool only once it has seen that done."""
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
    def tasks(self, split: Split) -> list[str]:
        return [f"P-{number}" for number in (range(50) if split == "eval" else range(50, 1000))]

    async def rollout(self, task: str, policy: Policy) -> Episode:
        question, calls = {"role": "user", "content": f"Which shelf is {task} on?"}, 0
        chat = [*worked_example("P-1000"), question]
        for _ in range(MAX_TURNS):
            reply = await policy.chat(chat, tools=[shelf_of], max_tokens=40)
            if not reply.tool_calls:
                break
            chat += [reply.message, *(call.result(use(call)) for call in reply.tool_calls)]
            calls += len(reply.tool_calls)
        right = shelf_of(task) in reply.text.lower()
        bonus = 0.1 if policy.training and calls else 0.0
        return Episode(reward=right + bonus, metrics={"calls": calls})


if __name__ == "__main__":
    Lookup.cli()
