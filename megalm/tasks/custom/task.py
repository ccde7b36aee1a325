"""Trains on a user's task: gathers each example's outputs from the CP ranks, and calls the task's loss on them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example, shared_prompt, texts_apart
from megalm.data.rows.dataset import Arrays
from megalm.distributed.collectives import all_reduce
from megalm.distributed.context_parallel import local_tokens
from megalm.errors import UserError
from megalm.models.heads import LMHead, ScalarHead
from megalm.plugins.load import as_user_error
from megalm.tasks.custom.config import CustomSettings
from megalm.tasks.custom.data import FLAG, parts_of, user_task
from megalm.tasks.finetune.data import RowData
from megalm.tasks.finetune.task import Finetune
from megalm.training.objective import Loss, Metrics, Objective, Sums, check_metric_names
from megalm.training.run import Run
from megalm.training.start import State


class UserLoss(Objective):
    def __init__(self, settings: CustomSettings) -> None:
        self.name = settings.custom.task
        self.task = user_task(settings)
        check_metric_names(f"{FLAG} {self.name}", self.task.metrics)
        self.names = ("loss", *self.task.metrics)
        self.sums = {"values": len(self.names), "weight": 1}

    def weights(self, example: Example) -> Sequence[float]:
        return [float(example.labels["weight"][0])]

    def loss(self, head: LMHead | ScalarHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        whole = head.at_ends(hidden, batch.extras) if isinstance(head, ScalarHead) else _log_probs(head, hidden, batch)
        totals = whole[:0].sum().expand(len(self.names))  # Even a micro-batch of padding must have a backward pass.
        if batch.examples:
            labels = batch.extras["labels"].split([len(example.labels["labels"]) for example in batch.examples])
            for example, outputs, own in zip(batch.examples, self._outputs(whole, batch), labels, strict=True):
                totals = totals + self.weights(example)[0] * self._values(outputs, own)
        weight = totals.new_full((), sum(self.weights(example)[0] for example in batch.examples))
        # Every CP rank computes the same values, and the sums are added up over the ranks.
        first = head.mesh.cp.rank == 0
        return Loss(totals[0] * scales[0], {"values": totals * first, "weight": weight * first})

    def _outputs(self, whole: Tensor, batch: Batch) -> Iterator[list[Tensor]]:
        """Each example's outputs. `whole` has a row for each text, or a log-probability for each position."""
        if self.task.num_labels:
            rows = iter(whole)
            return (list(islice(rows, len(example.offsets) - 1)) for example in batch.examples)
        sizes = [np.diff(example.offsets).tolist() for example in batch.examples]
        segments = iter(whole[: sum(batch.lengths)].split([size for each in sizes for size in each]))
        return (list(islice(segments, len(each)))[1:] for each in sizes)  # The first segment is the shared prompt.

    def _values(self, outputs: list[Tensor], labels: Tensor) -> Tensor:
        with as_user_error(FLAG, self.name):
            result = self.task.loss(outputs, labels)
        values = result if isinstance(result, Mapping) else {"loss": result}
        if set(values) != set(self.names) or not all(isinstance(v, Tensor) and v.numel() == 1 for v in values.values()):
            wanted = f"a dictionary with {', '.join(self.names)}, each a" if self.task.metrics else "a"
            raise UserError(f"{FLAG} {self.name}: loss must give {wanted} tensor of one number. See its `metrics`.")
        if torch.is_grad_enabled() and not values["loss"].requires_grad and any(x.requires_grad for x in outputs):
            raise UserError(f"{FLAG} {self.name}: the loss has no gradient. Compute it from `outputs`, with torch.")
        return torch.stack([values[name].reshape(()).to(labels.device, torch.float32) for name in self.names])

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        return dict(zip(self.names, (sums["values"] / (sums["weight"][0] or 1)).tolist(), strict=True))


def _log_probs(head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
    """The log-probability at each position of the whole micro-batch. The gradient goes to this CP rank's tokens."""
    total = len(batch.tokens) * head.mesh.cp.size
    places = torch.arange(total, device=hidden.device)[local_tokens(total, head.mesh)][batch.scored]
    own = head.log_probs(hidden, batch.scored, batch.targets)
    local = own.new_zeros(total).index_copy(0, places, own)
    return all_reduce(local.detach().clone(), head.mesh.cp).wait() + (local - local.detach())


class Custom(Finetune[CustomSettings]):
    def __init__(self, run: Run[CustomSettings, RowData], state: State | None) -> None:
        super().__init__(run, state, UserLoss(run.settings))

    def example(self, arrays: Arrays) -> Example:
        prompt, *completions = parts_of(arrays)
        if self.run.config.num_labels:
            example = texts_apart([np.concatenate([prompt, completion]) for completion in completions])
        else:
            example = shared_prompt(prompt, completions)
        return replace(example, labels={name: np.array(arrays[name]) for name in ("labels", "weight")})
