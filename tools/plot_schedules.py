"""Draws docs/schedules.svg. The scores are the record of the runs that docs/results.md describes."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# mIoU by training steps.
SCORES = {
    "Baseline": {600: 35.8, 3000: 49.4, 6000: 52.0, 9000: 59.4},
    "With the head": {600: 41.0, 3000: 57.3, 6000: 55.1},
}


def main() -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for (label, scores), text_offset in zip(SCORES.items(), (-14, 7), strict=True):
        axes.plot(list(scores), list(scores.values()), "o-", label=label)
        for point in scores.items():
            axes.annotate(f"{point[1]:.1f}", point, (0, text_offset), textcoords="offset points", ha="center")
    axes.set(xlabel="Training steps", ylabel="mIoU (%)", xticks=list(SCORES["Baseline"]), ylim=(31, 63))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(Path(__file__).parents[1] / "docs/schedules.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
