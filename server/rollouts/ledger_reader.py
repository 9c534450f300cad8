"""The read-only half of the ledger: every query on its tables that a caller outside the ledger needs."""

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from envlib.types.protocol import DataCursor, Evaluation, TrainerInfo
from server.rollouts.errors import Conflict, NotFound

STATES = ("sampling", "queued", "leased", "trained", "dropped")


class TaskCounts(NamedTuple):
    """The number of tasks in each state, and of dropped tasks for each reason."""

    by_state: dict[str, int]
    by_reason: dict[str, int]


class PendingTask(NamedTuple):
    """A task that is being sampled, or has queued groups. It takes one place in a batch."""

    version: int
    """The oldest weight version among its groups."""
    ids: list[int]
    """Its rows in the table `tasks`, one for each group that has not been dropped."""
    sampling: bool
    """Whether its ticket is still open, so that more groups may come."""


def ticket_of(key: str) -> str:
    """Return the key of the task that a group belongs to: `7` for both `7` and `7.1`."""
    return key.partition(".")[0]


def by_task(rows: Iterable[sqlite3.Row]) -> list[list[sqlite3.Row]]:
    """Collect the rows of each task. The tasks keep the order of their first rows."""
    tasks: dict[tuple[str, str], list[sqlite3.Row]] = {}
    for row in rows:
        tasks.setdefault((row["env"], ticket_of(row["key"])), []).append(row)
    return list(tasks.values())


class LedgerReader:
    """Answers questions about a run's tasks, groups and environments, and never writes.

    `Ledger` extends this class with the state transitions. The viewer uses it alone, on a read-only
    connection to a store that has not been migrated. The methods in the first section therefore use only
    the columns of the first format.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def close(self) -> None:
        self.db.close()

    # Queries that work on a store of any format.

    @property
    def run(self) -> sqlite3.Row:
        """The single row of the `run` table. `store.py` describes its columns."""
        return self.db.execute("SELECT * FROM run").fetchone()

    @property
    def has_trainer(self) -> bool:
        return self.run["trainer"] is not None

    @property
    def trainer(self) -> TrainerInfo:
        if (stored := self.run["trainer"]) is None:
            raise Conflict("no trainer has registered. Start `distaff train` again")
        return TrainerInfo.model_validate_json(stored)

    def tasks_from(self, first_id: int) -> list[sqlite3.Row]:
        return self.db.execute("SELECT * FROM tasks WHERE id >= ?", [first_id]).fetchall()

    def group_body(self, task_id: int) -> bytes | str | None:
        """Return the task's group as it is stored, or `None` if the task has none or it was pruned."""
        return self._scalar("SELECT body FROM groups WHERE task = ?", task_id)

    def latest_group_body(self) -> bytes | str | None:
        return self._scalar("SELECT body FROM groups ORDER BY task DESC LIMIT 1")

    # Queries that need the current format.

    def env_names(self, pulls_tickets: bool | None = None) -> list[str]:
        """List the active environments: all, or only those that do or do not pull tickets."""
        query = "SELECT name FROM envs WHERE active AND asks = coalesce(?, asks) ORDER BY name"
        return [row["name"] for row in self.db.execute(query, [pulls_tickets])]

    def has_env(self, name: str) -> bool:
        return self._scalar("SELECT 1 FROM envs WHERE name = ?", name) is not None

    def env(self, name: str) -> sqlite3.Row:
        if (row := self.db.execute("SELECT * FROM envs WHERE name = ?", [name]).fetchone()) is None:
            raise NotFound(f"the environment '{name}' has not registered", "env")
        return row

    def smallest_group_size(self) -> int | None:
        """Among the environments that pull tickets. One that has not stated its group size counts as 2."""
        return self._scalar("SELECT min(coalesce(group_size, 2)) FROM envs WHERE asks")

    def tickets(self, env: str) -> list[int]:
        """List the environment's tickets that have no result yet, including any that a dead process held.

        A ticket that was issued for a later weight version than a resumed trainer has is withheld until the
        trainer reaches that version again.
        """
        query = (
            "SELECT key FROM tasks WHERE step IS NULL AND state = 'sampling' AND env = ? "
            "AND version <= (SELECT coalesce(version, tasks.version) FROM run) ORDER BY id"
        )
        return [int(row["key"]) for row in self.db.execute(query, [env])]

    def pending_tasks(self) -> list[PendingTask]:
        """List the tasks that later steps have to train on, in the order in which they are leased."""
        query = (
            "SELECT id, env, key, state, version FROM tasks "
            "WHERE step IS NULL AND state IN ('sampling', 'queued') ORDER BY id"
        )
        # A ticket's row is older than those of its further groups, so it comes first.
        tasks = [
            PendingTask(
                min(row["version"] for row in rows),
                [row["id"] for row in rows],
                rows[0]["state"] == "sampling",
            )
            for rows in by_task(self.db.execute(query))
        ]
        return sorted(tasks)

    def lease_id(self, step: int) -> str | None:
        """Return the random id of the step's lease, or `None` if this store has recorded none."""
        return self._scalar("SELECT id FROM leases WHERE step = ?", step)

    def data_cursors(self, step: int) -> dict[str, DataCursor]:
        """Return each environment's position in its data as of `step`, for that step's checkpoint."""
        envs = self.db.execute("SELECT name, next_ticket, turn FROM envs WHERE asks")
        cursors = {
            name: DataCursor(
                next_ticket=next_ticket, turn=virtual_time, in_flight=[], lease_id=self.lease_id(step)
            )
            for name, next_ticket, virtual_time in envs
        }
        query = (
            "SELECT env, key FROM tasks WHERE (step IS NULL OR step > ?) AND (NOT extra OR key LIKE '%.%')"
        )
        rows = self.db.execute(query, [step])
        for env, ticket in sorted({(env, int(ticket_of(key))) for env, key in rows if env in cursors}):
            cursors[env].in_flight.append(ticket)
        return cursors

    def queued_group_sizes(self) -> Iterable[tuple[int, int]]:
        """Yield the task id and the number of samples of each queued group, oldest task first."""
        query = "SELECT id, row_count FROM tasks WHERE step IS NULL AND state = 'queued' ORDER BY id"
        return self.db.execute(query)

    def queued_by_env(self) -> list[tuple[str, int, int]]:
        """For each environment with queued groups: its name, its queued samples, and its largest group."""
        query = (
            "SELECT env, sum(row_count), max(row_count) FROM tasks "
            "WHERE step IS NULL AND state = 'queued' GROUP BY env"
        )
        return self.db.execute(query).fetchall()

    def evaluations(self, step: int) -> list[Evaluation]:
        rows = self.db.execute("SELECT body FROM evaluations WHERE step = ? ORDER BY env", [step])
        return [Evaluation.model_validate_json(row["body"]) for row in rows]

    def evaluation_step(self) -> int | None:
        """Return the step whose evaluation the trainer has asked for, if any."""
        run = self.run
        return run["version"] + 1 - run["evaluate"] if run["evaluate"] else None

    def evaluating(self) -> list[str]:
        """List the environments that have yet to finish that evaluation."""
        if (step := self.evaluation_step()) is None:
            return []
        done = {evaluation.env for evaluation in self.evaluations(step)}
        return [name for name in self.env_names(pulls_tickets=True) if name not in done]

    def counts(self) -> TaskCounts:
        states, reasons = dict.fromkeys(STATES, 0), {}
        for state, reason, count in self.db.execute("SELECT * FROM totals WHERE count"):
            states[state] += count
            if reason:
                reasons[reason] = count
        return TaskCounts(states, reasons)

    def _scalar(self, query: str, *parameters: object) -> Any:
        """Return the first column of the query's first row, or `None` if there is no row."""
        row = self.db.execute(query, parameters).fetchone()
        return None if row is None else row[0]


@dataclass(frozen=True)
class StoredGroups(Sequence[bytes | str]):
    """The serialized groups of some tasks. Each is read on access, because a batch can be large."""

    ledger: LedgerReader = field(compare=False)
    tasks: list[int]

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, index: Any) -> Any:
        if (body := self.ledger.group_body(self.tasks[index])) is None:
            raise Conflict("api.keep_steps has deleted this batch's groups", "step")
        return body
