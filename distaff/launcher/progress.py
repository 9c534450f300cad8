"""The terminal output of `distaff run`: a line for each step, a live status, and a final summary."""

import math
import time
from collections import deque
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.status import Status as Spinner
from rich.text import Text

from envlib.config import TrainerConfig
from envlib.runtime.terminal import printable
from envlib.storage.run_dir import MetricsFollower, list_checkpoints
from envlib.types.protocol import Status
from trainer.checkpoint.selection import best_step

MetricsLine = dict[str, float]
RECENT_STEPS = 5


class Progress:
    """Follows a run's `metrics.jsonl`, and prints each new step and evaluation."""

    def __init__(self, run_dir: Path, config: TrainerConfig) -> None:
        self._run_dir, self._config = run_dir, config
        self._console = Console(
            highlight=False, markup=False, emoji=False, soft_wrap=True, force_jupyter=False
        )
        self.spinner = Spinner("starting", console=self._console)
        self._start_time = time.monotonic()
        self._metrics = MetricsFollower(run_dir)
        self._recent: deque[MetricsLine] = deque(maxlen=RECENT_STEPS)
        self._evaluations: dict[str, tuple[MetricsLine, MetricsLine]] = {}
        """For each environment, the metrics lines of its first and its latest evaluation."""
        self._eval_seconds = 0.0
        self._shown = (-1.0, 0)
        """The last step that was printed, and how many of its messages were printed."""
        self._read_metrics()

    def log(self, text: str) -> None:
        """Print a message, which may quote a child's log, without its control characters."""
        self._console.print(printable(text, newline="\n"))

    def update(self, status: Status | None) -> None:
        """Print any new metrics, and refresh the live status line."""
        for text in self._read_metrics():
            self.log(printable(text))  # one line, whatever the causes of errors are called
        self.spinner.update(Text(f"{self._elapsed()}  {self._activity(status)}"))

    def summary(self, reason: str) -> None:
        """Print why the run ended, how the held-out rewards changed, and where the results are."""
        self.log(f"\n{reason}")
        for name, (first, last) in sorted(self._evaluations.items()):
            before, after = (line[f"eval/{name}/reward"] for line in (first, last))
            tasks = last.get(f"eval/{name}/tasks")
            scope = f" on {tasks:.0f} held-out tasks" if tasks else ""
            stderr = math.hypot(*(line.get(f"eval/{name}/reward_stderr", 0) for line in (first, last)))
            noise = f" (the change has an unpaired standard error of {stderr:.2f})" if stderr else ""
            self.log(f"{name}, reward{scope}: before {before:.2f}, after {after:.2f}{noise}")
        self.log(f"The run is in {self._run_dir}. It took {self._elapsed()}.")
        if checkpoints := list_checkpoints(self._run_dir):
            self.log(f"The trained model is in {checkpoints[-1]}")
        if (metric := self._config.best_metric) and (
            best := best_step(self._run_dir, metric, self._config.best_mode)
        ):
            self.log(f"The best checkpoint by {metric} is that of step {best}, which `--step best` selects")
        self.log(f"`distaff view {self._run_dir}` shows its curves and episodes")

    def close(self) -> None:
        self._metrics.close()

    def _elapsed(self) -> str:
        return _format_duration(time.monotonic() - self._start_time)

    def _read_metrics(self) -> list[str]:
        """Read new metrics lines, and return the messages that have not been printed yet."""
        replaced, lines = self._metrics.read_new()
        if replaced:
            self._recent.clear()
            self._evaluations.clear()
        unseen, last = [], (-1.0, 0) if replaced else self._shown
        for line in lines:
            self._record(line)
            messages = self._messages(line)
            unseen += [text for n, text in enumerate(messages, 1) if (line["step"], n) > self._shown]
            last = line["step"], len(messages)
        self._shown = last  # A trainer restart rewinds this, so that repeated steps are printed again.
        return unseen

    def _record(self, line: MetricsLine) -> None:
        if self._recent and self._recent[-1]["step"] == line["step"]:
            self._recent.pop()
        self._recent.append(line)
        self._eval_seconds = line.get("time/eval", self._eval_seconds)
        for name in _eval_names(line):
            self._evaluations[name] = self._evaluations.get(name, (line,))[0], line

    def _messages(self, line: MetricsLine) -> list[str]:
        steps = self._config.steps
        prefix, messages = f"step {line['step']:>{len(str(steps))}}/{steps}", []
        if "train/reward" in line:
            counts = [f"{n:.0f} {key}" for key, n in line.items() if key.startswith(("dropped/", "errors/"))]
            reward, speed = line["train/reward"], line["train/tokens_per_second"]
            left = _format_duration(self._seconds_left(int(line["step"])))
            problems = f"  ({', '.join(counts)})" if counts else ""
            kl = f"  teacher KL {line['train/teacher_kl']:.3f}" if "train/teacher_kl" in line else ""
            messages.append(
                f"{prefix}  reward {reward:.3f}{kl}  {speed:,.0f} tokens/s  {left} left{problems}"
            )
        elif "train/epoch" in line:
            loss, left = (
                line.get("train/loss", math.nan),
                _format_duration(self._seconds_left(int(line["step"]))),
            )
            messages.append(f"{prefix}  loss {loss:.4f}  epoch {line['train/epoch']:.2f}  {left} left")
        if "eval/loss" in line:
            messages.append(f"{prefix}  held-out loss {line['eval/loss']:.4f}")
        for name in _eval_names(line):
            errors = line.get(f"eval/{name}/errors")
            failed = f"  ({errors:.0f} tasks failed and are excluded)" if errors else ""
            messages.append(f"{prefix}  held-out {name} {line[f'eval/{name}/reward']:.3f}{failed}")
        return messages

    def _seconds_left(self, step: int) -> float:
        steps = self._config.steps
        step_seconds = [line["time/step"] for line in self._recent if "time/step" in line]
        if step >= steps or not step_seconds:
            return 0
        evaluations = (steps - 1) // self._config.eval_every - step // self._config.eval_every + 1
        return (steps - step) * fmean(step_seconds) + evaluations * self._eval_seconds

    def _activity(self, status: Status | None) -> str:
        if self._recent and "train/epoch" in self._recent[-1]:
            return "training"
        if status is None or status.version is None:
            return "loading the model"
        if status.evaluating:
            return f"evaluating step {status.version} on held-out tasks"
        if status.leased_step > status.version:
            return f"training step {status.version + 1}"
        if status.version >= self._config.steps:
            return "saving"
        size = self._config.groups_per_step
        ready = f"{min(status.counts['queued'], size)} of {size} groups"
        return f"sampling for step {status.version + 1}: {ready}"


def _eval_names(line: MetricsLine) -> list[str]:
    """Return the names of the environments whose evaluation reward is in this metrics line."""
    parts = [key.split("/") for key in line]
    return [part[1] for part in parts if len(part) == 3 and part[0] == "eval" and part[2] == "reward"]


def _format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s"
