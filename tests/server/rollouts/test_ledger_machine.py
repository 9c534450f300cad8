"""The ledger under any order of posts, leases, checkpoints and crashes, against what clients were told."""

import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from envlib.config import ApiConfig
from envlib.types.protocol import EnvInfo, TrainerInfo
from envlib.types.serialization import SerializedGroup
from server.rollouts.atropos.adapter import AtroposAdapter
from server.rollouts.atropos.messages import EnvRegistration, Group
from server.rollouts.errors import InvalidGroup
from server.rollouts.ledger import Ledger
from tests.support import group_of

SIZE = 2


class Machine(RuleBasedStateMachine):
    @initialize(staleness=st.integers(0, 2), keep=st.none() | st.integers(0, 2), foreign=st.booleans())
    def begin(self, staleness, keep, foreign):
        self.folder, self.staleness, self.config = (
            tempfile.TemporaryDirectory(),
            staleness,
            ApiConfig(keep_steps=keep),
        )
        self.acknowledged, self.batches, self.checkpoints = {}, {}, []
        self.step, self.posts, self.foreign = 0, 0, foreign
        self.task_of, self.cursors, self.keys, self.unsolicited = {}, {0: {}}, set(), set()
        self.open()
        self.ledger.register_env(EnvInfo(name="toy"))
        if foreign:
            self.adapter.register_env(
                EnvRegistration(max_token_length=9, desired_name="old", weight=1, group_size=2)
            )
        self.start_trainer()

    def teardown(self):
        if hasattr(self, "ledger"):
            self.ledger.db.close()
            self.folder.cleanup()

    def open(self):
        self.ledger = Ledger(Path(self.folder.name, "db"), self.config)
        self.ledger.db.execute("PRAGMA synchronous = OFF")  # no power is cut here
        self.adapter = AtroposAdapter(self.ledger)

    def start_trainer(self):
        limits = {"steps": 99, "groups_per_step": SIZE, "max_tasks_per_step": 99, "vocab_size": 100}
        self.ledger.register_trainer(
            TrainerInfo(
                model="m",
                step=self.step,
                max_staleness=self.staleness,
                places=self.cursors[self.step],
                **limits,
            )
        )
        self.ledger.publish(self.step, evaluate=False)
        self.ledger.admit()

    def mark(self):
        """A reward that no other group has."""
        self.posts += 1
        return float(self.posts)

    @rule(
        pick=st.integers(0, 9),
        kind=st.sampled_from(["good"] * 5 + ["flat", "invalid"]),
        further=st.sampled_from([0, 0, 1, 2, 3, 10]),
    )
    def post(self, pick, kind, further):
        """Post a ticket's own group, or a further one, which a restarted environment may post again."""
        self.ledger.admit()
        if not (tickets := self.ledger.tickets("toy")):
            return
        mark, ticket = self.mark(), tickets[pick % len(tickets)]
        key = f"{ticket}.{further}" if further else str(ticket)
        is_new, self.keys = key not in self.keys, self.keys | {key}
        group = group_of([mark, mark if kind == "flat" else 0], key, version=self.step)
        group.tokens[0][0] = 100 if kind == "invalid" else 5
        try:
            assert self.ledger.add(SerializedGroup.of(group)) == is_new
            if is_new:
                self.acknowledged[mark] = key
            if is_new and kind == "good":
                self.task_of[mark] = ticket
        except InvalidGroup:
            assert kind == "invalid"
        assert not self.ledger.add(SerializedGroup.of(group_of([-1, 0], key)))

    @precondition(lambda self: self.foreign)
    @rule(count=st.integers(1, 4))
    def post_without_a_key(self, count):
        marks = [self.mark() for _ in range(count)]
        groups = [
            Group(tokens=[[1, 2]] * 2, masks=[[-100, 2]] * 2, scores=[mark, 0], env_id=0) for mark in marks
        ]
        query = "SELECT count(*) FROM tasks WHERE env = 'old' AND state = 'sampling'"
        (tickets,) = self.ledger.db.execute(query).fetchone()
        # After a trainer goes back, an Atropos environment cannot know that a ticket awaits later weights.
        too_early = len(self.ledger.tickets("old")) < tickets
        for _ in range(2):
            assert self.adapter.post(str(marks).encode(), groups) is None
        for number, mark in enumerate(marks):
            self.acknowledged[mark] = None
            self.task_of[mark] = ("old", marks[min(number, tickets - 1)] if tickets else mark)
        if too_early or not tickets:
            self.unsolicited.update(marks)

    @rule(steps=st.integers(1, 3), groups=st.integers(1, 4))
    def supply_and_train(self, steps, groups):
        for _ in range(steps):
            for _ in range(SIZE):
                for further in [*range(1, groups), 0]:
                    self.post(1, "good", further)
                if self.foreign and self.ledger.tickets("old"):
                    self.post_without_a_key(groups)
            self.train()

    @rule()
    def train(self):
        if (lease := self.ledger.lease(self.step + 1)) is None:
            assert any(map(self.ledger.tickets, self.ledger.env_names())), "it waits for nothing"
            return
        marks = [SerializedGroup.read(body).metadata.scores[0] for body in lease[1]]
        tasks = {self.task_of[mark] for mark in marks}
        assert len(tasks) == SIZE
        assert sorted(marks) == [mark for mark, task in self.task_of.items() if task in tasks]
        assert self.batches.setdefault(self.step + 1, marks) == marks
        assert all(
            self.step - outcome.version <= self.staleness for outcome in lease[0] if not outcome.dropped
        )
        self.step += 1
        self.cursors[self.step] = self.ledger.data_cursors(self.step)
        self.ledger.publish(self.step, evaluate=False)

    @precondition(lambda self: self.step and self.step not in self.checkpoints)
    @rule(heard=st.booleans())
    def checkpoint(self, heard):
        self.checkpoints = [*self.checkpoints[-1:], self.step]
        if heard:
            self.ledger.commit(self.step, oldest=self.checkpoints[0])

    @rule(damaged=st.booleans())
    def kill_the_trainer(self, damaged):
        if damaged and len(self.checkpoints) > 1:
            self.checkpoints.pop()
        self.step = max(self.checkpoints, default=0)
        self.start_trainer()
        assert self.ledger.counts()[0]["trained"] == sum(len(self.batches[n + 1]) for n in range(self.step))

    @rule()
    def kill_the_api(self):
        self.ledger.db.execute("UPDATE tasks SET state = 'queued', reason = NULL")  # never committed
        self.ledger.db.close()
        self.open()

    @invariant()
    def the_accounts_are_right(self):
        tasks = self.ledger.db.execute("SELECT *, outcome ->> '$.rewards[0]' AS mark FROM tasks").fetchall()
        states, reasons = self.ledger.counts()
        assert +Counter(states) == Counter(task["state"] for task in tasks)
        assert reasons == Counter(task["reason"] for task in tasks if task["reason"])
        assert sorted(task["mark"] for task in tasks if task["mark"]) == sorted(self.acknowledged)
        in_steps = {mark: step for step, marks in self.batches.items() for mark in marks}
        assert len(in_steps) == sum(map(len, self.batches.values())), "a group is in two batches"
        assert in_steps == {t["mark"]: t["step"] for t in tasks if t["state"] in ("leased", "trained")}
        assert all(task["step"] <= self.step for task in tasks if task["state"] == "trained")
        # Only a group that nobody asked for can overfill the steps that are in reach.
        assert self.unsolicited or "stale" not in reasons
        issued = [int(task["key"]) for task in tasks if task["env"] == "toy" and not task["extra"]]
        assert issued == list(range(self.ledger.env("toy")["next_ticket"]))


TestLedger = Machine.TestCase
TestLedger.settings = settings(max_examples=80, stateful_step_count=40, deadline=None, derandomize=True)
