"""The `serve` command: do the work that the rollout API hands out, until the run is over."""

import asyncio
import gc
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envlib.clients.http import HTTPStatusError, Service, rollout_api
from envlib.commands import Command
from envlib.commands.resume import ALLOW_CHANGES, ServedRun
from envlib.data.holdout import splitting
from envlib.env.runner import EnvRunner
from envlib.env.transcripts import Transcripts
from envlib.runtime import heartbeat
from envlib.runtime.progress import progress_bar
from envlib.runtime.warn_once import warn_once
from envlib.storage.changes import Inputs
from envlib.storage.held_out import Header, save_evaluation
from envlib.storage.run_dir import STORE
from envlib.types.group import ScoredDataGroup
from envlib.types.protocol import EnvInfo, Evaluation, Work, WorkRequest

log = logging.getLogger("distaff")

ALLOCATIONS_PER_COLLECTION = 50_000
"""At Python's default of 700, the garbage collector keeps scanning the token lists of every request."""


async def serve(
    runner: EnvRunner, allow_changes: bool = False, report: Callable[[Inputs], None] | None = None
) -> None:
    """Serve a run. `report` gives the environment's inputs to `distaff run`, and waits for its approval."""
    config = runner.env.config
    api = rollout_api(config.rollout_server_url, runner.wait_timeout)
    heartbeat.beat_on_event_loop()
    run = ServedRun(api)
    with heartbeat.idle():  # loading data is limited by the trainer's `wait_timeout` instead
        with splitting(run.split, overrides=True):
            await runner.load()
        inputs = runner.inputs.of_environment()
        if report:
            report(inputs)
        skipping = runner.task_skipping()
        run.join(runner, inputs, allow_changes)
        await runner.connect(training=True)
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    info = EnvInfo(
        name=runner.name,
        weight=config.weight,
        drop_no_signal=config.ensure_scores_are_not_same,
        group_size=max(1, config.group_size),
        skipping=skipping,
    )
    await api.acall("/v1/envs", info)
    log.info("%s has registered at %s, and waits for work from the trainer", runner.name, api.url)
    try:
        async with asyncio.TaskGroup() as jobs:
            with progress_bar(runner.name, "groups", logged=False) as progress:
                reason = await _work(runner, api, jobs, progress)
            raise _Finished  # cancels whatever is still in flight
    except* _Finished:
        log.info("the run is over: %s", reason)
    except* Exception as failures:
        raise failures.exceptions[0] from None


class _Finished(Exception):
    """Leaves the task group once the run is over."""


async def _work(runner: EnvRunner, api: Service, jobs: asyncio.TaskGroup, progress: Any) -> str:
    """Poll for work and start a job for each ticket and evaluation. Return the reason why the run ended."""
    sampling: dict[int, asyncio.Task[None]] = {}
    evaluating: dict[int, asyncio.Task[None]] = {}
    run_dir, epoch = (await api.acall("/v1/status")).json()["run_dir"], None
    while True:
        sampling = {ticket: job for ticket, job in sampling.items() if not job.done()}
        evaluating = {step: job for step, job in evaluating.items() if not job.done()}
        request = WorkRequest(
            env=runner.name, tickets=list(sampling), evaluating=max(evaluating, default=None), epoch=epoch
        )
        work = Work.model_validate_json((await api.acall("/v1/work", request)).content)
        runner.episodes.on_run_update(runner.name, run_dir, work.version, work.final_step)
        if work.finished is not None:
            return work.finished
        if work.epoch != epoch and (running := [*sampling.values(), *evaluating.values()]):
            log.info("a trainer has started, so %d jobs in progress will be restarted", len(running))
            for job in running:
                job.cancel()
            await asyncio.wait(running)
        epoch, version = work.epoch, work.version if work.labelled else None
        if work.tickets:
            runner.health.needs_variance = not work.has_teacher
        for ticket in work.tickets:
            sampling[ticket] = jobs.create_task(_sample(runner, api, ticket, version))
            sampling[ticket].add_done_callback(lambda job: progress.update(not job.cancelled()))
        if work.evaluate:
            step = work.version if work.evaluation_step is None else work.evaluation_step
            evaluating[step] = jobs.create_task(_evaluate(runner, api, step, Path(run_dir)))


async def _sample(runner: EnvRunner, api: Service, ticket: int, version: int | None) -> None:
    for serialized in await runner.serialized_groups(ticket, version):
        group = serialized.metadata
        try:
            await api.acall("/v1/groups", serialized)
        except HTTPStatusError as error:
            if error.status not in (413, 422):
                raise
            log.warning("task %d was dropped: %s", ticket, error)
            # The API has counted the group, unless it could not parse it. In that case, this empty group
            # completes the ticket.
            placeholder = ScoredDataGroup(env=group.env, key=group.key, errors=[f"InvalidGroup: {error}"])
            await api.acall("/v1/groups", placeholder)
        else:
            rewards = " ".join(f"{reward:.2f}" for reward in group.rewards().values())
            log.info("task %s: rewards [%s], %d errors", group.key, rewards, len(group.errors))


async def _evaluate(runner: EnvRunner, api: Service, step: int, run_dir: Path) -> None:
    transcripts = runner.episodes.transcripts = Transcripts()
    metrics = await runner.evaluation(step)
    if episodes := transcripts.entries():
        digests = runner.inputs.of_tasks(transcripts.tasks, len(transcripts.tasks))
        header = Header(
            env=runner.name, step=step, metrics=metrics, task_digests=digests, episodes=transcripts.sampled
        )
        _keep(run_dir, header, episodes)
    await api.acall("/v1/evaluations", Evaluation(env=runner.name, step=step, metrics=metrics))
    log.info("evaluation at step %d: %s", step, metrics)


def _keep(run_dir: Path, header: Header, episodes: list[dict[str, Any]]) -> None:
    """Save an evaluation's episodes for the viewer. The run does not need them, so a failure only warns."""
    if not (run_dir / STORE).is_file():
        warn_once(f"the held-out episodes are not kept, because this machine cannot see {run_dir}")
        return
    try:
        save_evaluation(run_dir, header, episodes)
    except OSError as error:
        log.warning("the held-out episodes of step %d were not kept: %s", header.step, error)


SERVE = Command(serve, "sample groups for a trainer, and post them to the rollout API", ALLOW_CHANGES)
