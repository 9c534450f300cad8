"""`distaff run`: check the config, start the four kinds of process, and watch them to the end."""

import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from envlib.config import RunConfig, url_of
from envlib.errors import DistaffError
from envlib.keys import run_token
from envlib.pretrained import model_folder
from envlib.protocol import Status
from envlib.rundir import CONFIG, exclusive
from envlib.settings import find_config
from launcher.environments import load_with_env_files, resolve_environments
from launcher.progress import Progress
from launcher.restarts import Restarts
from launcher.resume import save_config
from launcher.supervisor import Supervisor
from launcher.team import Team
from launcher.vllm import find_python
from server.hosting import listen

WATCH_SECONDS = 0.25


def run(name: str, overrides: list[str], run_dir: Path | None) -> None:
    config, source = load_with_env_files(name, overrides), find_config(name)
    served, starts_servers = _with_ports(config), not config.inference.urls
    if starts_servers and config.inference.backend == "vllm":
        served.inference.vllm_python = find_python(config.inference.vllm_python)
    envs = resolve_environments(served)
    model_folder(config.required_model())  # one download, before three processes want it
    run_dir = run_dir or Path("runs") / (source.stem + (f"-seed{config.seed}" if config.seed else ""))
    if source.resolve() == (run_dir / CONFIG).resolve() and not (run_dir / "logs").exists():
        raise DistaffError(f"the run would write its own {CONFIG} over {source}. Give another --run-dir")
    with exclusive(run_dir, "run"), tempfile.TemporaryDirectory(prefix="distaff-") as scratch:
        meeting = Path(scratch, "ranks")  # torch's TCP store would listen on every address
        greeting = json.dumps(
            {
                "config": served.model_dump(mode="json"),
                "run_dir": str(run_dir),
                "owns_servers": starts_servers,
                "meeting": f"file://{meeting}",
            }
        )
        moved_to = save_config(run_dir, config, envs)
        progress = Progress(run_dir, config.trainer)
        if moved_to:
            progress.say(f"An earlier attempt with other settings and no checkpoint is now in {moved_to}")
        progress.say(f"Training {config.model} on {', '.join(envs)}. Logs are in {run_dir / 'logs'}")
        try:
            with Supervisor(run_dir / "logs", greeting) as supervisor, progress.spinner:
                urls = served.inference_urls if starts_servers else []
                restarts = Restarts(config.max_restarts, progress.say)
                team = Team(supervisor, served, list(envs), urls, meeting, restarts)
                try:
                    reason = _watch(supervisor, team, served, progress)
                except KeyboardInterrupt:
                    progress.say("Stopping, once the trainer has saved. Ctrl-C again does not wait for that")
                    raise
                finally:
                    team.let_the_trainer_save()
        except KeyboardInterrupt:
            progress.say(f"Stopped. The same command resumes the run in {run_dir}")
            raise
        progress.summary(reason)


def _watch(supervisor: Supervisor, team: Team, config: RunConfig, progress: Progress) -> str:
    """Show progress until the trainer ends, and return why it did."""
    headers = {"Authorization": f"Bearer {token}"} if (token := run_token()) else {}
    with httpx.Client(base_url=config.api_url, headers=headers, trust_env=False, timeout=2) as api:
        while True:
            exited, status = team.exits(), _status(api)
            progress.update(status)
            for warning in supervisor.warnings():
                progress.say(f"warning from {warning}")
            if reason := team.tend(exited, status, api):
                return reason
            time.sleep(WATCH_SECONDS)


def _status(api: httpx.Client) -> Status | None:
    try:
        return Status.model_validate_json(api.get("/v1/status").content)
    except (httpx.TransportError, ValueError):
        return None  # still starting, or dead, which its exit status shows


def _with_ports(config: RunConfig) -> RunConfig:
    """A copy with a free port for each server that has none. A port that is taken is reported now."""
    served = config.model_copy(deep=True)
    with ExitStack() as held:

        def take(port: int, host: str) -> int:
            return held.enter_context(listen(port, host)).getsockname()[1]

        api, own = served.api, served.inference
        api.port, api.url = take(api.port or 0, api.host), None
        own.urls = own.urls or [
            url_of(own.host, take(own.port + n if own.port else 0, own.host)) for n in range(own.servers)
        ]
    return served
