"""The `ruler` command: RULER-HQA, which asks the same questions about longer and longer documents."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

from environments.common.demonstrations import positive
from environments.memagent_tasks.haystacks import Haystacks
from environments.memagent_tasks.questions import COLUMNS, Question, paragraphs_of, read_questions
from envlib import Command, DistaffError, EnvRunner, data_files, open_journal, read_rows, split_name

LENGTHS = [50 << doublings for doublings in range(8)]
SHARES = ("em", "sub_em", "f1", "reward", "cut")
"""The metrics that the table shows as percentages."""


async def ruler(
    runner: EnvRunner, documents: list[int] | None, questions: int, out: Path, baseline: bool
) -> None:
    """Evaluate each document length, and print a table. Predictions are journalled, so a rerun resumes."""
    env, config = runner.env, runner.env.config
    if not (source := getattr(config, "eval_data", None) or config.data):
        raise DistaffError("give raw HotpotQA, or a folder of eval_<N>.json files, as --env.data")
    if getattr(config, "paragraphs", None):
        raise DistaffError("`ruler` takes its lengths from --documents, so leave env.paragraphs out")
    sets = _load(source, documents, questions, runner.seed)
    # Lift the episode timeout: a million tokens can take hours, and each request has its own timeout.
    overrides = {} if "worker_timeout" in config.model_fields_set else {"worker_timeout": math.inf}
    results: dict[str, dict[int, dict[str, float]]] = defaultdict(dict)
    for method in ["memory", "whole_context"][: 1 + baseline]:
        env.config = config.model_copy(update=overrides | {"whole_context": method == "whole_context"})
        runner.episodes.splits = {"train": [], "eval": [task for tasks in sets.values() for task in tasks]}
        await runner.connect()
        for length, tasks in sets.items():
            with open_journal(out / f"{method}_{length}.jsonl", runner.settings("ruler")) as journal:
                title = f"{method}, {length} documents"
                results[method][length] = await runner.episodes.evaluate(title, tasks, journal)
    print(_table(results), f"The predictions are in {out}", json.dumps(results), sep="\n")


def _load(source: str, lengths: list[int] | None, count: int, seed: int) -> dict[int, list[Question]]:
    """Return the questions for each length, built from raw HotpotQA or read from prepared files."""
    folder = Path(source).expanduser()
    # MemAgent keeps its training files beside the evaluation ones.
    listed = data_files(folder) if folder.is_dir() else []
    files = [str(path) for path in listed if re.fullmatch(r"eval_\d+", split_name(path)[0])] or [source]
    if paragraphs_of(next(read_rows(files[0], COLUMNS))):
        haystacks = Haystacks(source, count, seed)
        return {length: haystacks.of_length(length) for length in sorted(lengths or LENGTHS)}
    by_length: dict[int, list[Question]] = defaultdict(list)
    for file in files:
        for question in read_questions(file):
            if question.documents is None:
                raise DistaffError(f"{file}: the row with the id {question.id} needs a num_docs")
            by_length[question.documents].append(question)
    if missing := sorted(set(lengths or []) - by_length.keys()):
        available = ", ".join(map(str, sorted(by_length)))
        raise DistaffError(f"{source} has no rows with {missing[0]} documents. Its lengths are: {available}")
    return {length: by_length[length][:count] for length in sorted(lengths or by_length)}


def _table(results: dict[str, dict[int, dict[str, float]]]) -> str:
    rows = [["method", "documents", "tasks", "errors", *(f"{name} %" for name in SHARES)]]
    for method, by_length in results.items():
        for length, metrics in by_length.items():
            counts = [f"{number:,.0f}" for number in (length, metrics["tasks"], metrics["errors"])]
            rows.append([method, *counts, *(f"{100 * metrics[name]:.2f}" for name in SHARES)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


RULER = Command(
    ruler,
    "evaluate by document length, and print a table; an interrupted evaluation resumes",
    {
        "documents": {
            "type": positive,
            "nargs": "+",
            "metavar": "N",
            "help": "Default: the lengths in the data, or for raw HotpotQA 50 doubling to 6,400.",
        },
        "questions": {"type": positive, "default": 128, "metavar": "N", "help": "The first N. [%(default)s]"},
        "out": {
            "type": Path,
            "default": "runs/ruler",
            "metavar": "DIR",
            "help": "Predictions. [%(default)s]",
        },
        "baseline": {"action": "store_true", "help": "Also read each document at once, with no memory."},
    },
)
