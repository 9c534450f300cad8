"""The rollout API: the ledger over HTTP, with long polls where a client has to wait."""

import logging
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from envlib.config import API_PORT, ApiConfig, url_of
from envlib.storage.run_dir import STORE, lock_run_dir
from envlib.types import protocol
from envlib.types.batch_stream import STREAM_TYPE, write_stream
from envlib.types.group import ScoredDataGroup
from envlib.types.serialization import MEDIA_TYPE, SerializedGroup, serialize_batch, to_json
from server.http.app import listen, new_app, run_app
from server.http.errors import HttpError, invalid_body
from server.rollouts.atropos.routes import AtroposRoutes
from server.rollouts.errors import Conflict, InvalidGroup, LedgerError, NotFound, QueueFull
from server.rollouts.ledger import Lease, Ledger
from server.rollouts.liveness import Liveness
from server.rollouts.store import explain, is_corrupt

log = logging.getLogger("distaff")

POLL_SECONDS = 5.0
_STATUSES: dict[type[LedgerError], int] = {NotFound: 404, Conflict: 409, InvalidGroup: 422, QueueFull: 503}
_GROUP_BODY = {
    "application/json": {"schema": {"$ref": "#/components/schemas/ScoredDataGroup"}},
    MEDIA_TYPE: {},
}


class RolloutApi:
    """The routes that environments and the trainer call, which `docs/api.md` describes.

    Every route runs on the event loop, so the ledger sees one call at a time.
    """

    def __init__(
        self, run_dir: Path, poll_seconds: float = POLL_SECONDS, config: ApiConfig | None = None
    ) -> None:
        self._run_dir, self._liveness = run_dir, Liveness(poll_seconds)
        self._ledger = Ledger(run_dir / STORE, config)

    def app(self) -> FastAPI:
        atropos = AtroposRoutes(self._ledger, self._liveness, self._run_dir)
        limit = self._ledger.config.max_body_mib
        app = new_app("Distaff rollout API", 422, limit, "api.max_body_mib", atropos.count_refused_body)
        app.exception_handler(LedgerError)(_ledger_refused)
        app.exception_handler(sqlite3.Error)(self._store_failed)
        app.get("/v1/status")(self.status)
        app.post("/v1/envs")(self.register_env)
        app.post("/v1/work")(self.work)
        app.post("/v1/groups", openapi_extra={"requestBody": {"content": _GROUP_BODY}})(self.add_group)
        app.post("/v1/evaluations")(self.add_evaluation)
        app.post("/v1/trainer")(self.register_trainer)
        app.post("/v1/trainer/published")(self.published)
        app.post("/v1/trainer/lease", response_model=protocol.Batch | protocol.Waiting)(self.lease)
        app.post("/v1/trainer/evaluations")(self.evaluations)
        app.post("/v1/trainer/commit")(self.commit)
        app.post("/v1/trainer/finish")(self.finish)
        app.include_router(atropos.router())
        return app

    def close(self) -> None:
        """Close the store, and leave its file complete even if a viewer has it open."""
        self._ledger.flush()
        self._ledger.close()

    async def status(self) -> protocol.Status:
        run, (counts, dropped) = self._ledger.run, self._ledger.counts()
        return protocol.Status(
            run_dir=str(self._run_dir.resolve()),
            version=run["version"] if self._liveness.trainer_live else None,
            leased_step=run["leased_step"],
            evaluating=self._ledger.evaluating(),
            counts=counts,
            dropped=dropped,
            repeats=run["repeats"],
            atropos_envs=self._ledger.env_names(pulls_tickets=False),
            skipped=self._ledger.task_filter.counts(),
            finished=self._liveness.finished,
        )

    async def register_env(self, info: protocol.EnvInfo) -> None:
        self._ledger.register_env(info)
        self._liveness.env_seen(info.name)
        log.info("the environment %s has registered", info.name)
        self._liveness.wake()

    async def work(self, request: protocol.WorkRequest) -> protocol.Work:
        ledger, liveness = self._ledger, self._liveness
        ledger.env(request.env)  # raises if the environment has not registered
        liveness.env_seen(request.env)

        def run_state() -> protocol.Work:
            run = ledger.run
            return protocol.Work(
                finished=liveness.finished,
                epoch=run["epoch"],
                labelled=run["atropos"] is None,
                final_step=run["final_step"],
            )

        def new_work() -> protocol.Work | None:
            work = run_state()
            if work.finished is not None or request.epoch not in (None, work.epoch):
                return work
            if not liveness.trainer_live or (version := ledger.run["version"]) is None:
                return None
            ledger.admit()
            work.version = version
            work.tickets = sorted(set(ledger.tickets(request.env)) - set(request.tickets))
            step, work.has_teacher = ledger.evaluation_step(), ledger.trainer.has_teacher
            work.evaluate = request.env in ledger.evaluating() and request.evaluating != step
            work.evaluation_step = step if work.evaluate and step != version else None
            return work if work.tickets or work.evaluate else None

        return await liveness.poll(new_work) or run_state()

    async def add_group(self, request: Request) -> dict[str, bool]:
        async with self._liveness.posting():
            body = await request.body()  # a large body has waited in a temporary file until here
            try:
                if request.headers.get("content-type") == MEDIA_TYPE:
                    group = SerializedGroup.read(body, self._ledger.config.max_body_mib)
                else:
                    group = SerializedGroup.of(ScoredDataGroup.model_validate_json(body))
            except ValueError as error:
                raise invalid_body(error) from None
            return {"duplicate": not self._ledger.add(group)}

    async def add_evaluation(self, evaluation: protocol.Evaluation) -> None:
        self._ledger.add_evaluation(evaluation)
        self._liveness.wake()

    async def register_trainer(self, info: protocol.TrainerInfo) -> None:
        if info.groups_per_step > (limit := self._ledger.config.max_queued):
            raise HttpError(409, f"a batch does not fit the queue. Raise api.max_queued, which is {limit:,}")
        if info.needs_labels and (atropos_envs := self._ledger.env_names(pulls_tickets=False)):
            raise HttpError(
                409,
                f"the Atropos environment {atropos_envs[0]} cannot sample under {info.needs_labels}. "
                "Leave that out, or remove the environment with POST /disconnect-env",
            )
        self._ledger.register_trainer(info)
        self._liveness.trainer_registered()
        log.info("a trainer of %s has registered at step %d", info.model, info.step)

    async def published(self, weights: protocol.Published) -> None:
        _ = self._ledger.trainer  # raises if no trainer has registered
        self._ledger.publish(weights.version, weights.evaluate, weights.evaluation_step)
        self._ledger.admit()  # here too, because an Atropos environment never calls /v1/work
        self._liveness.trainer_seen()

    async def lease(self, request: protocol.Step, http_request: Request) -> Response | protocol.Waiting:
        self._liveness.trainer_seen()
        ledger = self._ledger

        def try_lease() -> Lease | None:
            before = ledger.db.total_changes
            lease = ledger.lease(request.step)
            if ledger.db.total_changes != before:
                self._liveness.wake()  # there may be new tickets
            return lease

        if (lease := await self._liveness.poll(try_lease)) is None:
            busy = [name for name in ledger.env_names() if ledger.tickets(name)]
            done = sum(not task.sampling for task in ledger.pending_tasks())
            ready = f"{done} of {ledger.trainer.groups_per_step} are ready"
            return self._still_waiting(busy, f"groups from {', '.join(busy)} ({ready})")
        bodies, cursors = lease.groups, ledger.data_cursors(request.step)
        metadata = protocol.Batch(step=request.step, outcomes=lease.outcomes, groups=[], places=cursors)
        if http_request.headers.get("accept") == MEDIA_TYPE:
            return Response(serialize_batch(metadata, bodies), media_type=MEDIA_TYPE)
        if http_request.headers.get("accept") == STREAM_TYPE:
            return _streamed(write_stream(metadata, bodies), STREAM_TYPE)
        return _streamed(_batch_as_json(metadata, bodies), "application/json")

    async def evaluations(self, request: protocol.Step) -> protocol.Evaluations | protocol.Waiting:
        self._liveness.trainer_seen()
        ledger = self._ledger
        if await self._liveness.poll(
            lambda: len(ledger.env_names()) >= ledger.trainer.envs and not ledger.evaluating()
        ):
            return protocol.Evaluations(results=ledger.evaluations(request.step))
        return self._still_waiting(ledger.evaluating(), f"the evaluation of {', '.join(ledger.evaluating())}")

    async def commit(self, request: protocol.Commit) -> None:
        self._ledger.commit(request.step, request.oldest)
        self._ledger.flush()

    async def finish(self, request: protocol.Finish) -> None:
        self._ledger.finish()
        self._ledger.flush()
        self._liveness.finished = request.reason
        self._liveness.wake()

    def _still_waiting(self, envs: list[str], awaited: str) -> protocol.Waiting:
        if (missing := self._ledger.trainer.envs - len(self._ledger.env_names())) > 0:
            awaited = f"{missing} more environment(s) to register (`python ENVIRONMENT.py serve` starts one)"
        silent = self._liveness.silent_seconds(None if missing > 0 else envs)
        return protocol.Waiting(waiting_for=awaited, silent_seconds=silent)

    async def _store_failed(self, request: Request, error: sqlite3.Error) -> Response:
        """Report a failure of SQLite. On a 507, clients keep their data and retry for `wait_timeout`."""
        message = f"{self._run_dir / STORE} failed: {explain(error)}"
        self._liveness.warn(message)
        transient = isinstance(error, sqlite3.OperationalError) and not is_corrupt(error)
        return HttpError(507 if transient else 500, message).response()


async def _ledger_refused(request: Request, error: LedgerError) -> Response:
    return HttpError(_STATUSES[type(error)], str(error), error.field).response()


def _batch_as_json(metadata: protocol.Batch, bodies: Iterable[bytes | str]) -> Iterator[bytes]:
    """Yield a batch as JSON, one group at a time."""
    yield to_json(metadata.model_dump(exclude={"groups"})).removesuffix(b"}") + b',"groups":['
    for number, body in enumerate(bodies):
        yield b"," * bool(number) + to_json(SerializedGroup.read(body).fields())
    yield b"]}"


def _streamed(parts: Iterator[bytes], media_type: str) -> Response:
    async def on_event_loop() -> AsyncIterator[bytes]:
        for part in parts:  # Starlette would run a plain iterator, and so the ledger, in another thread
            yield part

    return StreamingResponse(on_event_loop(), media_type=media_type)


def serve_api(config: ApiConfig, run_dir: Path) -> None:
    port = config.port or API_PORT
    with listen(port, config.host) as listener, lock_run_dir(run_dir, "rollout API"):
        api = RolloutApi(run_dir, config=config)
        log.info("the rollout API is at %s, with its store in %s", url_of(config.host, port), run_dir)
        run_app(api.app(), listener, on_stop=api.close)
