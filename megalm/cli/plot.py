"""`megalm plot`: draws the metrics of runs."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from megalm.config.flags import flag
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.metrics.jsonl import read_metrics
from megalm.training.ownership import metrics_file_of

FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class PlotFlags:
    """Plot."""

    metrics: tuple[str, ...] = flag(help="runs' folders, or metrics files, to plot together", positional=True)
    output: str = flag(help=f"image file to write: {', '.join(FORMATS)}")
    overwrite: bool = flag(False, "replace the --output file if it exists")


def main(flags: PlotFlags) -> None:
    """Plots the loss, the gradient norm, the learning rate, and what was logged by source, layer or benchmark."""
    output = Path(flags.output)
    files = {name: metrics_file_of(Path(name)) if Path(name).is_dir() else Path(name) for name in flags.metrics}
    runs = {name: read_metrics(path) for name, path in files.items()}
    if output.suffix.lower() not in FORMATS or output.is_dir():
        raise UserError(f"--output {output} must name a file that ends in {' or '.join(FORMATS)}.")
    if output.exists() and any(map(output.samefile, files.values())):
        raise UserError(f"--output {output} is also an input. Name another file.")
    if output.exists() and not flags.overwrite:
        raise UserError(f"{output} exists. Name another --output, or add --overwrite.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError('plotting needs the extra `plot`. Run `pip install ".[plot]"` in the checkout.')
    from megalm.metrics import plots

    for name, records in runs.items():
        if not plots.panels_of({name: records}):
            raise UserError(f"{name} holds no finite loss yet. A run adds one every --log-interval steps.")
    with atomic_write(output) as temporary:
        plots.save(runs, temporary, output.suffix[1:].lower())
    print(f"wrote {output}")
