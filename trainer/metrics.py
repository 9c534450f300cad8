"""`metrics.jsonl`, with one line for each step, and its copy in wandb."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from envlib.config import RunConfig
from envlib.files import write_text
from envlib.group import ScoredDataGroup, mean_metrics
from envlib.protocol import Batch
from envlib.rundir import METRICS, METRICS_FORMAT, read_metrics
from trainer.dashboard import Dashboard

log = logging.getLogger("distaff")


def batch_metrics(batch: Batch) -> dict[str, float]:
    """What was sampled for a step. The reward is over every scored episode, trained on or not."""
    outcomes = batch.outcomes
    rewards = [reward for outcome in outcomes for reward in outcome.rewards]
    sampled = sum(outcome.sampled_tokens for outcome in outcomes)
    metrics: dict[str, float] = {
        "train/reward": fmean(rewards),
        "train/staleness": fmean(max(0, batch.step - 1 - o.version) for o in outcomes if not o.dropped),
        "train/groups": len(batch.groups),
        "train/sampled_tokens": sampled,
        "train/episode_tokens": sampled / len(rewards),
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
        self._dashboard = Dashboard(run_dir, config)

    def record(self, step: int, metrics: dict[str, float], groups: Sequence[ScoredDataGroup] = ()) -> None:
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
        self._dashboard.log(step, finite, groups)

    def close(self) -> None:
        self._dashboard.close()

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in self.lines))
