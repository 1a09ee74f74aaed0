"""Draw docs/speed.svg from the first table of docs/benchmarks.md, where the figures live."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)x ([^(|]+) \(", re.M)


def main():
    found = ROW.findall((DOCS / "benchmarks.md").read_text())
    # Rows that compare gpulsq with itself are not speed-ups over a peer.
    rows = [row for row in found if not row[2].startswith("gpulsq")][::-1]
    figure = Figure(figsize=(9, 0.27 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row[0] for row in rows], [float(row[1]) - 1 for row in rows], left=1)
    axes.bar_label(bars, [f" {ratio}x {peer}" for _, ratio, peer in rows], fontsize=8)
    axes.set(xscale="log", xlim=(0.8, 400), ylim=(-0.7, len(rows) - 0.3))
    axes.set_xlabel("times as fast as the fastest correct peer, on 2 CPU cores")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpulsq"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
    return figure


if __name__ == "__main__":
    main()
