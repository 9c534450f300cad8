"""`metrics.jsonl`, with one line for each step, and its copy in wandb."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev

from envlib.config import RunConfig
from envlib.storage.files import write_text
from envlib.storage.run_dir import METRICS, METRICS_FORMAT, read_metrics
from envlib.types.batch_stream import SerializedBatch
from envlib.types.group import ScoredDataGroup, mean_metrics
from envlib.types.protocol import Batch
from trainer.monitoring.wandb_logger import WandbLogger

log = logging.getLogger("distaff")


def batch_metrics(batch: Batch | SerializedBatch) -> dict[str, float]:
    """Summarise what was sampled for a step. The reward is the mean over all episodes, dropped ones too."""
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
        env_outcomes = [outcome for outcome in outcomes if outcome.env == env]
        means = mean_metrics(outcome.metrics for outcome in env_outcomes)
        groups = [outcome.rewards for outcome in env_outcomes if outcome.rewards]
        env_rewards = [reward for group in groups for reward in group]
        means["reward"] = fmean(env_rewards)
        metrics[f"rewards/{env}/max"] = max(env_rewards)
        # Tasks differ in difficulty, which the spread of the groups' means shows only if there are enough.
        spreads = env_rewards, [fmean(group) for group in groups]
        metrics[f"rewards/{env}/stderr"] = max(pstdev(values) / math.sqrt(len(values)) for values in spreads)
        metrics |= {f"train/{env}/{name.removeprefix('train/')}": value for name, value in means.items()}
    metrics |= Counter(f"dropped/{outcome.dropped}" for outcome in outcomes if outcome.dropped)
    metrics |= Counter(f"errors/{error.partition(':')[0]:.40}" for o in outcomes for error in o.errors)
    return metrics


class MetricsLog:
    """Writes each step's metrics to `metrics.jsonl`, and to wandb if the config names a project.

    Opening the log removes the lines after `step`, because the resumed run takes those steps again.
    """

    def __init__(self, run_dir: Path, step: int, config: RunConfig) -> None:
        self._path = run_dir / METRICS
        _repair_last_line(self._path)
        lines = [line for line in self.lines if line["step"] <= step]
        write_text(self._path, "".join(map(_json_line, lines)))
        self.first_reward = next((line.get("train/reward") for line in lines if line["step"]), None)
        self.last = lines[-1] if lines else {}
        self._end = self._path.stat().st_size
        self._last_start = self._end - (len(_json_line(self.last)) if lines else 0)
        self._wandb = WandbLogger(run_dir, config)

    @property
    def lines(self) -> list[dict[str, float]]:
        """All lines so far, read from the file."""
        return read_metrics(self._path.parent)

    def record(self, step: int, metrics: dict[str, float], groups: Sequence[ScoredDataGroup] = ()) -> None:
        """Append a line for `step`, or merge the metrics into the last line if that is the same step's."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if len(finite) < len(metrics):
            log.warning("step %d: ignoring non-finite metrics: %s", step, sorted(metrics.keys() - finite))
        if self.last.get("step") != step:
            self.last, self._last_start = {"step": step, **finite, "format": METRICS_FORMAT}, self._end
        self.last |= finite
        if self.first_reward is None:
            self.first_reward = finite.get("train/reward")
        with self._path.open("r+b") as file:
            file.seek(self._last_start)
            file.write(_json_line(self.last).encode())
            self._end = file.truncate()
            os.fsync(file.fileno())  # or a power failure could leave a checkpoint without its metrics
        self._wandb.log(step, finite, groups)

    def close(self) -> None:
        self._wandb.close()


def _json_line(line: dict[str, float]) -> str:
    return json.dumps(line) + "\n"


def _repair_last_line(path: Path) -> None:
    """Restore the step's own metrics if a crash tore its line while an evaluation was being added."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    step_metrics, marker, _ = text.rpartition("\n")[2].partition(f'"format": {METRICS_FORMAT},')
    if marker:
        write_text(path, text[: text.rfind("\n") + 1] + step_metrics + marker.removesuffix(",") + "}\n")
