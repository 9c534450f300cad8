"""What `distaff run` shows: a line for each step, a live status on a terminal, and the result."""

import math
import time
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.status import Status as Spinner
from rich.text import Text

from envlib.config import TrainerConfig
from envlib.protocol import Status
from envlib.rundir import METRICS, list_checkpoints, read_metrics

Line = dict[str, float]


class Progress:
    def __init__(self, run_dir: Path, config: TrainerConfig) -> None:
        self._run_dir, self._config = run_dir, config
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.spinner = Spinner("starting", console=self._console)
        self._began = time.monotonic()
        self._lines = read_metrics(run_dir)
        self._shown = {text for index in range(len(self._lines)) for text in self._texts(index, False)}
        self._stamp = self._metrics_stamp()

    def say(self, text: str) -> None:
        self._console.print(text)

    def update(self, status: Status | None) -> None:
        if (stamp := self._metrics_stamp()) != self._stamp:
            self._stamp, self._lines = stamp, read_metrics(self._run_dir)
            for index in range(len(self._lines)):
                for key, text in zip(self._texts(index, False), self._texts(index, True), strict=True):
                    if key not in self._shown:
                        self._shown.add(key)
                        self.say(text)
        self.spinner.update(Text(f"{_duration(time.monotonic() - self._began)}  {self._doing(status)}"))

    def summary(self, reason: str) -> None:
        self.say(f"\n{reason}")
        names = sorted({name for line in self._lines for name in _eval_names(line)})
        for name in names:
            scored = [line for line in self._lines if f"eval/{name}/reward" in line]
            before, after = (line[f"eval/{name}/reward"] for line in (scored[0], scored[-1]))
            tasks = scored[-1].get(f"eval/{name}/tasks")
            on = f" on {tasks:.0f} held-out tasks" if tasks else ""
            first, last = (line.get(f"eval/{name}/reward_stderr", 0) for line in (scored[0], scored[-1]))
            noise = (
                f" (the change has a standard error of {math.hypot(first, last):.2f})"
                if first or last
                else ""
            )
            self.say(f"{name}, greedy reward{on}: before {before:.2f}, after {after:.2f}{noise}")
        self.say(f"The run is in {self._run_dir}. It took {_duration(time.monotonic() - self._began)}.")
        if checkpoints := list_checkpoints(self._run_dir):
            self.say(f"The trained model is in {checkpoints[-1]}")
        self.say(f"`distaff view {self._run_dir}` shows its curves and episodes")

    def _metrics_stamp(self) -> tuple[int, int] | None:
        path = self._run_dir / METRICS
        return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None

    def _texts(self, index: int, with_time_left: bool) -> list[str]:
        line, steps = self._lines[index], self._config.steps
        head, texts = f"step {line['step']:>{len(str(steps))}}/{steps}", []
        if "train/reward" in line:
            counts = [f"{n:.0f} {key}" for key, n in line.items() if key.startswith(("dropped/", "errors/"))]
            texts.append(
                f"{head}  reward {line['train/reward']:.3f}  {line['train/tokens_per_second']:,.0f} tokens/s"
                + (f"  {_duration(self._seconds_left(index))} left" if with_time_left else "")
                + (f"  ({', '.join(counts)})" if counts else "")
            )
        for name in _eval_names(line):
            errors = line.get(f"eval/{name}/errors")
            failed = f"  ({errors:.0f} tasks failed, and are left out)" if errors else ""
            texts.append(f"{head}  held-out {name} {line[f'eval/{name}/reward']:.3f}{failed}")
        return texts

    def _seconds_left(self, index: int) -> float:
        steps, step = self._config.steps, int(self._lines[index]["step"])
        if step >= steps:
            return 0
        recent = [
            line["time/step"] for line in self._lines[max(0, index - 4) : index + 1] if "time/step" in line
        ]
        evaluation = next((line["time/eval"] for line in self._lines[index::-1] if "time/eval" in line), 0)
        evaluations = (steps - 1) // self._config.eval_every - step // self._config.eval_every + 1
        return (steps - step) * fmean(recent) + evaluations * evaluation

    def _doing(self, status: Status | None) -> str:
        if status is None or status.version is None:
            return "loading the model"
        if status.evaluating:
            return f"evaluating step {status.version} on held-out tasks"
        if status.leased_step > status.version:
            return f"training step {status.version + 1}"
        if status.version >= self._config.steps:
            return "saving"
        ready = f"{status.counts['queued']} of {self._config.groups_per_step} groups"
        return f"sampling for step {status.version + 1}: {ready}"


def _eval_names(line: Line) -> list[str]:
    parts = [key.split("/") for key in line]
    return [part[1] for part in parts if len(part) == 3 and part[0] == "eval" and part[2] == "reward"]


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s"
