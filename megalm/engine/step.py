"""One update, or one pass without gradients, over a replica's share of a global batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.engine.model import Model
from megalm.engine.runner import run_schedule
from megalm.engine.task import Objective, Summed, Sums
from megalm.parallel.collectives import all_reduce
from megalm.parallel.mesh import Mesh


class Outcome(NamedTuple):
    """Still on the device, so that nobody has waited for it yet."""

    sums: Tensor  # This rank's part; see `read_sums`.
    grad_norm: Tensor


def train_step(
    model: Model,
    objective: Objective,
    batches: Sequence[Batch],
    totals: Sequence[float],
    step: int,
    lr: float,
    loss_scale: float = 1.0,
) -> Outcome:
    """`totals` is each term's weight in the whole global batch."""
    scales = [loss_scale / total if total else 0.0 for total in totals]
    sums = _run(model, model.settings.layout.pipeline_schedule, objective, batches, scales, step)
    return Outcome(sums, model.backend.step(lr, loss_scale))


def forward_only(model: Model, objective: Objective, batches: Sequence[Batch]) -> Tensor:
    return _run(model, "forward", objective, batches, [1.0] * objective.terms, 0)


def read_sums(parts: Sequence[Tensor], objective: Summed, mesh: Mesh) -> list[Sums]:
    """Each of these summed over the ranks, on the host. All ranks must call it, and it waits for the device."""
    rows = all_reduce(torch.stack(list(parts)), mesh.world).wait().cpu().numpy()
    edges = np.cumsum(list(objective.sums.values()))[:-1]
    return [dict(zip(objective.sums, np.split(row, edges), strict=True)) for row in rows]


def _run(
    model: Model, schedule: str, objective: Objective, batches: Sequence[Batch], scales: list[float], step: int
) -> Tensor:
    sums = torch.zeros(sum(objective.sums.values()), dtype=torch.float64, device=model.mesh.device)

    def finish(head: Any, hidden: Tensor, batch: Batch) -> Tensor:
        loss = objective.loss(head, hidden, batch, scales)
        if model.mesh.tp.rank == 0:  # The other TP ranks have the same numbers.
            sums.add_(torch.cat([loss.sums[name].detach().double().flatten() for name in objective.sums]))
        return loss.value

    run_schedule(model, schedule, batches, finish, step)
    return sums
