"""Evaluation: always the same samples, each counted once, whatever the layout."""

import math
from contextlib import closing
from itertools import pairwise
from typing import Any

import torch

from megalm.engine.loader import Loader
from megalm.engine.model import Model
from megalm.engine.step import forward_only, read_sums
from megalm.engine.task import EvaluationSet, Objective, Sums, Task

PREFIXES = {"valid": "eval", "test": "test"}


def evaluate(model: Model, task: Task, split: str) -> dict[str, Any]:
    """Empty if there is nothing to evaluate. Several sets are pooled by their weights, and also reported apart."""
    run, sets = model.settings.run, task.evaluation(split)
    if not (sets and run.eval_iters):
        return {}
    pooled: dict[str, Any] = dict.fromkeys(task.sums, 0.0)
    apart = {}
    for part in sets:
        count = min(part.size, max(1, math.ceil(run.eval_iters * part.weight)) * run.global_batch_size)
        sums = _sums(model, task, part, count)
        pooled = {name: pooled[name] + sums[name] * (part.weight / count) for name in pooled}
        apart[f"loss/{part.name}"] = task.metrics(sums)["loss"]
    metrics = task.metrics(pooled, evaluating=True) | (apart if len(sets) > 1 else {})
    return {f"{PREFIXES[split]}_{name}": value for name, value in metrics.items()}


def _sums(model: Model, objective: Objective, part: EvaluationSet, count: int) -> Sums:
    edges = [*range(0, count, model.settings.run.global_batch_size), count]
    spans = [range(start, end) for start, end in pairwise(edges)]
    with closing(Loader(model, objective, part.examples)) as loader:
        parts = [forward_only(model, objective, loader.load(*pair).batches) for pair in pairwise([*spans, range(0)])]
    return read_sums([torch.stack(parts).sum(0)], objective, model.mesh)[0]
