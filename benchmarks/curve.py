"""Plot the learning curves of runs from their `metrics.jsonl`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from envlib.rundir import CONFIG, read_metrics
from envlib.settings import load_config

PANELS = {"train/reward": "Training reward, sampled", "eval/memagent/reward": "Held-out accuracy, greedy"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, default=Path("docs/demo.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, (key, title) in zip(panels, PANELS.items(), strict=True):
        for run in args.runs:
            points = [(line["step"], line[key]) for line in read_metrics(run) if key in line]
            label = f"seed {load_config(str(run / CONFIG)).seed}"
            panel.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label)
        panel.set(title=title, xlabel="step", ylim=(0, 1.05))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.3)
    panels[-1].legend(frameon=False, loc="lower right")
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
