"""Starts the processes of one run, restarts those that die or stall, and detects when the run is over."""

import signal
from collections import Counter
from pathlib import Path

import httpx

from distaff.launcher.restarts import RestartLimit
from distaff.launcher.servers import ManagedServers
from distaff.launcher.stalls import StallMonitor
from distaff.launcher.supervisor import Child, Supervisor
from envlib.config import RunConfig
from envlib.env.isolation.crashes import STRIKES_TO_ISOLATE, CrashRecord
from envlib.runtime.errors import DistaffError
from envlib.types.protocol import Status
from trainer.distributed.rank_info import RANK_LOST

TRAINER = "the trainer"
_API = "the rollout API"
NAMED_TASKS = 8


class RunProcesses:
    """The rollout API, environments, inference servers and trainer ranks of one run.

    The processes wait for each other, so they can start and restart in any order. A supervised run has no
    `envs`, and is the trainer alone.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        config: RunConfig,
        envs: list[str],
        server_urls: list[str],
        rendezvous_file: Path,
        restarts: RestartLimit,
    ) -> None:
        self._supervisor, self._config, self._restarts = supervisor, config, restarts
        self._rendezvous_file = rendezvous_file
        self.has_api = bool(envs)
        self._roles = ({_API: ["api"]} if envs else {}) | {
            f"the environment {env}": ["env", env] for env in envs
        }
        self._services = {name: supervisor.start(name, *role) for name, role in self._roles.items()}
        self._servers = ManagedServers(supervisor, server_urls, restarts)
        self._ranks = self._start_trainer()
        self._stalls = StallMonitor(supervisor, config.stall_timeout, config.wait_timeout)
        self._unexplained: Counter[str] = Counter()
        """For each environment, the restarts that were counted for the crashes of its present suspects."""

    def exited_children(self) -> list[Child]:
        """Return the children that have exited, except for inference servers. Stalled ones are ended first.

        Call this before fetching the run's status, so that a child that exited because the run finished is
        not mistaken for a crash.
        """
        self._stalls.check(self._ranks)
        children = [*self._services.values(), *self._ranks]
        return [child for child in children if child.process.poll() is not None]

    def supervise(self, exited: list[Child], status: Status | None, http: httpx.Client) -> str | None:
        """Restart dead processes, and return why the run finished, or `None` while it is still going.

        Raises `DistaffError` if the run cannot continue.
        """
        trainer = self._ranks[0]
        if not self.has_api and trainer in exited and trainer.process.returncode == 0:
            return f"All {self._config.trainer.steps} steps are done."
        if status and status.finished:
            if trainer in exited and trainer.reported_user_error:
                raise DistaffError(f"{status.finished}\nThe logs are in {trainer.log.parent}")
            if trainer in exited and trainer.process.returncode == 0:
                return status.finished
            exited = [child for child in exited if child is trainer]
        else:
            self._servers.supervise(http)  # first, because a failed server makes the other processes fail
        for child in exited:
            # A status of 1 while tasks are running comes from a task's own call of `os._exit`.
            if child.reported_user_error and not (self._stalls.excuses(child) or _record_of(child).running):
                raise child.exit_error()
        # Without a status, a clean exit may mean that the run has finished. The restarted API will tell.
        dead = [child for child in exited if status or child.process.returncode or child.name == _API]
        for child in dead:
            if child.name in self._services:
                self._restart_service(child)
        dead_ranks = [child for child in dead if child in self._ranks]
        causes = [child for child in dead_ranks if child.process.returncode not in (RANK_LOST, 0)]
        causes.sort(key=lambda child: child.stall is None)
        # If only some ranks have exited, and none is the cause, wait for the rank that failed first.
        if causes or len(dead_ranks) == len(self._ranks):
            cause = (causes or dead_ranks)[0]
            self._count_restart(TRAINER, cause, cause.exit_error())
            for child in self._ranks:
                self._supervisor.stop(child)
            self._ranks = self._start_trainer()
        return None

    def stop_trainer_gracefully(self) -> None:
        """Ask the trainer to finish its step and save a checkpoint, and wait up to `stop_timeout`."""
        if (trainer := self._ranks[0]).process.poll() is None:
            self._supervisor.stop_gracefully(trainer, self._config.stop_timeout)

    def _restart_service(self, child: Child) -> None:
        """Restart the API or an environment. Restarts that find a task which kills it are not counted."""
        name, record, reason = child.name, _record_of(child), child.exit_error()
        if record.running:
            more = ", and others" * (len(record.running) > NAMED_TASKS)
            reason = DistaffError(f"{reason}\nIt was running {', '.join(record.running[:NAMED_TASKS])}{more}")
        # If one task after another is set aside, the fault is not in the tasks.
        may_blame = record.set_aside_in_a_row < self._config.max_restarts
        repeated = record.repeats_a_crash()
        if (culprit := record.add_crash()) and may_blame:
            self._restarts.refund(name, min(self._unexplained.pop(name, 0), STRIKES_TO_ISOLATE))
            self._restarts.log(
                f"warning: {reason}\nRestarting {name} without {culprit}, which is set aside because it "
                "kills the process. To contain a crash, run the grader with `envlib.run_in_process`"
            )
        elif repeated and may_blame and child.process.returncode != -signal.SIGKILL:
            self._restarts.log(f"warning: {reason}\nRestarting {name} to find the task that kills it")
        else:
            self._count_restart(name, child, reason)
            if record.strikes:
                self._unexplained[name] = 1 + self._unexplained[name] * repeated
        self._supervisor.stop(child)
        self._services[name] = self._supervisor.start(name, *self._roles[name], note=record.model_dump_json())

    def _count_restart(self, name: str, cause: Child, reason: DistaffError) -> None:
        """Announce a restart, or raise `reason` if no restarts are left."""
        if self._stalls.excuses(cause):
            self._restarts.log(f"warning: {name} gave up waiting for a stalled process, and is restarted")
        elif not self._restarts.allow(name, reason):
            raise self._restarts.limit_error(reason)

    def _start_trainer(self) -> list[Child]:
        self._rendezvous_file.unlink(missing_ok=True)  # the file holds the addresses of the previous ranks
        ranks = [self._supervisor.start(TRAINER, "train")]
        for rank in range(1, self._config.trainer.ranks):
            ranks.append(self._supervisor.start(f"rank {rank} of {TRAINER}", "train", str(rank)))
        return ranks


def _record_of(child: Child) -> CrashRecord:
    try:
        return CrashRecord.model_validate_json(child.status.read_note())
    except ValueError:  # only an environment keeps a record, and it may have been killed while writing it
        return CrashRecord()
