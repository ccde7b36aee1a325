"""`python -m benchmarks.plot`: draws the summary table of docs/performance.md."""

import re
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| ([\d.]+)x \(([\d.]+) to ([\d.]+)\) \|$", re.MULTILINE)


def main() -> None:
    from matplotlib.figure import Figure

    rows = ROW.findall(PAGE.read_text().split("\n## ")[0])[::-1]
    labels = [f"{work}, against {peer}".replace("`", "") for work, peer, *_ in rows]
    ratios, lows, highs = ([float(row[column]) for row in rows] for column in range(2, 5))
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(labels, ratios, color="#7aa6c2", label="measured (median)")
    axes.hlines(labels, lows, highs, color="black", linewidth=1, label="range")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("megalm's speedup over the baseline")
    figure.legend(loc="outside lower right", ncols=2)
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()
