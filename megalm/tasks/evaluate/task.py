"""`megalm eval` on each rank. All ranks score, and rank 0 prints and writes."""

import json

import torch

from megalm.config.settings import Settings
from megalm.files import atomic_write
from megalm.metrics.jsonl import MetricsFile
from megalm.metrics.marks import UNMARKED
from megalm.tasks.evaluate.data import Request
from megalm.tasks.evaluate.scorer import Scorer
from megalm.tasks.generate.task import load_for_inference, show
from megalm.training.objective import Metrics
from megalm.training.run import Run

VERSION = 1


def main(device: torch.device, run: Run[Settings, Request]) -> None:
    request, model = run.data, load_for_inference(run, device)
    scorer = Scorer(request.benchmarks, model.mesh)
    metrics, standard_errors, rows = scorer.score(model, keep_rows=request.output is not None, standard_errors=True)
    if model.mesh.world.rank:
        return
    show(_table(metrics, standard_errors))
    if request.metrics_file:
        request.metrics_file.parent.mkdir(parents=True, exist_ok=True)
        record = {f"eval_{name}": value for name, value in metrics.items()}
        MetricsFile(request.metrics_file, UNMARKED).append({"step": request.step, **record})
    if request.output:
        with atomic_write(request.output) as path, open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            lines = (json.dumps(row | {"version": VERSION}, ensure_ascii=False, default=str) for row in rows)
            file.writelines(f"{line}\n" for line in lines)
        show(f"Wrote {len(rows):,} rows to {request.output}.")


def _table(metrics: Metrics, standard_errors: Metrics) -> str:
    rows = [("benchmark", "metric", "value", "stderr")]
    for name, value in metrics.items():
        metric, _, benchmark = name.partition("/")
        error = f"{standard_errors[name]:.4f}" if name in standard_errors else ""
        rows.append((benchmark, metric, f"{value:.4f}", error))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
