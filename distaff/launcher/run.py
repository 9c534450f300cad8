"""`distaff run`: validates the config, starts the run's processes, and supervises them until the end."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx

from distaff.environments import load_with_env_files, resolve_environments
from distaff.launcher.approval import Approval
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
from envlib.storage.run_dir import CONFIG, lock_run_dir
from envlib.types.protocol import Status

WATCH_SECONDS = 0.25


def run(name: str, overrides: list[str], run_dir: Path | None, allow_changes: bool = False) -> None:
    """Start or resume the run that the config `name` describes, and block until it ends."""
    config, source = load_with_env_files(name, overrides), find_config(name)
    resolved, starts_servers = with_ports(config), not config.inference.urls
    envs = resolve_environments(resolved)
    model_folder(config.required_model())  # download the model once, before several processes need it
    if run_dir is None and is_saved_config(source):
        print(f"This is a separate run. To resume the original, add --run-dir {source.parent}")
    run_dir = run_dir or Path("runs") / (source.stem + (f"-seed{config.seed}" if config.seed else ""))
    if source.resolve() == (run_dir / CONFIG).resolve() and not (run_dir / "logs").exists():
        raise DistaffError(f"the run would overwrite {source} with its own {CONFIG}. Give another --run-dir")
    with lock_run_dir(run_dir, "run"), tempfile.TemporaryDirectory(prefix="distaff-") as scratch:
        rendezvous_file = Path(scratch, "ranks")  # torch's TCP store would listen on every interface
        resume = Resume(run_dir, config, envs, allow_changes)
        payload = encode_startup_payload(
            resolved,
            run_dir,
            owns_servers=starts_servers,
            init_method=f"file://{rendezvous_file}",
            approval=scratch,
            split=resume.split,
        )
        progress = Progress(run_dir, config.trainer)
        progress.log(f"Training {config.model} on {', '.join(envs)}. Logs are in {run_dir / 'logs'}")
        try:
            with Supervisor(run_dir / "logs", payload) as supervisor, closing(progress), progress.spinner:
                urls = resolved.inference_urls if starts_servers else []
                restarts = RestartLimit(config.max_restarts, progress.log)
                processes = RunProcesses(supervisor, resolved, list(envs), urls, rendezvous_file, restarts)
                try:
                    check = partial(resume.poll, Approval(Path(scratch)))
                    reason = _watch(supervisor, processes, resolved, progress, check)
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
            exited, status = processes.exited_children(), _fetch_status(api)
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
