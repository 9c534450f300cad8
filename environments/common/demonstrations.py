"""The `demonstrate` command: write an environment's reference episodes as rows for `distaff sft`."""

import argparse
import json
from pathlib import Path
from typing import Any, Protocol, cast

from envlib import Command, DistaffError, EnvRunner, atomic_write, progress_bar

Chat = list[dict[str, Any]]


class Demonstrator(Protocol):
    async def demonstration(self, task: Any) -> list[Chat]:
        """Return one chat for each call of a good episode: the prompt of `rollout`, and then the reply."""


def answered(prompt: str | Chat, reply: str) -> Chat:
    """Return a prompt and its reply as a chat, in which only that reply is trained on."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    examples = [message | {"weight": 0} if message["role"] == "assistant" else message for message in chat]
    return [*examples, {"role": "assistant", "content": reply}]


def positive(text: str) -> int:
    """Parse a command-line argument as an integer above 0."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


async def demonstrate(runner: EnvRunner, tasks: int | None, out: str) -> None:
    """Write the demonstrations of the first training tasks. Held-out tasks are never written."""
    if (path := Path(out).expanduser()).suffix != ".jsonl":
        raise DistaffError(f"--out must end in .jsonl, but is {out}")
    if path.exists():
        raise DistaffError(f"{path} exists. Remove it, or give another --out")
    await runner.load()
    training, rows = runner.env.cached_tasks("train"), 0
    count = min(tasks or len(training), len(training))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file, progress_bar(path.name, "tasks", count) as progress:
        for index in range(count):
            chats = await cast(Demonstrator, runner.env).demonstration(training[index])
            file.writelines(json.dumps({"messages": chat}) + "\n" for chat in chats)
            rows += len(chats)
            progress.update()
    print(f"Wrote {rows:,} rows for {count:,} training tasks to {path}")


DEMONSTRATE = Command(
    demonstrate,
    "write reference episodes of the training tasks, as rows for `distaff sft`",
    {
        "tasks": {"type": positive, "metavar": "N", "help": "Take the first N. Default: all."},
        "out": {"required": True, "metavar": "FILE", "help": "A new JSONL file."},
    },
)
