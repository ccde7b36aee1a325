"""Plots metrics records: a panel for each kind of metric that the runs have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from megalm.metrics.jsonl import Record

Runs = Mapping[str, Sequence[Record]]
Points = list[tuple[int, float]]

# Labels are file names, so a dollar sign must not start a formula.
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
COLUMNS = 3
MOST_LARGE_LABELS = 6  # A longer legend would cover the curves.
LINE: dict[str, Any] = {"linewidth": 1.2}
EVALUATION: dict[str, Any] = {"marker": "o", "linestyle": "--", "markersize": 5}
# A metric's curves: the pattern of each one's field, its label and its style.
CURVES: dict[str, tuple[str, dict[str, Any]]] = {
    "{}": ("training", LINE),
    "eval_{}": ("validation", EVALUATION),
    "test_{}": ("test", {"marker": "*", "linestyle": "", "markersize": 11}),
    "{}_mean": ("mean of the interval", {"linewidth": 1.2, "linestyle": ":"}),
    "{}_max": ("largest of the interval", {"marker": "^", "linestyle": "", "markersize": 3}),
}
TITLES = {
    "loss": "Loss",
    "score": "Score",
    "rewards/accuracies": "Pairs with a positive margin",
    "kl": "KL from the reference",
    "aux_loss": "Balance loss (1 is even)",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
# Metrics that are logged as METRIC/NAME, for each source or benchmark.
TITLES_BY_NAME = {
    "loss": "Loss by source",
    "acc": "Accuracy",
    "acc_norm": "Accuracy, normalised by length",
    "exact_match": "Exact match",
    "bits_per_byte": "Bits per byte",
}
POSITIONS = ("eval_loss_by_position", "test_loss_by_position")
# Fields that list a value for each layer: the panel's title, and the options of its colours.
BY_LAYER: dict[str, tuple[str, dict[str, Any]]] = {
    "expert_load_by_layer": ("Fullest expert, over the mean load", {"vmin": 1, "cmap": "magma_r"}),
    "grad_norm_by_layer": ("Gradient norm by layer", {"norm": "log"}),
    "weight_norm_by_layer": ("Weight norm by layer", {"norm": "log"}),
    "update_norm_by_layer": ("Update norm by layer", {"norm": "log"}),
}


class Curve(NamedTuple):
    label: str
    points: Points
    colour: int
    style: dict[str, Any]


class CurvePanel(NamedTuple):
    title: str
    metric: str
    curves: list[Curve]
    xlabel: str = "step"

    def draw(self, axes: Any) -> None:
        for label, points, colour, style in self.curves:
            marker = {"marker": "."} if len(points) == 1 else {}
            axes.plot(*zip(*points, strict=True), color=f"C{colour}", label=label, **(marker | style))
        axes.set(xlabel=self.xlabel, ylabel=self.metric, title=self.title)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        # Labels are set afterwards, since a legend leaves out any that starts with an underscore.
        size = "xx-small" if len(axes.lines) > MOST_LARGE_LABELS else None
        legend = axes.legend(axes.lines, ["label"] * len(axes.lines), frameon=False, fontsize=size)
        for text, line in zip(legend.get_texts(), axes.lines, strict=True):
            text.set_text(line.get_label())


class LayerPanel(NamedTuple):
    title: str
    values: Mapping[int, Mapping[Any, float | None]]  # By step, and then by layer.
    options: dict[str, Any]

    def draw(self, axes: Any) -> None:
        layers = list(dict.fromkeys(layer for by_layer in self.values.values() for layer in by_layer))
        table = [[by_layer.get(layer) or math.nan for by_layer in self.values.values()] for layer in layers]
        edges = _edges(list(self.values)), _edges(range(len(layers)))
        cells = axes.pcolormesh(*edges, table, rasterized=True, **self.options)
        plain = FuncFormatter(lambda value, _: f"{value:.3g}")  # A logarithmic scale's own labels are formulas.
        bar = axes.figure.colorbar(cells, ax=axes, format=plain)
        bar.ax.yaxis.set_minor_formatter("")
        if cells.norm.vmax < 100 * cells.norm.vmin:  # There may be no two powers of ten to label.
            bar.ax.yaxis.set_major_locator(MaxNLocator(5))
        axes.set(xlabel="step", ylabel="layer", title=self.title)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        rows = sorted({*range(0, len(layers), -(-len(layers) // 10)), len(layers) - 1})
        axes.set_yticks(rows, [str(layers[row]) for row in rows])


def points(records: Sequence[Record], field: str) -> Points:
    """The field's values. An interval's maximum stands at the step that had it."""
    found = (record for record in records if isinstance(record.get(field), int | float))
    return [(record.get(f"{field}_step") or record["step"], record[field]) for record in found]


def panels_of(runs: Runs) -> list[CurvePanel | LayerPanel]:
    titles = TITLES | ({"loss": next(iter(runs))} if len(runs) == 1 else {})
    with_curves = [
        *(CurvePanel(title, metric, list(_curves(runs, metric))) for metric, title in titles.items()),
        *(CurvePanel(title, metric, list(_curves_by_name(runs, metric))) for metric, title in TITLES_BY_NAME.items()),
        CurvePanel("Loss by position", "loss", list(_curves_by_position(runs)), "position in the row"),
    ]
    return [*(panel for panel in with_curves if panel.curves), *_layer_panels(runs)]


def draw(runs: Runs) -> Figure:
    panels = panels_of(runs)
    rows, columns = -(-len(panels) // COLUMNS), min(len(panels), COLUMNS)
    figure = Figure(figsize=(3 + 4 * columns, 4.2 * rows), dpi=140, layout="constrained")
    places = [figure.add_subplot(rows, columns, number + 1) for number in range(len(panels))]
    for panel, axes in zip(panels, places, strict=True):
        panel.draw(axes)
    return figure


def save(runs: Runs, path: Path, file_format: str) -> None:
    with matplotlib.rc_context(STYLE):
        draw(runs).savefig(path, format=file_format)


def _prefix(runs: Runs, name: str) -> str:
    return f"{name}: " if len(runs) > 1 else ""


def _curves(runs: Runs, metric: str) -> Iterator[Curve]:
    """Several runs have a colour each. One run has a colour for each curve."""
    for (number, name), (shade, pattern) in product(enumerate(runs), enumerate(CURVES)):
        label, style = CURVES[pattern]
        if found := points(runs[name], pattern.format(metric)):
            yield Curve(_prefix(runs, name) + label, found, number if len(runs) > 1 else shade, style)


def _curves_by_name(runs: Runs, metric: str) -> Iterator[Curve]:
    colours: dict[tuple[str, str], int] = {}
    for run, records in runs.items():
        for field in dict.fromkeys(field for record in records for field in record):
            kind, _, name = field.partition("/")
            if name and kind in (metric, f"eval_{metric}") and (found := points(records, field)):
                colour = colours.setdefault((run, name), len(colours))
                label, style = (f"{name}, training", LINE) if kind == metric else (name, EVALUATION)
                yield Curve(_prefix(runs, run) + label, found, colour, style)


def _curves_by_position(runs: Runs) -> Iterator[Curve]:
    """Each run's last evaluation."""
    for number, (name, records) in enumerate(runs.items()):
        found = [(record["step"], record[field]) for record, field in product(records, POSITIONS) if record.get(field)]
        for step, losses in found[-1:]:
            yield Curve(f"{_prefix(runs, name)}step {step}", losses, number, {"marker": "o"})


def _layer_panels(runs: Runs) -> Iterator[LayerPanel]:
    for (field, (title, options)), name in product(BY_LAYER.items(), runs):
        values = {record["step"]: dict(record[field]) for record in runs[name] if record.get(field)}
        if any(any(by_layer.values()) for by_layer in values.values()):
            yield LayerPanel(_prefix(runs, name) + title, values, options)


def _edges(centres: Sequence[int]) -> list[float]:
    return [centres[0] - 0.5, *((before + after) / 2 for before, after in pairwise(centres)), centres[-1] + 0.5]
