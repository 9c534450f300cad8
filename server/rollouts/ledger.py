"""The ledger, which decides which tasks may be sampled and records what became of each.

    sampling -> queued -> leased -> trained
        \\---------\\-----> dropped, with a reason

Step s trains weight version s - 1 into version s. This file has the state transitions, `ledger_reader.py`
has the read-only queries, and `store.py` has the schema.

A task usually gives one group. Any further groups have rows of their own, with the keys `TICKET.N`. They
share their task's place in a batch, so one step trains on all of them, and none is left to go stale.
"""

import logging
import re
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from envlib.config import ApiConfig
from envlib.types.group_checks import check_shape, check_supported
from envlib.types.protocol import DataCursor, EnvInfo, Evaluation, Outcome, TrainerInfo
from envlib.types.serialization import SerializedGroup
from server.rollouts.errors import Conflict, InvalidGroup, NotFound, QueueFull
from server.rollouts.ledger_reader import LedgerReader, StoredGroups, by_task
from server.rollouts.store import flush, open_store
from server.rollouts.task_filter import TaskFilter

log = logging.getLogger("distaff")


class Lease(NamedTuple):
    """One step's batch: the outcomes of all its tasks, dropped ones included, and the groups to train on."""

    outcomes: list[Outcome]
    groups: StoredGroups


class Ledger(LedgerReader):
    """The durable queue between the environments and the trainer, kept in SQLite.

    `admit` issues tickets, `add` stores the group that an environment sampled for a ticket, `lease` hands a
    batch to the trainer, and `commit` makes the leases that a checkpoint covers final. Each of these is one
    transaction. A request that is refused raises a `LedgerError`.
    """

    def __init__(self, path: Path, config: ApiConfig | None = None) -> None:
        super().__init__(open_store(path))
        self.config = config or ApiConfig()
        self._path, self._transaction_depth = path, 0
        self.task_filter = TaskFilter(self.db)

    def flush(self) -> None:
        """Make the store's file complete by itself. Every transaction is durable without this."""
        flush(self.db, self._path)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Group changes atomically. Transactions nest, and reach the disk when the outermost one ends."""
        self._transaction_depth += 1
        try:
            with self.db if self._transaction_depth == 1 else nullcontext():
                yield
        finally:
            self._transaction_depth -= 1

    def _write(self, statement: str, parameters: Sequence[object] = ()) -> sqlite3.Cursor:
        """Run one statement, in the open transaction or else in a transaction of its own."""
        with self.transaction():
            return self.db.execute(statement, parameters)

    # The trainer's side.

    def register_trainer(self, info: TrainerInfo) -> None:
        """Start or resume training at `info.step`, the step of the trainer's checkpoint.

        Leases past the checkpoint stay with their steps, so the trainer gets the same batches again. An empty
        store takes the data cursors of the checkpoint. Any other store must be the checkpoint's own.
        """
        lease_id = next((cursor.lease_id for cursor in info.places.values()), None)
        is_empty, leased_step = not any(self.counts().by_state.values()), self.run["leased_step"]
        with self.transaction():
            self._register(info)
            if is_empty:
                self._write("UPDATE run SET leased_step = ?", [info.step])
                if lease_id:
                    self._write("INSERT OR REPLACE INTO leases VALUES (?, ?)", [info.step, lease_id])
            elif mismatch := self._mismatch(info.step, leased_step, lease_id):
                raise Conflict(
                    f"{self._path} does not match the checkpoint of step {info.step}: {mismatch}. Put the "
                    f"run's own store there, with its -wal file if it has one. Or move {self._path}* away "
                    "while the rollout API is stopped, and the run resumes from the checkpoint alone"
                )
        if is_empty and info.step > leased_step:
            log.warning(
                "%s has no record of the first %d steps, so each environment resumes at the position that "
                "the checkpoint has for it",
                self._path,
                info.step,
            )

    def _mismatch(self, step: int, leased_step: int, lease_id: str | None) -> str | None:
        """Say why this store cannot continue from the checkpoint of `step`, or return `None` if it can."""
        if leased_step < step:
            return f"the store ends at step {leased_step}, so it is an older copy, or from another run"
        if leased_step > step and not self._scalar("SELECT 1 FROM tasks WHERE step = ?", step + 1):
            return "the store begins at a later step"
        if lease_id not in (None, self.lease_id(step)):
            return "the checkpoint was trained on a batch from another store"
        return None

    def _register(self, info: TrainerInfo) -> None:
        run, advice = self.run, "Start `distaff api` with a new --run-dir"
        names = [info.model, *info.earlier_models]
        if self.has_trainer and self.trainer.model not in names and any(self.counts().by_state.values()):
            raise Conflict(f"this store belongs to a run of '{self.trainer.model}'. {advice}")
        if info.step < max(run["pruned_step"], min(1, run["final_step"])):
            raise Conflict(
                f"this store's run has a checkpoint at step {run['final_step']}, but the trainer has "
                f"{f'one at step {info.step}, whose next groups are deleted' if info.step else 'none'}. "
                f"{advice}, or give the trainer that run's directory"
            )
        with self.transaction():
            self._write(
                "UPDATE run SET trainer = ?1, version = NULL, evaluate = 0, epoch = epoch + 1, "
                "atropos = NULL, leased_step = max(leased_step, ?2), final_step = min(final_step, ?2)",
                [info.model_dump_json(exclude={"places"}), info.step],
            )
            self._write("UPDATE tasks SET state = 'leased' WHERE step > ? AND state = 'trained'", [info.step])
            self._write("DELETE FROM evaluations WHERE step > ?", [info.step])
            for name, cursor in info.places.items():
                self._restore_cursor(name, cursor, info.step)
            self.commit(info.step)

    def register_atropos_trainer(self, info: TrainerInfo, registration: str) -> None:
        """Register a trainer that cannot replay its steps, so uncommitted leases return to the queue."""
        requeue = "UPDATE tasks SET state = 'queued', step = NULL WHERE step > ? AND state = 'leased'"
        with self.transaction():
            self._write(requeue, [self.run["final_step"]])
            self._register(info)
            self._write("UPDATE run SET atropos = ?, leased_step = ?", [registration, info.step])

    def pace_atropos_trainer(self, groups_per_step: int) -> None:
        """Set the batch size, and take the last leased step as the weight version.

        `admit` needs both numbers, and an Atropos trainer reports neither.
        """
        paced = self.trainer.model_copy(update={"groups_per_step": groups_per_step})
        if (paced, self.run["leased_step"]) != (self.trainer, self.run["version"]):
            self._write("UPDATE run SET trainer = ?, version = leased_step", [paced.model_dump_json()])

    def publish(self, version: int, evaluate: bool, evaluation_step: int | None = None) -> None:
        """Record the weight version that the inference servers hold, and whether to evaluate.

        `evaluation_step` names an evaluation that began under an earlier version.
        """
        age = 0 if evaluation_step is None else max(0, version - evaluation_step)
        self._write("UPDATE run SET version = ?, evaluate = ?", [version, evaluate * (1 + age)])

    def lease(self, step: int) -> Lease | None:
        """Return the batch for `step`, or `None` while its groups are still being sampled.

        Asking again gives the same batch. A batch with no groups means that the step has tried as many tasks
        as it may, and that none of them gave a usable group.
        """
        trainer, run = self.trainer, self.run
        if not run["pruned_step"] < step <= run["leased_step"] + 1:
            raise Conflict(f"step {step} cannot be leased: the next is {run['leased_step'] + 1}", "step")
        if step <= run["leased_step"]:
            return self._batch(step)
        oldest_version = step - 1 - trainer.max_staleness
        with self.transaction():
            self._write(
                "UPDATE tasks SET state = 'dropped', reason = 'stale' "
                "WHERE step IS NULL AND state = 'queued' AND version < ?",
                [oldest_version],
            )
            self.admit()
            if not self._batch_is_ready(oldest_version):
                return None
            ready = [task for task in self.pending_tasks() if not task.sampling]
            chosen = [row_id for task in ready[: trainer.groups_per_step] for row_id in task.ids]
            return self.lease_tasks(chosen) if chosen else self._batch(None)

    def lease_tasks(self, tasks: Sequence[int]) -> Lease:
        """Make these tasks the next step's batch. That step also reports the drops since the last step."""
        step = self.run["leased_step"] + 1
        with self.transaction():
            query = "UPDATE tasks SET state = 'leased', step = ? WHERE id = ?"
            self.db.executemany(query, [(step, task) for task in tasks])
            self._write("UPDATE tasks SET step = ? WHERE step IS NULL AND state = 'dropped'", [step])
            self._write("UPDATE run SET leased_step = ?", [step])
            self._write("INSERT OR REPLACE INTO leases VALUES (?, ?)", [step, uuid.uuid4().hex])
            self.task_filter.mark(step)
            return self._batch(step)

    def commit(self, step: int, oldest: int | None = None) -> None:
        """Make the leases up to `step` final, because a checkpoint covers them.

        `oldest` is the step of the oldest checkpoint on disk. Pruning spares the groups that come after it.
        """
        if step > self.run["leased_step"]:
            raise Conflict(f"step {step} has not been leased", "step")
        with self.transaction():
            finalize = "UPDATE tasks SET state = 'trained' WHERE step > ? AND step <= ? AND state = 'leased'"
            self._write(finalize, [self.run["final_step"], step])
            self._write("UPDATE run SET final_step = max(final_step, ?)", [step])
            if self.config.keep_steps is not None and oldest is not None:
                self._prune(min(oldest, step - self.config.keep_steps))

    def finish(self) -> None:
        """End the run, and write off its unreported drops so that a resumed run may try new tasks."""
        with self.transaction():
            self._write("UPDATE tasks SET step = 0 WHERE step IS NULL AND state = 'dropped'")
            self._write("UPDATE run SET version = NULL, evaluate = 0")

    # The environments' side.

    def register_env(self, info: EnvInfo, pulls_tickets: bool = True) -> None:
        """Add or update an environment.

        An environment that does not pull tickets (an Atropos one) is still issued them, so that all
        environments mix by weight. A new environment starts at the lowest virtual time of the active ones.
        """
        with self.transaction():
            self._write(
                "INSERT INTO envs (name, weight, drop_no_signal, group_size, asks, next_ticket, turn) "
                "VALUES (?1, ?2, ?3, ?4, ?5, 0, (SELECT coalesce(min(turn), 0) FROM envs WHERE active)) "
                "ON CONFLICT (name) DO UPDATE "
                "SET weight = ?2, drop_no_signal = ?3, group_size = ?4, asks = ?5, active = 1",
                [info.name, info.weight, info.drop_no_signal, info.group_size, pulls_tickets],
            )
            self.task_filter.configure(info.name, info.skipping)

    def retire_env(self, name: str) -> None:
        """Stop issuing tickets to an environment, and drop its open tasks as abandoned."""
        with self.transaction():
            self._write("UPDATE envs SET active = 0 WHERE name = ?", [name])
            query = "SELECT * FROM tasks WHERE step IS NULL AND state = 'sampling' AND env = ?"
            for task in self.db.execute(query, [name]).fetchall():
                self._set_outcome(task, Outcome(env=name, version=task["version"]), "abandoned")

    def admit(self) -> None:
        """Issue a ticket for each task whose group would still be fresh enough when its step comes.

        Environments share the tickets by weighted fair queueing. Each ticket advances its environment's
        virtual time (the column `turn`) by 1 / weight, and goes to the environment whose virtual time would
        then be the lowest.
        """
        # Atropos environments pace themselves under an Atropos trainer, so they then get no tickets.
        query = "SELECT * FROM envs WHERE active AND (asks OR ?) ORDER BY turn + 1 / weight, name"
        native_trainer = self.run["atropos"] is None
        with self.transaction():
            for _ in range(self._tickets_to_issue()):
                if (env := self.db.execute(query, [native_trainer]).fetchone()) is None:
                    break
                ticket = self.task_filter.next_ticket(env["name"], env["next_ticket"])
                self.open_task(env["name"], str(ticket))
                self._write(
                    "UPDATE envs SET next_ticket = ?, turn = turn + 1 / weight WHERE name = ?",
                    [ticket + 1, env["name"]],
                )

    def add(self, group: SerializedGroup) -> bool:
        """Store a group under its ticket, or an extra group under the key `TICKET.N`.

        Returns `False` if the task already has a result, so posting twice is harmless.
        """
        name, key = self.env(group.metadata.env)["name"], group.metadata.key
        with self.transaction():
            task = self._task(name, key)
            extra_key = re.fullmatch(r"([0-9]+)\.[0-9]+", key)
            if task is None and extra_key and (ticket := self._task(name, extra_key[1])):
                is_open = ticket["state"] == "sampling"
                task = (
                    self.open_further(ticket, key)
                    if is_open
                    else self.open_extra(name, key, ticket["version"])
                )
            if task is None:
                raise NotFound(f"'{name}' holds no ticket '{key:.40}'. Ask /v1/work for one", "key")
            if task["state"] != "sampling":
                self.count_repeat()
                return False
            problem = self.accept(task, group)
        if problem:
            raise InvalidGroup(problem)
        return True

    def accept(self, task: sqlite3.Row, group: SerializedGroup) -> str | None:
        """Queue or drop an open task's group. If the group is invalid, return what is wrong with it."""
        trainer, metadata = self.trainer, group.metadata
        try:
            check_shape(metadata, group.arrays, trainer.vocab_size, trainer.route_shape)
            if self.run["atropos"] is None:
                check_supported(metadata)
            outcome = group.outcome(task["env"], task["version"])
            if outcome.version >= 2**31:
                raise ValueError("versions has a number that is too large")
        except ValueError as error:
            self.refuse(task, str(error))
            return str(error)
        needs_signal = self.env(task["env"])["drop_no_signal"] and not trainer.has_teacher
        no_signal = needs_signal and not metadata.has_signal()
        with self.transaction():
            reason = "no_episodes" if not metadata.scores else "no_signal" if no_signal else None
            self._set_outcome(task, outcome, reason, len(metadata.scores))
            self._write("INSERT INTO groups VALUES (?, ?)", [task["id"], group.to_bytes()])
        return None

    def refuse(self, task: sqlite3.Row, problem: str) -> None:
        """Drop an open task because its group is invalid."""
        outcome = Outcome(env=task["env"], version=task["version"], errors=[f"InvalidGroup: {problem:.500}"])
        self._set_outcome(task, outcome, "invalid")

    def open_task(self, env: str, key: str, version: int | None = None, extra: bool = False) -> sqlite3.Row:
        """Add a task in the state `sampling`, by default at the current version."""
        added = self._write(
            "INSERT INTO tasks (env, key, state, version, extra) VALUES (?, ?, 'sampling', ?, ?)",
            [env, key, self.run["version"] if version is None else version, extra],
        )
        return self.db.execute("SELECT * FROM tasks WHERE id = ?", [added.lastrowid]).fetchone()

    def open_extra(self, env: str, key: str, version: int) -> sqlite3.Row:
        """Open a task for a group that has no ticket. Only the queue's limit bounds such groups."""
        if self.counts().by_state["queued"] >= self.config.max_queued:
            raise QueueFull(f"the queue is full: api.max_queued is {self.config.max_queued:,}")
        return self.open_task(env, key, version, extra=True)

    def open_further(self, ticket: sqlite3.Row, key: str) -> sqlite3.Row:
        """Open a row for a further group of a ticket's task, under a key of the form `TICKET.N`.

        A full queue does not hold the group back, because the step that would drain it waits for this task.
        """
        query = "SELECT count(*) FROM tasks WHERE env = ?1 AND key > ?2 || '.' AND key < ?2 || '/'"
        if self._scalar(query, ticket["env"], ticket["key"]) >= (limit := self.config.max_queued):
            raise Conflict(
                f"the groups of task {ticket['key']} of '{ticket['env']}' do not fit the queue. "
                f"Raise api.max_queued, which is {limit:,}"
            )
        return self.open_task(ticket["env"], key, ticket["version"], extra=True)

    def claim_open_task(self, env: str, version: int) -> sqlite3.Row | None:
        """Set the version of the environment's oldest open task, and return the task."""
        query = "SELECT key FROM tasks WHERE step IS NULL AND state = 'sampling' AND env = ? ORDER BY id"
        if (key := self._scalar(query, env)) is None:
            return None
        self._write("UPDATE tasks SET version = ? WHERE env = ? AND key = ?", [version, env, key])
        return self._task(env, key)

    def count_repeat(self) -> None:
        """Count a post of a group that is already stored."""
        self._write("UPDATE run SET repeats = repeats + 1")

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self.env(evaluation.env)  # raises if the environment has not registered
        row = [evaluation.step, evaluation.env, evaluation.model_dump_json()]
        self._write("INSERT OR REPLACE INTO evaluations VALUES (?, ?, ?)", row)

    def _is_running(self) -> bool:
        """Whether the trainer has published weights, and every environment that it expects is there."""
        return self.run["version"] is not None and len(self.env_names()) >= self.trainer.envs

    def _tickets_to_issue(self) -> int:
        """Return how many more tasks fit the staleness bound, the tasks per step, and the queue."""
        if not self._is_running():
            return 0
        trainer, run, counts = self.trainer, self.run, self.counts().by_state
        outstanding = groups = counts["sampling"] + counts["queued"]
        counted = "SELECT env, key FROM tasks WHERE step IS NULL AND (state != 'dropped' OR NOT extra)"
        dropped = "SELECT count(*) FROM tasks WHERE step IS NULL AND state = 'dropped' AND NOT extra"
        has_extras = "SELECT 1 FROM tasks WHERE step IS NULL AND state = 'queued' AND extra"
        # An Atropos trainer's batch has a fixed number of samples, so there each group takes its own place.
        if run["atropos"] is None and self._scalar(has_extras):
            outstanding = len(self.pending_tasks())
            tried = len(by_task(self.db.execute(counted)))
        else:
            tried = outstanding + self._scalar(dropped)
        batches = min(run["version"] + trainer.max_staleness + 1, trainer.steps) - run["leased_step"]
        return min(
            batches * trainer.groups_per_step - outstanding,
            batches * trainer.max_tasks_per_step - tried,
            self.config.max_queued - groups,
        )

    def _batch_is_ready(self, oldest_version: int) -> bool:
        counts, size = self.counts().by_state, self.trainer.groups_per_step
        if not self._is_running() or not self._scalar("SELECT 1 FROM tasks WHERE step IS NULL"):
            return False
        if not counts["sampling"]:
            return True
        last_chance = "SELECT 1 FROM tasks WHERE step IS NULL AND state = 'sampling' AND version <= ?"
        if counts["queued"] < size or self._scalar(last_chance, oldest_version):  # most polls end here
            return False
        # Leasing this batch must not leave more old tasks than the next steps can use in time. Those tasks
        # would go stale, which would select against long episodes.
        sampling = ready = 0
        for task in self.pending_tasks():
            sampling, ready = sampling + task.sampling, ready + (not task.sampling)
            if sampling and sampling + max(0, ready - size) > size * (task.version - oldest_version):
                return False
        return ready >= size

    def _task(self, env: str, key: str) -> sqlite3.Row | None:
        return self.db.execute("SELECT * FROM tasks WHERE env = ? AND key = ?", [env, key]).fetchone()

    def _restore_cursor(self, name: str, cursor: DataCursor, version: int) -> None:
        """Restore an environment's position from the checkpoint, if the store was lost."""
        if self._scalar("SELECT 1 FROM tasks WHERE env = ?", name):
            return
        self._write(
            "INSERT INTO envs (name, weight, drop_no_signal, next_ticket, turn, active) "
            "VALUES (?1, 1, 1, ?2, ?3, 0) ON CONFLICT (name) DO UPDATE SET next_ticket = ?2, turn = ?3",
            [name, cursor.next_ticket, cursor.turn],
        )
        for ticket in sorted({ticket for ticket in cursor.in_flight if ticket < cursor.next_ticket}):
            self.open_task(name, str(ticket), version)

    def _set_outcome(self, task: sqlite3.Row, outcome: Outcome, reason: str | None, samples: int = 0) -> None:
        state = "dropped" if reason else "queued"
        self._write(
            "UPDATE tasks SET state = ?, reason = ?, version = ?, outcome = ?, row_count = ? WHERE id = ?",
            [state, reason, outcome.version, outcome.model_dump_json(), samples, task["id"]],
        )

    def _prune(self, step: int) -> None:
        """Delete the groups up to `step`. Task states and outcomes stay, so the counts still add up."""
        if step > (pruned := self.run["pruned_step"]):
            tasks = "SELECT id FROM tasks WHERE step = 0 OR step > ? AND step <= ?"
            self._write(f"DELETE FROM groups WHERE task IN ({tasks})", [pruned, step])
            self._write("UPDATE run SET pruned_step = ?", [step])

    def _batch(self, step: int | None) -> Lease:
        query = "SELECT id, env, key, outcome, reason FROM tasks WHERE step IS ? ORDER BY id"
        # The ids of further groups depend on when they arrived, and the order of a batch must not.
        tasks = by_task(self.db.execute(query, [step]))
        rows = [row for task in tasks for row in sorted(task, key=lambda row: (len(row["key"]), row["key"]))]
        outcomes = [
            Outcome.model_validate_json(row["outcome"]).model_copy(update={"dropped": row["reason"]})
            for row in rows
        ]
        return Lease(outcomes, StoredGroups(self, [row["id"] for row in rows if row["reason"] is None]))
