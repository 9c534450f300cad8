"""`metrics.jsonl`, with one line for each step, and its copy in wandb."""

import json
import logging
import math
import os
import uuid
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from envlib.config import RunConfig
from envlib.errors import DistaffError, first_line
from envlib.files import write_text
from envlib.group import mean_metrics
from envlib.protocol import Batch
from envlib.rundir import METRICS, METRICS_FORMAT, read_metrics

log = logging.getLogger("distaff")


def batch_metrics(batch: Batch) -> dict[str, float]:
    """What was sampled for a step. The reward is over every scored episode, trained on or not."""
    outcomes = batch.outcomes
    metrics: dict[str, float] = {
        "train/reward": fmean(reward for outcome in outcomes for reward in outcome.rewards),
        "train/staleness": fmean(max(0, batch.step - 1 - o.version) for o in outcomes if not o.dropped),
        "train/groups": len(batch.groups),
        "train/sampled_tokens": sum(outcome.sampled_tokens for outcome in outcomes),
    }
    for env in sorted({outcome.env for outcome in outcomes if outcome.rewards}):
        own = [outcome for outcome in outcomes if outcome.env == env]
        means = mean_metrics(outcome.metrics for outcome in own)
        means["reward"] = fmean(reward for outcome in own for reward in outcome.rewards)
        metrics |= {f"train/{env}/{name.removeprefix('train/')}": value for name, value in means.items()}
    metrics |= Counter(f"dropped/{outcome.dropped}" for outcome in outcomes if outcome.dropped)
    metrics |= Counter(f"errors/{error.partition(':')[0]:.40}" for o in outcomes for error in o.errors)
    return metrics


class MetricsLog:
    def __init__(self, run_dir: Path, step: int, config: RunConfig) -> None:
        """Lines past `step` go, since those steps are about to be taken again."""
        self._path = run_dir / METRICS
        self.lines = [line for line in read_metrics(run_dir) if line["step"] <= step]
        self._rewrite()
        self._wandb = _start_wandb(run_dir, config) if config.wandb.project else None

    def record(self, step: int, metrics: dict[str, float]) -> None:
        """Add a step's line, or add to it if it is the last."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if len(finite) < len(metrics):
            log.warning("step %d: not finite, and so not recorded: %s", step, sorted(metrics.keys() - finite))
        if self.lines and self.lines[-1]["step"] == step:
            self.lines[-1] |= finite
            self._rewrite()
        else:
            self.lines.append({"step": step, **finite, "format": METRICS_FORMAT})
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.lines[-1]) + "\n")
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave a checkpoint without its steps' lines
        if self._wandb:
            try:
                self._wandb.log({"step": step, **finite})
            except Exception as error:  # a run must outlive its dashboard
                log.warning("wandb did not take step %d: %s", step, first_line(error))

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in self.lines))


def _start_wandb(run_dir: Path, config: RunConfig) -> Any:
    try:
        import wandb
    except ImportError:
        raise DistaffError("wandb.project is set, but wandb is not installed: pip install wandb") from None
    # A resumed run goes on under the same id.
    id_file = run_dir / "wandb_id"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:16])
    try:
        run = wandb.init(
            project=config.wandb.project,
            name=config.wandb.name or run_dir.resolve().name,
            id=id_file.read_text(encoding="utf-8").strip(),
            resume="allow",
            dir=run_dir,
            config=config.model_dump(mode="json", exclude={"env", "openai"}),  # those two may hold keys
        )
    except Exception as error:
        raise DistaffError(f"wandb did not start: {first_line(error)}. Try `wandb login`") from None
    run.define_metric("*", step_metric="step")
    return run
