"""Maps Atropos's protocol onto the ledger.

Atropos's clients send no idempotency key, pull no tickets, and acknowledge no batch. The adapter supplies all
three.
"""

import hashlib
import math
import sqlite3
import time
import uuid
from collections.abc import Iterable, Sequence

from envlib.config import as_name
from envlib.types.protocol import EnvInfo, TrainerInfo
from server.rollouts.atropos.messages import EnvRegistration, Group, Registration
from server.rollouts.errors import NotFound
from server.rollouts.ledger import Ledger

RETRY_SECONDS = 60
"""How long an identical post counts as a retry. Atropos makes three attempts, at most 10 s apart."""
BATCHES_AHEAD = 3
"""Atropos's default `max_batches_offpolicy`."""
UNNAMED = "atropos"
UNBOUNDED = 2**31 - 1


class AtroposAdapter:
    """Turns the requests of Atropos's clients into calls on the ledger.

    The adapter keeps two tables of its own in the ledger's store, so that they share its transactions:
    `atropos_envs` has the registrations, and `digests` has the hashes of recent posts.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._db = ledger, ledger.db

    # The trainer's side.

    @property
    def registration(self) -> Registration | None:
        """The Atropos trainer's registration, or `None` if there is no trainer or it is Distaff's own."""
        stored = self._ledger.run["atropos"]
        return Registration.model_validate_json(stored) if stored else None

    def register_trainer(self, registration: Registration) -> None:
        """Register a trainer. Its last batch returns to the queue unless it had asked for the next."""
        info = TrainerInfo(
            model="an Atropos trainer",
            vocab_size=UNBOUNDED,
            step=max(self._ledger.run["final_step"], registration.starting_step),
            steps=UNBOUNDED,
            groups_per_step=1,
            max_tasks_per_step=UNBOUNDED,
            max_staleness=BATCHES_AHEAD - 1,
        )
        self._ledger.register_atropos_trainer(info, registration.model_dump_json())

    def next_batch(self, samples: int) -> list[bytes | str]:
        """Lease whole groups with exactly this many samples, or none, and commit the previous batch."""
        ledger = self._ledger
        with ledger.transaction():
            if (step := ledger.run["leased_step"]) > ledger.run["final_step"]:
                ledger.commit(step, oldest=step)
            chosen = exact_fill(ledger.queued_group_sizes(), samples)
            bodies = list(ledger.lease_tasks(chosen).groups) if chosen else []
            # Distaff's own environments sample on tickets, which the ledger counts in groups, not samples.
            ledger.pace_atropos_trainer(math.ceil(samples / (ledger.smallest_group_size() or samples)))
        return bodies

    # The environments' side. Replicas and restarts share a name, and are one environment in the ledger.

    def register_env(self, registration: EnvRegistration) -> tuple[int, str]:
        """Return the environment's new id, and its requested name with a replica number."""
        name = as_name(registration.desired_name or UNNAMED)
        if name in self._ledger.env_names(pulls_tickets=True):
            name = f"{name}.{UNNAMED}"
        known = self._db.execute("SELECT env FROM atropos_envs").fetchall()
        with self._ledger.transaction():
            self._add_env(name, registration.share, registration.group_size)
            row = [len(known), name, registration.model_dump_json()]
            self._db.execute("INSERT INTO atropos_envs VALUES (?, ?, ?, 1)", row)
            self._ledger.admit()
        return len(known), f"{registration.desired_name}_{sum(env == name for (env,) in known)}"

    def env(self, env_id: int) -> tuple[str, EnvRegistration]:
        if (row := self._db.execute("SELECT * FROM atropos_envs WHERE id = ?", [env_id]).fetchone()) is None:
            raise NotFound(f"env_id {env_id} has not registered. Start the environment again", "env_id")
        return row["env"], EnvRegistration.model_validate_json(row["body"])

    def connected(self) -> dict[str, EnvRegistration]:
        rows = self._db.execute("SELECT * FROM atropos_envs WHERE connected ORDER BY id")
        return {row["env"]: EnvRegistration.model_validate_json(row["body"]) for row in rows}

    def disconnect(self, env_id: int) -> None:
        name, _ = self.env(env_id)
        with self._ledger.transaction():
            self._db.execute("UPDATE atropos_envs SET connected = 0 WHERE id = ?", [env_id])
            if name not in self.connected():
                self._ledger.retire_env(name)

    def post(self, body: bytes, groups: Sequence[Group]) -> str | None:
        """Store the groups in one transaction. If any is invalid, drop it and return the first problem."""
        digest, now = hashlib.sha256(body).digest(), time.time()
        with self._ledger.transaction():
            self._db.execute("DELETE FROM digests WHERE arrived < ?", [now - RETRY_SECONDS])
            if not self._db.execute("INSERT OR IGNORE INTO digests VALUES (?, ?)", [digest, now]).rowcount:
                self._ledger.count_repeat()
                return None
            tickets: dict[str, sqlite3.Row] = {}
            problems = [self._store_group(group, number, tickets) for number, group in enumerate(groups)]
            if any(problems):  # a client that repeats a refused post must be refused again
                self._db.execute("DELETE FROM digests WHERE digest = ?", [digest])
        return next(filter(None, problems), None)

    def refuse(self, problem: str) -> None:
        """Count a post that could not be parsed as one invalid group."""
        with self._ledger.transaction():
            task = self._ledger.open_task(self._fallback_env(), uuid.uuid4().hex, self._version(), extra=True)
            self._ledger.refuse(task, problem)

    def _store_group(self, group: Group, number: int, tickets: dict[str, sqlite3.Row]) -> str | None:
        """Store group `number` of a post. `tickets` has each environment's last ticket that the post took."""
        ledger, registration = self._ledger, self.registration
        known = self._db.execute("SELECT env FROM atropos_envs WHERE id = ?", [group.env_id]).fetchone()
        name = known["env"] if known else self._fallback_env()
        version = self._version()
        if task := ledger.claim_open_task(name, version):
            tickets[name] = task
        elif name in tickets:
            # A list holds the groups of one item. Those beyond the open tickets join the last one's step.
            task = ledger.open_further(tickets[name], f"{tickets[name]['key']}.{number}")
        else:
            task = ledger.open_extra(name, uuid.uuid4().hex, version)
        try:
            if group.env_id is not None and not known:
                raise ValueError(f"env_id {group.env_id} has not registered")
            if registration and len(group.scores) > registration.batch_size:
                raise ValueError(f"tokens has more rows than a batch, which has {registration.batch_size}")
            serialized = group.serialized(name, task["key"])
        except ValueError as error:
            ledger.refuse(task, str(error))
            return str(error)
        return ledger.accept(task, serialized)

    def _version(self) -> int:
        """Return the weight version to record for a group, since Atropos's groups state none."""
        run = self._ledger.run
        return run["final_step"] if run["version"] is None else run["version"]

    def _fallback_env(self) -> str:
        """Return the environment for posts that name none. It gets no tickets, as nobody may fill them."""
        name = f"{UNNAMED}.unregistered"
        if not self._ledger.has_env(name):
            self._add_env(name)
            self._ledger.retire_env(name)
        return name

    def _add_env(self, name: str, weight: float = 1.0, group_size: int | None = None) -> None:
        # An Atropos environment filters out groups of equal scores itself, unless it wants them trained on.
        info = EnvInfo(name=name, weight=weight, drop_no_signal=False, group_size=group_size)
        self._ledger.register_env(info, pulls_tickets=False)


def exact_fill(queue: Iterable[tuple[int, int]], samples: int) -> list[int]:
    """Choose groups whose sizes add up to `samples`, from the shortest prefix of the queue that has them.

    `queue` yields task ids and group sizes. This is subset sum on a bitset. The result is the chosen ids, or
    an empty list if there is no solution.
    """
    sums, mask = 1, (2 << samples) - 1  # bit n of `sums` says that some of the groups so far add up to n
    history = []
    for task, size in queue:
        if (new_sums := (sums | sums << min(size, samples + 1)) & mask) != sums:
            history.append((task, size, sums))
            sums = new_sums
        if sums >> samples:
            chosen = []
            for task, size, earlier_sums in reversed(history):
                if not earlier_sums >> samples & 1:
                    chosen.append(task)
                    samples -= size
            return chosen[::-1]
    return []
