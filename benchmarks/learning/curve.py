"""Plot the learning curves of runs from their `metrics.jsonl`."""

import argparse
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from envlib.storage.run_dir import read_metrics

PANELS = {"train": "Training reward, sampled", "eval": "Held-out reward, ± one standard error"}


def new_figure(titles: Iterable[str]) -> tuple[Figure, Any]:
    """Return a figure, and its two panels of curves by step."""
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel="step")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.3)
    return figure, panels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", action="append", help="an environment's name, or several. Default: memagent")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--train", default="reward", help="the training metric to draw. Default: reward")
    parser.add_argument("--out", type=Path, help="default: docs/ENV.png")
    args = parser.parse_args()
    envs = args.env or ["memagent"]
    figure, panels = new_figure(
        title.replace("Training reward", f"Training {args.train}") for title in PANELS.values()
    )
    for run, env in itertools.product(args.runs, envs):
        for panel, key in zip(panels, [f"train/{env}/{args.train}", f"eval/{env}/reward"], strict=True):
            lines = [line for line in read_metrics(run) if key in line]
            steps, rewards = [line["step"] for line in lines], [line[key] for line in lines]
            errors = [line.get(f"{key}_stderr", 0) for line in lines]
            panel.errorbar(
                steps, rewards, errors, marker="o", markersize=3, label=env if envs[1:] else run.name
            )
    panels[-1].legend(frameon=False, loc="lower right")
    figure.savefig(args.out or f"docs/{envs[0]}.png", dpi=100)


if __name__ == "__main__":
    main()
