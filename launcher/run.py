"""`distaff run`: check the config, start the four kinds of process, and watch them to the end."""

import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from envlib.config import RunConfig, loopback_url
from envlib.errors import DistaffError
from envlib.pretrained import model_folder
from envlib.protocol import Status
from envlib.rundir import CONFIG, exclusive
from envlib.settings import find_config
from launcher.environments import load_with_env_files, resolve_environments
from launcher.progress import Progress
from launcher.resume import save_config
from launcher.servers import Servers
from launcher.supervisor import Child, Supervisor
from launcher.vllm import find_python
from server.hosting import listen
from trainer.seat import RANK_LOST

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
        greeting = json.dumps(
            {
                "config": served.model_dump(mode="json"),
                "run_dir": str(run_dir),
                "owns_servers": starts_servers,
                "meeting": f"file://{scratch}/ranks",  # torch's TCP store would listen on every address
            }
        )
        moved_to = save_config(run_dir, config, envs)
        progress = Progress(run_dir, config.trainer)
        if moved_to:
            progress.say(f"An earlier attempt with other settings and no checkpoint is now in {moved_to}")
        progress.say(f"Training {config.model} on {', '.join(envs)}. Logs are in {run_dir / 'logs'}")
        try:
            with Supervisor(run_dir / "logs", greeting) as supervisor, progress.spinner:
                supervisor.start("the rollout API", "api")
                servers = Servers(supervisor, served.inference_urls if starts_servers else [], progress.say)
                for env in envs:
                    supervisor.start(f"the environment {env}", "env", env)
                trainer = supervisor.start("the trainer", "train")
                for rank in range(1, config.trainer.ranks):
                    supervisor.start(f"rank {rank} of the trainer", "train", str(rank))
                reason = _watch(supervisor, servers, trainer, served, progress)
        except KeyboardInterrupt:
            progress.say(f"Stopped. The same command resumes the run in {run_dir}")
            raise
        progress.summary(reason)


def _watch(
    supervisor: Supervisor, servers: Servers, trainer: Child, config: RunConfig, progress: Progress
) -> str:
    """Show progress until the trainer ends, and return why it did. The children wait for each other."""
    with httpx.Client(base_url=config.api_url, trust_env=False, timeout=2) as api:
        while True:
            exited = [
                one for one in supervisor.children if not servers.owns(one) and one.process.poll() is not None
            ]
            if sum(one.process.returncode == RANK_LOST for one in exited) < config.trainer.ranks:
                exited = [
                    one for one in exited if one.process.returncode != RANK_LOST
                ]  # the cause is to come
            status = _status(api)
            progress.update(status)
            for warning in supervisor.warnings():
                progress.say(f"warning from {warning}")
            if not (status and status.finished):
                servers.tend(api)  # servers are blamed first: the others fail because of them
            if status and status.finished:
                if trainer in exited and trainer.process.returncode:
                    raise DistaffError(f"{status.finished}\nThe logs are in {trainer.log.parent}")
                if trainer in exited:
                    return status.finished
            elif exited and (status or any(child.process.returncode for child in exited)):
                raise next((child for child in exited if child.process.returncode), exited[0]).obituary()
            elif supervisor.children[0] in exited:
                raise exited[0].obituary()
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

        def take(port: int) -> int:
            return held.enter_context(listen(port)).getsockname()[1]

        served.api.port, own = take(served.api.port or 0), served.inference
        own.urls = own.urls or [
            loopback_url(take(own.port + n if own.port else 0)) for n in range(own.servers)
        ]
    return served
