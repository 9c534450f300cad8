"""The rollout API: the ledger over HTTP, with long polls where a client has to wait."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fastapi import FastAPI, Response

from envlib import protocol
from envlib.config import loopback_url
from envlib.group import ScoredDataGroup
from envlib.rundir import STORE, exclusive
from server.hosting import listen, new_app, run_app
from server.ledger import Ledger

log = logging.getLogger("distaff")

POLL_SECONDS = 5.0
T = TypeVar("T")


class RolloutApi:
    """The routes. They all run on the event loop, so the ledger sees one call at a time."""

    def __init__(self, run_dir: Path, poll_seconds: float = POLL_SECONDS) -> None:
        self._run_dir, self._poll_seconds = run_dir, poll_seconds
        self._ledger = Ledger(run_dir / STORE)
        self._changed = asyncio.Event()
        self._heard: dict[str, float] = {}
        self._trainer_since = time.monotonic()
        # Neither is stored. After a restart the sampler may hold other weights than the store remembers,
        # so no work goes out until a trainer is heard from; and a finished run may be given more steps.
        self._trainer_live = False
        self._finished: str | None = None

    def app(self) -> FastAPI:
        app = new_app("Distaff rollout API", invalid_status=422)
        app.get("/v1/status")(self.status)
        app.post("/v1/envs")(self.register_env)
        app.post("/v1/work")(self.work)
        app.post("/v1/groups")(self.add_group)
        app.post("/v1/evaluations")(self.add_evaluation)
        app.post("/v1/trainer")(self.register_trainer)
        app.post("/v1/trainer/published")(self.published)
        app.post("/v1/trainer/lease", response_model=protocol.Batch | protocol.Waiting)(self.lease)
        app.post("/v1/trainer/evaluations")(self.evaluations)
        app.post("/v1/trainer/commit")(self.commit)
        app.post("/v1/trainer/finish")(self.finish)
        return app

    async def status(self) -> protocol.Status:
        run, (counts, dropped) = self._ledger.run, self._ledger.counts()
        return protocol.Status(
            run_dir=str(self._run_dir.resolve()),
            version=run["version"] if self._trainer_live else None,
            leased_step=run["leased_step"],
            evaluating=self._ledger.evaluating(),
            counts=counts,
            dropped=dropped,
            finished=self._finished,
        )

    async def register_env(self, info: protocol.EnvInfo) -> None:
        self._ledger.register_env(info)
        self._heard[info.name] = time.monotonic()
        log.info("the environment %s has registered", info.name)
        self._wake()

    async def work(self, request: protocol.WorkRequest) -> protocol.Work:
        ledger = self._ledger
        ledger.env(request.env)
        self._heard[request.env] = time.monotonic()

        def new_work() -> protocol.Work | None:
            if self._finished is not None:
                return protocol.Work(finished=self._finished)
            if not self._trainer_live or (version := ledger.run["version"]) is None:
                return None
            ledger.admit()
            tickets = sorted(set(ledger.tickets(request.env)) - set(request.tickets))
            evaluate = request.env in ledger.evaluating() and request.evaluating != version
            return (
                protocol.Work(version=version, tickets=tickets, evaluate=evaluate)
                if tickets or evaluate
                else None
            )

        return await self._poll(new_work) or protocol.Work()

    async def add_group(self, group: ScoredDataGroup) -> dict[str, bool]:
        try:
            return {"duplicate": not self._ledger.add(group)}
        finally:
            self._wake()

    async def add_evaluation(self, evaluation: protocol.Evaluation) -> None:
        self._ledger.add_evaluation(evaluation)
        self._wake()

    async def register_trainer(self, info: protocol.TrainerInfo) -> None:
        self._ledger.register_trainer(info)
        self._finished, self._trainer_since = None, time.monotonic()
        log.info("a trainer of %s has registered at step %d", info.model, info.step)

    async def published(self, weights: protocol.Published) -> None:
        _ = self._ledger.trainer
        self._ledger.publish(weights.version, weights.evaluate)
        self._trainer_spoke()

    async def lease(self, request: protocol.Step) -> Response | protocol.Waiting:
        self._trainer_spoke()
        ledger = self._ledger

        def try_lease() -> tuple[list[protocol.Outcome], list[str]] | None:
            before = ledger.db.total_changes
            found = ledger.lease(request.step)
            if ledger.db.total_changes != before:
                self._wake()  # there may be new tickets
            return found

        if (found := await self._poll(try_lease)) is None:
            busy = [name for name in ledger.env_names() if ledger.tickets(name)]
            ready = f"{ledger.pending()['queued']} of {ledger.trainer.groups_per_step} are ready"
            return self._waiting(busy, f"groups from {', '.join(busy)} ({ready})")
        # The groups are stored as JSON, and go out without being parsed.
        outcomes, groups = ",".join(outcome.model_dump_json() for outcome in found[0]), ",".join(found[1])
        body = f'{{"step":{request.step},"outcomes":[{outcomes}],"groups":[{groups}]}}'
        return Response(body, media_type="application/json")

    async def evaluations(self, request: protocol.Step) -> protocol.Evaluations | protocol.Waiting:
        self._trainer_spoke()
        ledger = self._ledger
        if await self._poll(
            lambda: len(ledger.env_names()) >= ledger.trainer.envs and not ledger.evaluating()
        ):
            return protocol.Evaluations(results=ledger.evaluations(request.step))
        return self._waiting(ledger.evaluating(), f"the evaluation of {', '.join(ledger.evaluating())}")

    async def commit(self, request: protocol.Step) -> None:
        self._ledger.commit(request.step)

    async def finish(self, request: protocol.Finish) -> None:
        self._ledger.finish()
        self._finished = request.reason
        self._wake()

    def _waiting(self, envs: list[str], what: str) -> protocol.Waiting:
        heard = [max(self._heard.get(name, 0.0), self._trainer_since) for name in envs]
        if (missing := self._ledger.trainer.envs - len(self._ledger.env_names())) > 0:
            what = f"{missing} more environment(s) to register (`python ENVIRONMENT.py serve` starts one)"
            heard = [self._trainer_since]
        now = time.monotonic()
        # A live environment is silent for the length of its own long poll.
        silent = max(0.0, now - min(heard, default=now) - self._poll_seconds)
        return protocol.Waiting(waiting_for=what, silent_seconds=silent)

    def _trainer_spoke(self) -> None:
        self._trainer_live = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _poll(self, find: Callable[[], T]) -> T | None:
        """Try `find` after each change, until it gives something or the poll's time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._poll_seconds):
                while not (found := find()):
                    await self._changed.wait()
                return found
        return None


def serve_api(port: int, run_dir: Path) -> None:
    with listen(port) as listener, exclusive(run_dir, "rollout API"):
        app = RolloutApi(run_dir).app()
        log.info("the rollout API is at %s, with its store in %s", loopback_url(port), run_dir)
        run_app(app, listener)
