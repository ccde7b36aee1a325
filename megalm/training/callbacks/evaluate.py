"""Evaluation: always the same samples, each counted once, whatever the layout."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import torch

from megalm.training.loader import Loader
from megalm.training.model import Model
from megalm.training.step import forward_only, read_sums
from megalm.training.task import EvaluationSet, Objective, Sums, Task

PREFIXES = {"valid": "eval", "test": "test"}


def evaluate(model: Model, task: Task, split: str) -> dict[str, Any]:
    """Empty if there is nothing to evaluate. Several sets are pooled by their weights, and also reported apart."""
    run, sets = model.settings.run, task.evaluation(split)
    if not sets or run.eval_iters == 0:
        return {}
    results = []
    if run.eval_iters is None:
        results = [(part.name, 1.0, sums_over(model, task, part, part.size)) for part in sets]
    else:
        counts = [min(p.size, max(1, math.ceil(run.eval_iters * p.weight)) * run.global_batch_size) for p in sets]
        for part, count in zip(sets, counts, strict=True):
            results.append((part.name, part.weight * sum(counts) / count, sums_over(model, task, part, count)))
    return {f"{PREFIXES[split]}_{name}": value for name, value in pooled_metrics(task, results).items()}


def pooled_metrics(task: Task, results: Sequence[tuple[str, float, Sums]]) -> dict[str, Any]:
    """`results` has each set's name, its weight in the pool and its sums."""
    pooled: dict[str, Any] = {name: sum(weight * sums[name] for _, weight, sums in results) for name in task.sums}
    apart = {f"{name}/{part}": value for part, _, sums in results for name, value in task.set_metrics(sums).items()}
    return task.metrics(pooled, evaluating=True) | (apart if len(results) > 1 else {})


def sums_over(model: Model, objective: Objective, part: EvaluationSet, count: int) -> Sums:
    """Of a set's first examples, without gradients. All ranks must call this together, and get the same sums."""
    edges = [*range(0, count, model.settings.run.global_batch_size), count]
    spans = [range(start, end) for start, end in pairwise(edges)]
    with closing(Loader(model, objective, part.examples)) as loader:
        parts = [forward_only(model, objective, loader.load(*pair).batches) for pair in pairwise([*spans, range(0)])]
    return read_sums([torch.stack(parts).sum(0)], objective, model.mesh)[0]
