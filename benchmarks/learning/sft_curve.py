"""Plot the loss of an SFT run, beside the held-out rewards in some evaluations."""

import argparse
from pathlib import Path

from gain import by_task, mean_and_error
from matplotlib.figure import Figure

from envlib.storage.run_dir import read_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_DIR")
    parser.add_argument("bars", nargs="+", metavar="LABEL=FILE[:METRIC]", help="files as for gain.py")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    loss, held_out = figure.subplots(1, 2)
    lines = [line for line in read_metrics(args.run) if "train/loss" in line]
    loss.plot([line["step"] for line in lines], [line["train/loss"] for line in lines])
    loss.set(title="SFT loss", xlabel="step")
    for label, _, spec in (bar.partition("=") for bar in args.bars):
        mean, error = mean_and_error(list(by_task(spec).values()))
        held_out.barh(label, mean, xerr=error, color="C0")
    held_out.set(title="Held-out reward", xlabel="mean ± one standard error")
    held_out.locator_params("x", nbins=5)
    held_out.invert_yaxis()
    for panel in (loss, held_out):
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
