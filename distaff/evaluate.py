"""`distaff eval`: evaluates a saved checkpoint on its run's held-out tasks, or on others."""

import asyncio
import json
import logging
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from distaff.environments import Environment, load_with_env_files, resolve_environments
from distaff.launcher.servers import running_servers, with_ports
from envlib.commands.evaluate import open_predictions
from envlib.config import RunConfig
from envlib.data.holdout import splitting
from envlib.env.runner import EnvRunner
from envlib.runtime.errors import DistaffError
from envlib.runtime.imports import heavy_imports
from envlib.storage.history import History
from envlib.storage.run_dir import CONFIG, EVALUATIONS, checkpoint_step
from trainer.checkpoint.integrity import read_state
from trainer.checkpoint.selection import StepChoice, select_checkpoint

log = logging.getLogger("distaff")

_SECTIONS = ("env", "inference", "openai", "seed", "wait_timeout")
_FOR_TRAINING: dict[str, object] = {"urls": [], "port": None, "colocate": False, "transfer": "files"}
"""The saved `inference` keys that are reset. The run's own servers hold other weights, and may be running."""


def evaluate(run_dir: Path, step: StepChoice, overrides: list[str]) -> None:
    """Evaluate a checkpoint, or with step 0 the model that the run began with, and print the metrics."""
    config = _config(run_dir, overrides, untrained=step == 0)
    checkpoint = None if step == 0 else select_checkpoint(run_dir, step)
    number = checkpoint_step(checkpoint) if checkpoint else 0
    metrics, folder = {"step": float(number)}, run_dir / EVALUATIONS / f"step_{number:06d}"
    with (
        splitting(lambda: History.read(run_dir).split),
        tempfile.TemporaryDirectory(prefix="distaff-") as scratch,
    ):
        envs = resolve_environments(config := with_ports(config))
        runners = {name: _runner(env, config) for name, env in envs.items()}

        async def run() -> None:
            for runner in runners.values():  # a bad data file is reported before a model is loaded
                await runner.load(training=False)
            config.model = _servable(run_dir, checkpoint, Path(scratch)) if checkpoint else config.model
            with running_servers(config, Path(scratch)):
                for name, runner in runners.items():
                    results = await _evaluate(runner, folder / f"{name}.jsonl")
                    metrics.update({f"eval/{name}/{key}": value for key, value in results.items()})

        asyncio.run(run())
    if len(metrics) == 1:
        raise DistaffError("no environment has held-out tasks: see `tasks('eval')` and env.eval_tasks")
    print(json.dumps(metrics | {"step": number}))


def _config(run_dir: Path, overrides: list[str], untrained: bool) -> RunConfig:
    """Return the run's saved config with the overrides, as a config for servers that only sample."""
    if not (run_dir / CONFIG).is_file():
        raise DistaffError(f"{run_dir} has no {CONFIG}. Name a directory of `distaff run` or `distaff sft`")
    for key in (override.partition("=")[0].strip() for override in overrides):
        section, _, leaf = key.partition(".")
        if (
            section not in _SECTIONS
            or (section == "inference" and leaf in _FOR_TRAINING)
            or key == "openai.base_url"
        ):
            raise DistaffError(
                f"--set {key} has no effect on `distaff eval`, which starts its own servers for the "
                f"checkpoint. It takes the keys of: {', '.join(_SECTIONS)}"
            )
    config = load_with_env_files(str(run_dir / CONFIG), overrides)
    config.inference = config.inference.model_copy(update=_FOR_TRAINING)
    config.api.port = None
    config.trainer.routing_replay = False
    if not (untrained and config.trainer.load_in_4bit):  # a merged adapter's base is already rounded
        config.trainer.lora_rank, config.trainer.load_in_4bit = 0, False
    return config


def _runner(env: Environment, config: RunConfig) -> EnvRunner:
    runner = EnvRunner(env.cls(env.config, env.servers), config.seed, config.wait_timeout)
    runner.episodes.saves_chats = True
    return runner


def _servable(run_dir: Path, checkpoint: Path, scratch: Path) -> str:
    """Return the folder of a full model with the checkpoint's weights."""
    if not read_state(checkpoint).get("lora"):
        return str(checkpoint.resolve())
    with heavy_imports():
        from distaff.export import export

    with redirect_stdout(None):
        export(run_dir, scratch / "merged", checkpoint_step(checkpoint), merge=True, dtype="float32")
    return str(scratch / "merged")


async def _evaluate(runner: EnvRunner, predictions: Path) -> dict[str, float]:
    await runner.connect()
    if own_hook := runner.episodes.overrides("evaluate"):
        log.warning("%s has its own `evaluate` hook, so its episodes cannot be saved", runner.name)
    with nullcontext() if own_hook else open_predictions(runner, predictions, False) as journal:
        runner.episodes.journal = journal
        results = await runner.evaluation()
    if journal and results:
        log.info("the episodes of %s are in %s", runner.name, journal.path)
    return results
