"""`distaff sft`: tokenizes the data into the run directory, and supervises the trainer."""

from pathlib import Path

from distaff.environments import load_with_env_files
from distaff.launcher.entrypoints import run_supervised
from distaff.launcher.origin import Start
from distaff.launcher.progress import Progress
from distaff.launcher.resume import write_config
from distaff.launcher.run import default_run_dir, supervise
from distaff.sft_data import ChatData
from envlib.config import RunConfig, TeacherConfig, TrainerConfig
from envlib.config.loading import find_config
from envlib.config.resume import run_inputs, run_rule
from envlib.data.holdout import current_rule, splitting
from envlib.runtime.errors import DistaffError
from envlib.runtime.redaction import without_secrets
from envlib.storage.changes import Inputs
from envlib.storage.history import RUN, History, Parts, check_run, history_lock, warnings_of
from envlib.storage.journal import settings_path
from envlib.storage.run_dir import (
    HISTORY,
    METRICS,
    SFT_HELD_OUT,
    SFT_SAMPLES,
    STORE,
    checkpoint_step,
    list_checkpoints,
    lock_run_dir,
)
from trainer.distributed.rank_info import RankInfo

DATA = "supervised data"
"""The part of a run's history that holds the fingerprints of its rows."""
_RL_KEYS = (
    *("algorithm", "advantage", "importance_sampling", "importance_low", "importance_high", "turn_discount"),
    *("clip_low", "clip_high", "max_tasks_per_step", "routing_replay", "max_logprob_gap", "eval_staleness"),
)


def sft(
    name: str,
    overrides: list[str],
    data: str,
    held_out: str | None,
    run_dir: Path | None,
    allow_changes: bool = False,
    start_from: str | None = None,
    rank_info: RankInfo | None = None,
) -> None:
    """Start or resume supervised fine-tuning on the rows of `data`, and block until it ends.

    With `rank_info`, `torchrun` has started the ranks, and this process is one of them.
    """
    config, ignored = _without_rl_settings(load_with_env_files(name, overrides), bool(held_out))
    source = find_config(name)
    run_dir = run_dir or default_run_dir(f"{source.stem}-sft", config)
    if (run_dir / STORE).exists() or (list_checkpoints(run_dir) and DATA not in History.read(run_dir).parts):
        raise DistaffError(f"{run_dir} holds an RL run. Give another --run-dir, and --from to start from it")
    start = Start(run_dir, start_from, config, source)
    if rank_info and rank_info.rank:
        return run_supervised(config, run_dir, rank_info)
    sources = {SFT_SAMPLES: ChatData(data, config)} | (
        {SFT_HELD_OUT: ChatData(held_out, config)} if held_out else {}
    )
    with lock_run_dir(run_dir, "run"):
        messages = start.create()
        if ignored:
            messages.append(f"warning: supervised training has no use for {', '.join(ignored)}")
        messages += [f"warning: {text}" for text in _prepare(run_dir, config, sources, allow_changes)]
        write_config(run_dir, config, without_secrets(config.env), History.read(run_dir).split, start.comment)
        progress = Progress(run_dir, config.trainer)
        for message in [*messages, f"Training {config.model} on {data}. Logs are in {run_dir / 'logs'}"]:
            progress.log(message)
        if rank_info:
            run_supervised(config, run_dir, rank_info)
        else:
            supervise(config, run_dir, progress, None)


def _without_rl_settings(config: RunConfig, evaluates: bool) -> tuple[RunConfig, list[str]]:
    """Return a config that may also describe an RL run without the keys for that, and the keys' names."""
    values, defaults = config.trainer.model_dump(), TrainerConfig().model_dump()
    unused = {*_RL_KEYS, *([] if evaluates else ["best_metric", "best_mode"])}
    of_algorithm = TrainerConfig(algorithm=config.trainer.algorithm)
    unused |= {"aggregation"} if values["aggregation"] == of_algorithm.aggregation else set()
    ignored = [f"trainer.{key}" for key in values if key in unused and values[key] != defaults[key]]
    ignored += ["teacher"] * config.teacher.enabled + ["max_staleness"] * bool(config.max_staleness)
    trainer = config.trainer.model_copy(update={key: defaults[key] for key in unused})
    return config.model_copy(
        update={"trainer": trainer, "teacher": TeacherConfig(), "max_staleness": 0}
    ), ignored


def _prepare(
    run_dir: Path, config: RunConfig, sources: dict[str, ChatData], allow_changes: bool
) -> list[str]:
    """Refuse a changed run, save the samples, and record what the run depends on. Return any warnings."""
    checkpoints = list_checkpoints(run_dir)
    names = {SFT_SAMPLES: "the training data", SFT_HELD_OUT: "the held-out data"}
    data = Inputs(fingerprints={names[file]: source.digest for file, source in sources.items()})
    rule = run_rule(config, trained=bool(checkpoints))
    parts: Parts = {RUN: (run_inputs(config), rule), DATA: (data, rule)}
    if checkpoints:
        check_run(run_dir, parts, allow_changes)
    else:  # nothing was saved, so the run starts afresh
        for stale in (METRICS, HISTORY):
            (run_dir / stale).unlink(missing_ok=True)
    warnings = [source.save(run_dir / file) for file, source in sources.items()]
    if SFT_HELD_OUT not in sources:
        settings_path(run_dir / SFT_HELD_OUT).unlink(missing_ok=True)
        (run_dir / SFT_HELD_OUT).unlink(missing_ok=True)
    with history_lock(run_dir), splitting(lambda: config.split_rule):
        history = History.read(run_dir) if checkpoints else History(split=current_rule())
        changes = history.add(parts, max(map(checkpoint_step, checkpoints), default=0))
        history.run_dir = str(run_dir.resolve())
        history.write(run_dir)
    return [*filter(None, warnings), *warnings_of(changes, run_dir)]
