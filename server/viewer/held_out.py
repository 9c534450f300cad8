"""Pairs the tasks of two evaluations, which may belong to different runs."""

from typing import Literal

from pydantic import BaseModel, Field

from server.http.errors import HttpError
from server.viewer.episodes import Json
from server.viewer.evaluations import EvaluationFile
from server.viewer.index import PAGE_SIZE


class Pair(BaseModel):
    """Two evaluations, each as `RUN:ID`, where RUN is the run's index on the command line."""

    before: str = Field(pattern=r"^\d{1,4}:")
    after: str = Field(pattern=r"^\d{1,4}:")


class TaskFilter(Pair):
    """The query parameters of `/api/held-out`."""

    text: str | None = None
    order: Literal["task", "gain", "loss"] = "task"
    page: int = Field(0, ge=0, lt=2**31)


def compare(before: EvaluationFile, after: EvaluationFile, filters: TaskFilter) -> Json:
    """Return one page of the tasks of `after`, each with its mean reward in both evaluations."""
    matches = [file.containing(filters.text) for file in (before, after)] if filters.text else None
    rows: list[Json] = []
    for place, task in sorted(after.tasks.items()):
        earlier = before.counterpart(task)
        if matches is None or place in matches[1] or (earlier and earlier.place in matches[0]):
            old, new = earlier.mean() if earlier else None, task.mean()
            change = None if old is None or new is None else new - old
            preview = task.preview or (earlier.preview if earlier else "")
            about = {"place": place, "id": task.id, "preview": preview}
            rows.append(about | {"before": old, "after": new, "change": change})
    changes = [row["change"] for row in rows if row["change"] is not None]
    if filters.order != "task":
        sign = -1 if filters.order == "gain" else 1
        rows.sort(key=lambda row: (row["change"] is None, sign * (row["change"] or 0)))
    return {
        "total": len(rows),
        "page_size": PAGE_SIZE,
        "tasks": rows[filters.page * PAGE_SIZE :][:PAGE_SIZE],
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
        "unpaired": len(rows) - len(changes),
        "kept": after.kept,
        "sampled": after.sampled,
    }


def side_by_side(before: EvaluationFile, after: EvaluationFile, place: int) -> Json:
    """Return the episodes of one task in both evaluations."""
    if (task := after.tasks.get(place)) is None:
        raise HttpError(404, "This evaluation has no episode of that task.")
    earlier = before.counterpart(task)
    return {
        "id": task.id,
        "before": before.episodes(earlier) if earlier else [],
        "after": after.episodes(task),
    }
