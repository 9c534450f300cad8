"""The ledger: which tasks may be sampled, and what became of each.

    sampling -> queued -> leased -> trained
        \\---------\\-----> dropped, with a reason

Step s trains weight version s - 1 into version s. Each method is one transaction.
"""

import sqlite3
from collections import Counter
from pathlib import Path

from envlib.episode import NO_LOSS
from envlib.group import ScoredDataGroup
from envlib.protocol import EnvInfo, Evaluation, Outcome, TrainerInfo
from server.hosting import HttpError
from server.store import open_store

STATES = ("sampling", "queued", "leased", "trained", "dropped")


class Ledger:
    def __init__(self, path: Path) -> None:
        self.db = open_store(path)

    @property
    def run(self) -> sqlite3.Row:
        return self.db.execute("SELECT * FROM run").fetchone()

    @property
    def trainer(self) -> TrainerInfo:
        if (stored := self.run["trainer"]) is None:
            raise HttpError(409, "no trainer has registered. Start `distaff train` again")
        return TrainerInfo.model_validate_json(stored)

    def env_names(self) -> list[str]:
        return [row["name"] for row in self.db.execute("SELECT name FROM envs ORDER BY name")]

    def env(self, name: str) -> sqlite3.Row:
        if (row := self.db.execute("SELECT * FROM envs WHERE name = ?", [name]).fetchone()) is None:
            raise HttpError(404, f"the environment '{name}' has not registered", "env")
        return row

    # The trainer's side.

    def register_trainer(self, info: TrainerInfo) -> None:
        """Leases past the trainer's checkpoint stay with their steps, so it gets the same batches again."""
        run, advice = self.run, "Start `distaff api` with a new --run-dir"
        if run["trainer"] and self.trainer.model != info.model and any(self.counts()[0].values()):
            raise HttpError(409, f"this store belongs to a run of '{self.trainer.model}'. {advice}")
        if info.step == 0 and run["final_step"]:
            raise HttpError(
                409,
                f"this store's run has a checkpoint at step {run['final_step']}, but the trainer has none. "
                f"{advice}, or give the trainer that run's directory",
            )
        with self.db:
            self.db.execute(
                "UPDATE run SET trainer = ?, version = NULL, evaluate = 0, leased_step = max(leased_step, ?)",
                [info.model_dump_json(), info.step],
            )
            self.db.execute("UPDATE run SET final_step = min(final_step, ?)", [info.step])
            self.db.execute(
                "UPDATE tasks SET state = 'leased' WHERE step > ? AND state = 'trained'", [info.step]
            )
            self.db.execute("DELETE FROM evaluations WHERE step > ?", [info.step])
        self.commit(info.step)

    def publish(self, version: int, evaluate: bool) -> None:
        with self.db:
            self.db.execute("UPDATE run SET version = ?, evaluate = ?", [version, evaluate])

    def lease(self, step: int) -> tuple[list[Outcome], list[str]] | None:
        """The outcomes and the groups (as JSON) of a step, or `None` while they are being sampled.

        Asking again gives the same batch. One with no groups means that the step tried all it may.
        """
        trainer, run = self.trainer, self.run
        if not 1 <= step <= run["leased_step"] + 1:
            raise HttpError(
                409, f"step {step} cannot be leased: the next is {run['leased_step'] + 1}", "step"
            )
        if step <= run["leased_step"]:
            return self._batch(step)
        oldest = step - 1 - trainer.max_staleness
        with self.db:
            self.db.execute(
                "UPDATE tasks SET state = 'dropped', reason = 'stale' "
                "WHERE step IS NULL AND state = 'queued' AND version < ?",
                [oldest],
            )
        self.admit()
        if not self._batch_is_ready(oldest):
            return None
        with self.db:
            leased = self.db.execute(
                "UPDATE tasks SET state = 'leased', step = ? WHERE id IN (SELECT id FROM tasks "
                "WHERE step IS NULL AND state = 'queued' ORDER BY version, id LIMIT ?)",
                [step, trainer.groups_per_step],
            ).rowcount
            if leased:
                self.db.execute("UPDATE tasks SET step = ? WHERE step IS NULL AND state = 'dropped'", [step])
                self.db.execute("UPDATE run SET leased_step = ?", [step])
        return self._batch(step if leased else None)

    def commit(self, step: int) -> None:
        """A checkpoint covers `step`, so the leases up to it are final."""
        if step > self.run["leased_step"]:
            raise HttpError(409, f"step {step} has not been leased", "step")
        with self.db:
            self.db.execute(
                "UPDATE tasks SET state = 'trained' WHERE step > ? AND step <= ? AND state = 'leased'",
                [self.run["final_step"], step],
            )
            self.db.execute("UPDATE run SET final_step = max(final_step, ?)", [step])

    def finish(self) -> None:
        """Close the last step's account, so that a run which is taken up again may try new tasks."""
        with self.db:
            self.db.execute("UPDATE tasks SET step = 0 WHERE step IS NULL AND state = 'dropped'")
            self.db.execute("UPDATE run SET version = NULL, evaluate = 0")

    def evaluations(self, step: int) -> list[Evaluation]:
        rows = self.db.execute("SELECT body FROM evaluations WHERE step = ? ORDER BY env", [step])
        return [Evaluation.model_validate_json(row["body"]) for row in rows]

    def evaluating(self) -> list[str]:
        """The environments that owe an evaluation of the current weights."""
        if not self.run["evaluate"]:
            return []
        done = {evaluation.env for evaluation in self.evaluations(self.run["version"])}
        return [name for name in self.env_names() if name not in done]

    # The environments' side.

    def register_env(self, info: EnvInfo) -> None:
        with self.db:
            self.db.execute(
                "INSERT INTO envs VALUES (?1, ?2, ?3, 0, (SELECT coalesce(min(turn), 0) FROM envs)) "
                "ON CONFLICT (name) DO UPDATE SET weight = ?2, drop_no_signal = ?3",
                [info.name, info.weight, info.drop_no_signal],
            )

    def admit(self) -> None:
        """Issue a ticket for each task whose group would still be fresh enough when its step comes."""
        with self.db:
            for _ in range(self._room()):
                env = self.db.execute("SELECT * FROM envs ORDER BY turn + 1 / weight, name").fetchone()
                self.db.execute(
                    "INSERT INTO tasks (env, key, state, version) VALUES (?, ?, 'sampling', ?)",
                    [env["name"], str(env["next_ticket"]), self.run["version"]],
                )
                self.db.execute(
                    "UPDATE envs SET next_ticket = next_ticket + 1, turn = turn + 1 / weight WHERE name = ?",
                    [env["name"]],
                )

    def tickets(self, env: str) -> list[int]:
        """The environment's tasks that have no result yet, including any that a dead process held."""
        query = "SELECT key FROM tasks WHERE step IS NULL AND state = 'sampling' AND env = ? ORDER BY id"
        return [int(row["key"]) for row in self.db.execute(query, [env])]

    def add(self, group: ScoredDataGroup) -> bool:
        """Store a group under its ticket. False if that ticket already has its result."""
        env = self.env(group.env)
        task = self.db.execute(
            "SELECT * FROM tasks WHERE env = ? AND key = ?", [group.env, group.key]
        ).fetchone()
        if task is None:
            raise HttpError(404, f"'{group.env}' holds no ticket '{group.key}'. Ask /v1/work for one", "key")
        if task["state"] != "sampling":
            return False
        try:
            group.check(self.trainer.vocab_size, self.trainer.route_shape)
        except ValueError as error:
            refused = Outcome(env=group.env, version=task["version"], errors=[f"InvalidGroup: {error}"])
            self._settle(task["id"], refused, "invalid", None)
            raise HttpError(422, str(error)) from None
        oldest = group.oldest_version()
        outcome = Outcome(
            env=group.env,
            version=task["version"] if oldest is None else oldest,
            rewards=list(group.rewards().values()),
            sampled_tokens=sum(len(mask) - mask.count(NO_LOSS) for mask in group.masks),
            metrics=group.metrics,
            errors=group.errors,
        )
        flat = env["drop_no_signal"] and not group.has_signal()
        reason = "no_episodes" if not group.tokens else "no_signal" if flat else None
        self._settle(task["id"], outcome, reason, group)
        return True

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self.env(evaluation.env)
        with self.db:
            self.db.execute(
                "INSERT OR REPLACE INTO evaluations VALUES (?, ?, ?)",
                [evaluation.step, evaluation.env, evaluation.model_dump_json()],
            )

    def counts(self) -> tuple[dict[str, int], dict[str, int]]:
        """Tasks by state, and dropped tasks by reason."""
        states, reasons = dict.fromkeys(STATES, 0), {}
        for state, reason, count in self.db.execute(
            "SELECT state, reason, count(*) FROM tasks GROUP BY 1, 2"
        ):
            states[state] += count
            if reason:
                reasons[reason] = count
        return states, reasons

    def pending(self) -> Counter[str]:
        """The tasks that belong to no step yet, by state."""
        query = "SELECT state, count(*) FROM tasks WHERE step IS NULL GROUP BY state"
        return Counter(dict(map(tuple, self.db.execute(query))))

    def _open(self) -> bool:
        return self.run["version"] is not None and len(self.env_names()) >= self.trainer.envs

    def _room(self) -> int:
        if not self._open():
            return 0
        trainer, run, pending = self.trainer, self.run, self.pending()
        batches = min(run["version"] + trainer.max_staleness + 1, trainer.steps) - run["leased_step"]
        return min(
            batches * trainer.groups_per_step - pending["sampling"] - pending["queued"],
            batches * trainer.max_tasks_per_step - pending.total(),
        )

    def _batch_is_ready(self, oldest: int) -> bool:
        pending = self.pending()
        if not self._open() or not pending:
            return False
        size = self.trainer.groups_per_step
        if pending["queued"] < size and pending["sampling"]:
            return False
        # Going on must not leave more old tasks than the coming steps can take in time. Those would go
        # stale, which would select against long episodes.
        query = "SELECT state, version FROM tasks WHERE step IS NULL AND state != 'dropped' ORDER BY version"
        sampling = queued = 0
        for state, version in self.db.execute(query):
            sampling, queued = sampling + (state == "sampling"), queued + (state == "queued")
            if sampling and sampling + max(0, queued - size) > size * (version - oldest):
                return False
        return True

    def _settle(self, task: int, outcome: Outcome, reason: str | None, group: ScoredDataGroup | None) -> None:
        with self.db:
            self.db.execute(
                "UPDATE tasks SET state = ?, reason = ?, version = ?, outcome = ? WHERE id = ?",
                ["dropped" if reason else "queued", reason, outcome.version, outcome.model_dump_json(), task],
            )
            if group is not None:
                self.db.execute("INSERT INTO groups VALUES (?, ?)", [task, group.model_dump_json()])

    def _batch(self, step: int | None) -> tuple[list[Outcome], list[str]]:
        rows = self.db.execute(
            "SELECT outcome, reason, CASE WHEN reason IS NULL THEN (SELECT body FROM groups WHERE task = id) "
            "END AS body FROM tasks WHERE step IS ? ORDER BY id",
            [step],
        ).fetchall()
        outcomes = [
            Outcome.model_validate_json(row["outcome"]).model_copy(update={"dropped": row["reason"]})
            for row in rows
        ]
        return outcomes, [row["body"] for row in rows if row["body"]]
