"""Plots loss curves from metrics records."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from megalm.metrics.jsonl import Record

# Labels are file names, so a dollar sign must not start a formula.
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
CURVES: dict[str, tuple[str, dict[str, Any]]] = {
    "loss": ("training", {"linewidth": 1.2}),
    "eval_loss": ("validation", {"marker": "o", "linestyle": "--", "markersize": 5}),
    "test_loss": ("test", {"marker": "*", "linestyle": "", "markersize": 11}),
}
# Extra panels: for PPO and GRPO, whose losses say little, for DPO, and for sparse models.
PANELS = {
    "score": "Score",
    "rewards/accuracies": "Pairs with a positive margin",
    "kl": "KL from the reference",
    "aux_loss": "Balance loss (1 is even)",
}
POSITIONS = ("eval_loss_by_position", "test_loss_by_position")


def points(records: Sequence[Record], field: str) -> list[tuple[int, float]]:
    return [(record["step"], record[field]) for record in records if isinstance(record.get(field), int | float)]


def draw(runs: Mapping[str, Sequence[Record]]) -> Figure:
    """Loss by step for each named run and, where a run has it, its score, KL, experts' load and loss by position."""
    by_position = {
        name: (record["step"], record[field])
        for name, records in runs.items()
        for record, field in product(records, POSITIONS)
        if record.get(field)
    }
    everything = [record for records in runs.values() for record in records]
    titles = {"loss": next(iter(runs)) if len(runs) == 1 else "Loss"}
    titles |= {metric: title for metric, title in PANELS.items() if points(everything, metric)}
    loads = {name: found for name, records in runs.items() if (found := _loads(records))}
    count = len(titles) + len(loads) + bool(by_position)
    figure = Figure(figsize=(4 + 4 * count, 4.5), dpi=140, layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for number, (name, records) in enumerate(runs.items()):
        prefix = f"{name}: " if len(runs) > 1 else ""
        for (panel, metric), (shade, field) in product(zip(panels, titles, strict=False), enumerate(CURVES)):
            if curve := points(records, field.replace("loss", metric)):
                label, style = CURVES[field]
                colour = f"C{number if prefix else shade}"
                marker = {"marker": "."} if len(curve) == 1 else {}
                panel.plot(*zip(*curve, strict=True), color=colour, label=prefix + label, **(marker | style))
        if name in by_position:
            step, losses = by_position[name]
            panels[-1].plot(*zip(*losses, strict=True), "o-", color=f"C{number}", label=f"{prefix}step {step}")
    for panel, (metric, title) in zip(panels, titles.items(), strict=False):
        _label_axes(panel, "step", metric, title)
    for panel, (name, by_step) in zip(panels[len(titles) :], loads.items(), strict=False):
        _draw_loads(panel, by_step, f"{name}: fullest expert" if len(runs) > 1 else "Fullest expert")
    if by_position:
        _label_axes(panels[-1], "position in the row", "loss", "Loss by position")
    return figure


def _loads(records: Sequence[Record]) -> dict[int, dict[int, float]]:
    """The fullest expert's load over the mean, by step and then by layer."""
    field = "expert_load_by_layer"
    return {record["step"]: dict(record[field]) for record in records if record.get(field)}


def _draw_loads(panel: Any, loads: Mapping[int, Mapping[int, float]], title: str) -> None:
    layers = sorted({layer for by_layer in loads.values() for layer in by_layer})
    table = [[by_layer.get(layer, math.nan) for by_layer in loads.values()] for layer in layers]
    cells = panel.pcolormesh(_edges(list(loads)), _edges(layers), table, vmin=1, cmap="magma_r", rasterized=True)
    panel.figure.colorbar(cells, ax=panel, label="load over the mean")
    panel.set(xlabel="step", ylabel="layer", title=title)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def _edges(centres: Sequence[int]) -> list[float]:
    return [centres[0] - 0.5, *((before + after) / 2 for before, after in pairwise(centres)), centres[-1] + 0.5]


def save(runs: Mapping[str, Sequence[Record]], path: Path, file_format: str) -> None:
    with matplotlib.rc_context(STYLE):
        draw(runs).savefig(path, format=file_format)


def _label_axes(panel: Any, xlabel: str, ylabel: str, title: str) -> None:
    panel.set(xlabel=xlabel, ylabel=ylabel, title=title)
    panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    panel.grid(alpha=0.3)
    # Labels are set afterwards, since a legend leaves out any that starts with an underscore.
    legend = panel.legend(panel.lines, ["label"] * len(panel.lines), frameon=False)
    for text, line in zip(legend.get_texts(), panel.lines, strict=True):
        text.set_text(line.get_label())
