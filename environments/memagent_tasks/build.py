"""The `build` command: write long documents to files."""

import json
from pathlib import Path

from environments.common.demonstrations import positive
from environments.memagent_tasks.haystacks import Haystacks
from environments.memagent_tasks.questions import Question
from envlib import Command, DistaffError, EnvRunner, atomic_write, progress_bar


async def build(runner: EnvRunner, documents: list[int], questions: int | None, out: str) -> None:
    """Write one file of questions for each length in `documents`, which counts paragraphs."""
    if not (source := runner.env.config.data):
        raise DistaffError("give a raw HotpotQA file as --env.data")
    paths = {length: Path(out.replace("{n}", str(length))).expanduser() for length in documents}
    if len(set(paths.values())) < len(paths):
        raise DistaffError("with several lengths, --out needs an {n} for the length, as in eval_{n}.json")
    for path in paths.values():
        if path.suffix not in (".json", ".jsonl"):
            raise DistaffError(f"--out must end in .json or .jsonl, as in {Path(out) / 'eval_{n}.json'}")
        if path.exists():
            raise DistaffError(f"{path} exists. Remove it, or give another --out")
    haystacks = Haystacks(source, questions, runner.seed)
    datasets = {length: haystacks.of_length(length) for length in paths}  # checks every length first
    for length, dataset in datasets.items():
        _write(paths[length], dataset)
        print(f"Wrote {len(dataset)} questions with {length:,} documents each to {paths[length]}")


def _write(path: Path, questions: list[Question]) -> None:
    """Write the questions atomically, in the layout of MemAgent's evaluation files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    opening, between, closing = ("[\n", ",\n", "\n]\n") if path.suffix == ".json" else ("", "\n", "\n")
    with atomic_write(path) as file, progress_bar(path.name, "questions", len(questions)) as progress:
        for index, question in enumerate(questions):
            assert not isinstance(question.document, tuple)
            row = {"index": index, "input": question.text, "answers": question.answers}
            document = {"num_docs": question.documents, "context": question.document.read()}
            file.write((between if index else opening) + json.dumps(row | document))
            progress.update()
        file.write(closing)


BUILD = Command(
    build,
    "make long documents from raw HotpotQA, by adding other questions' paragraphs",
    {
        "documents": {"type": positive, "nargs": "+", "required": True, "metavar": "N", "help": "Lengths."},
        "questions": {"type": positive, "metavar": "N", "help": "Take the first N. Default: all."},
        "out": {"default": "eval_{n}.json", "metavar": "FILE", "help": "{n} is the length. [%(default)s]"},
    },
)
