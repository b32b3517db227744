"""Plot what benchmarks/gemm.py wrote: a point a problem, wins and losses alike. Needs matplotlib.

python benchmarks/plot_gemm.py benchmarks/results/gemm-h100.csv docs/gemm-h100.png
"""

import csv
import sys
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot

TICKS = (0.7, 0.85, 1, 1.2, 1.5, 2, 3, 5, 7)


def main(table, picture):
    groups = {}
    with Path(table).open(newline="") as file:
        for row in csv.DictReader(file):
            groups.setdefault(row["group"], []).append(float(row["pytorch_us"]) / float(row["ours_us"]))
    figure, axes = pyplot.subplots(figsize=(9, 0.38 * len(groups) + 1), layout="constrained")
    for line, gains in enumerate(groups.values()):
        heights = [line + 0.5 * (index / len(gains) - 0.5) for index in range(len(gains))]
        axes.scatter(gains, heights, s=12, c=["#2a6fb0" if gain >= 1 else "#c8452f" for gain in gains], alpha=0.8)
        axes.plot([geometric_mean(gains)] * 2, [line - 0.38, line + 0.38], color="black")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), [f"{name}: {geometric_mean(gains):.2f}x" for name, gains in groups.items()])
    axes.invert_yaxis()
    axes.set_xlabel("speed over PyTorch's default; the bar is the geometric mean")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
