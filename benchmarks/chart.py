"""python chart.py FILE: draws the speed-ups that it reads as JSON from stdin."""

import json
import sys

import matplotlib
from matplotlib.figure import Figure


def draw(bars, path):
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "weightport", "font.size": 8})
    figure = Figure(figsize=(8, 0.9 + 0.2 * len(bars)))
    axes = figure.subplots()
    for label, colour, met in ("met", "#4c8fc7", True), ("missed", "#e8913a", False):
        if chosen := {place: bar["ratio"] for place, bar in enumerate(bars) if bar["met"] == met}:
            axes.barh(list(chosen), list(chosen.values()), 0.7, color=colour, label=label)
    goals = [bar["goal"] for bar in bars]
    axes.scatter(goals, range(len(bars)), 90, "black", marker="|", label="goal", zorder=3)
    for place, bar in enumerate(bars):
        end = max(bar["ratio"], bar["goal"]), place
        axes.annotate(f"{bar['ratio']:.1f}×", end, (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.set_yticks(range(len(bars)), [bar["name"] for bar in bars])
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08)
    axes.set(ylim=(len(bars) - 0.4, -0.6), xlabel="times as fast as the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.load(sys.stdin), sys.argv[1])
