"""`distaff run`: validates the config, starts the run's processes, and supervises them until the end."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from distaff.environments import load_with_env_files, resolve_environments
from distaff.launcher.approval import Approval
from distaff.launcher.origin import Start
from distaff.launcher.processes import RunProcesses
from distaff.launcher.progress import Progress
from distaff.launcher.restarts import RestartLimit
from distaff.launcher.resume import Resume
from distaff.launcher.servers import with_ports
from distaff.launcher.supervisor import Supervisor, encode_startup_payload
from envlib.config import RunConfig
from envlib.config.loading import find_config
from envlib.config.resume import is_saved_config
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import model_folder
from envlib.runtime.redaction import run_token
from envlib.storage.run_dir import SFT_SAMPLES, lock_run_dir
from envlib.types.protocol import Status

WATCH_SECONDS = 0.25


class Sampling(NamedTuple):
    """What an RL run has besides its trainer."""

    envs: list[str]
    starts_servers: bool
    resume: Resume


def run(
    name: str,
    overrides: list[str],
    run_dir: Path | None,
    allow_changes: bool = False,
    start_from: str | None = None,
) -> None:
    """Start or resume the run that the config `name` describes, and block until it ends."""
    config, source = load_with_env_files(name, overrides), find_config(name)
    if run_dir is None and is_saved_config(source):
        print(f"This is a separate run. To resume the original, add --run-dir {source.parent}")
    launch(config, source, run_dir or default_run_dir(source.stem, config), allow_changes, start_from)


def default_run_dir(name: str, config: RunConfig) -> Path:
    return Path("runs") / (name + (f"-seed{config.seed}" if config.seed else ""))


def launch(
    config: RunConfig, source: Path | None, run_dir: Path, allow_changes: bool, start_from: str | None
) -> None:
    """Like `run`, for a config that has been loaded. `source` is its file, if it has one."""
    if (run_dir / SFT_SAMPLES).exists():
        raise DistaffError(
            f"{run_dir} holds a supervised run. Give another --run-dir, and --from to start from it"
        )
    start = Start(run_dir, start_from, config, source)
    resolved = with_ports(config)
    envs = resolve_environments(resolved)
    if not start.origin:
        model_folder(config.required_model())  # download the model once, before several processes need it
    with lock_run_dir(run_dir, "run"):
        messages = start.create()
        resume = Resume(run_dir, config, envs, allow_changes, start.comment)
        progress = Progress(run_dir, config.trainer)
        for message in [
            *messages,
            f"Training {config.model} on {', '.join(envs)}. Logs are in {run_dir / 'logs'}",
        ]:
            progress.log(message)
        supervise(resolved, run_dir, progress, Sampling(list(envs), not config.inference.urls, resume))


def supervise(config: RunConfig, run_dir: Path, progress: Progress, sampling: Sampling | None) -> None:
    """Start a run's processes, and keep them going until it ends. Without `sampling`, the run is SFT."""
    with tempfile.TemporaryDirectory(prefix="distaff-") as scratch:
        rendezvous_file = Path(scratch, "ranks")  # torch's TCP store would listen on every interface
        settings: dict[str, object] = {"sft": True}
        check: Callable[[], list[str]] = list
        if sampling:
            settings = {
                "owns_servers": sampling.starts_servers,
                "approval": scratch,
                "split": sampling.resume.split,
            }
            check = partial(sampling.resume.poll, Approval(Path(scratch)))
        payload = encode_startup_payload(config, run_dir, init_method=f"file://{rendezvous_file}", **settings)
        try:
            with Supervisor(run_dir / "logs", payload) as supervisor, closing(progress), progress.spinner:
                urls = config.inference_urls if sampling and sampling.starts_servers else []
                envs, restarts = (
                    sampling.envs if sampling else [],
                    RestartLimit(config.max_restarts, progress.log),
                )
                processes = RunProcesses(supervisor, config, envs, urls, rendezvous_file, restarts)
                try:
                    reason = _watch(supervisor, processes, config, progress, check)
                except KeyboardInterrupt:
                    progress.log("Stopping after the trainer saves. Press Ctrl-C again to stop at once")
                    raise
                finally:
                    processes.stop_trainer_gracefully()
        except KeyboardInterrupt:
            progress.log(f"Stopped. The same command resumes the run in {run_dir}")
            raise
        progress.summary(reason)


def _watch(
    supervisor: Supervisor,
    processes: RunProcesses,
    config: RunConfig,
    progress: Progress,
    check_resume: Callable[[], list[str]],
) -> str:
    """Show progress and restart dead processes until the run finishes. Return the reason that it finished."""
    headers = {"Authorization": f"Bearer {token}"} if (token := run_token()) else {}
    with httpx.Client(base_url=config.api_url, headers=headers, trust_env=False, timeout=2) as api:
        while True:
            for message in check_resume():
                progress.log(message)
            exited, status = processes.exited_children(), _fetch_status(api) if processes.has_api else None
            progress.update(status)
            for warning in supervisor.new_warnings():
                progress.log(f"warning from {warning}")
            if reason := processes.supervise(exited, status, api):
                return reason
            time.sleep(WATCH_SECONDS)


def _fetch_status(api: httpx.Client) -> Status | None:
    try:
        return Status.model_validate_json(api.get("/v1/status").content)
    except (httpx.TransportError, ValueError):
        return None  # The API is still starting, or it has died, which its exit status shows.
