"""`env.skip_epochs`: passing over the tickets of tasks whose rewards were recently all equal.

A task is marked when a step reports its drop. So which tickets are skipped depends on earlier steps alone,
and not on timing. The marks are in the store, so they outlive a restart.
"""

import sqlite3

from envlib.types.protocol import Outcome, TaskSkipping
from envlib.types.ticket import task_index
from server.rollouts.ledger_reader import by_task, ticket_of

# An older release ignores these tables, so they need no new format.
_TABLES = """
CREATE TABLE IF NOT EXISTS task_filters (env TEXT PRIMARY KEY, seed TEXT, tasks INTEGER, epochs INTEGER);
CREATE TABLE IF NOT EXISTS skipped_tasks (env TEXT, task INTEGER, epoch INTEGER, PRIMARY KEY (env, task));
"""
_IS_SKIPPED = "env = :env AND epoch + :epochs >= :epoch"


class TaskFilter:
    """Records in which epoch each task last gave no signal. The ledger calls it inside its transactions."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.executescript(_TABLES)

    def configure(self, env: str, skipping: TaskSkipping | None) -> None:
        """Set an environment's rule. Its marks are forgotten if its tasks or its seed have changed."""
        old = self._rule(env)
        if not (old and skipping and (old.seed, old.tasks) == (skipping.seed, skipping.tasks)):
            self._db.execute("DELETE FROM skipped_tasks WHERE env = ?", [env])
        self._db.execute("DELETE FROM task_filters WHERE env = ?", [env])
        if skipping:
            row = [env, skipping.seed, skipping.tasks, skipping.epochs]
            self._db.execute("INSERT INTO task_filters VALUES (?, ?, ?, ?)", row)

    def mark(self, step: int) -> None:
        """Mark each of a step's tasks of which every group had two or more rewards, and all of them equal."""
        query = "SELECT * FROM tasks WHERE step = ? AND env IN (SELECT env FROM task_filters) ORDER BY id"
        for rows in by_task(self._db.execute(query, [step])):
            env = rows[0]["env"]
            if all(map(_had_equal_rewards, rows)) and (rule := self._rule(env)):
                ticket = int(ticket_of(rows[0]["key"]))
                row = [env, task_index(rule.seed, ticket, rule.tasks), ticket // rule.tasks]
                self._db.execute("INSERT OR REPLACE INTO skipped_tasks VALUES (?, ?, ?)", row)

    def next_ticket(self, env: str, ticket: int) -> int:
        """Return the first ticket from `ticket` on whose task is not being skipped."""
        query = f"SELECT 1 FROM skipped_tasks WHERE {_IS_SKIPPED} AND task = :task"
        rule = self._rule(env)
        while rule:
            task = task_index(rule.seed, ticket, rule.tasks)
            if not self._db.execute(query, _at(env, rule, ticket) | {"task": task}).fetchone():
                break
            ticket += 1
        return ticket

    def counts(self) -> dict[str, int]:
        """Return the number of tasks that each environment with a rule is skipping at present."""
        counts, query = {}, f"SELECT count(*) FROM skipped_tasks WHERE {_IS_SKIPPED}"
        for env, ticket in self._db.execute("SELECT name, next_ticket FROM envs").fetchall():
            if rule := self._rule(env):
                (counts[env],) = self._db.execute(query, _at(env, rule, ticket)).fetchone()
        return counts

    def _rule(self, env: str) -> TaskSkipping | None:
        row = self._db.execute("SELECT seed, tasks, epochs FROM task_filters WHERE env = ?", [env]).fetchone()
        return TaskSkipping(**row) if row else None


def _at(env: str, rule: TaskSkipping, ticket: int) -> dict[str, object]:
    return {"env": env, "epochs": rule.epochs, "epoch": ticket // rule.tasks}


def _had_equal_rewards(row: sqlite3.Row) -> bool:
    return row["reason"] == "no_signal" and len(Outcome.model_validate_json(row["outcome"]).rewards) > 1
