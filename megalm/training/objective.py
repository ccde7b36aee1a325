"""A loss over packed micro-batches, as a weighted sum over the global batch, and the metrics that go with it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.distributed.collectives import all_reduce
from megalm.distributed.context_parallel import local_tokens
from megalm.errors import UserError
from megalm.models.heads import LMHead
from megalm.plugins.load import as_user_error, load

Sums = Mapping[str, np.ndarray]
Metrics = dict[str, Any]
RESERVED_METRICS = ("step", "loss", "lr", "grad_norm", "samples", "tokens", "batch_size", "run", "task", "version")
SOURCE = "source"  # The entry of `Batch.extras` that says which source each token is from.


class Loss(NamedTuple):
    value: Tensor  # The scaled loss: its sum over micro-batches, DP ranks and CP ranks is the step's loss.
    # Metric sums, which are added up over micro-batches and ranks and then given to `metrics`.
    sums: Mapping[str, Tensor]


class Objective:
    terms = 1  # The loss is a sum of so many terms, each a weighted mean over the global batch.
    sums: Mapping[str, int]  # The length of each of `Loss.sums`, which stages without the head must know too.

    def weights(self, example: Example) -> Sequence[float]:
        """The example's weight in each term of the loss."""
        return [1.0]

    def loss(self, head: Any, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        """A micro-batch's loss. Each term's scale is the loss scale divided by its weight in the global batch."""
        raise NotImplementedError

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        """What is logged for a step or an evaluation. It must include `loss`."""
        raise NotImplementedError

    def interval_means(self, sums: Sums) -> dict[str, tuple[float, float]]:
        """A step's weighted sum and weight, for each metric that is logged as a mean over the whole log interval."""
        return {}


class UserTokenLoss:
    """--loss-function, as the `TokenLoss` of an LM head once its first two arguments are bound."""

    FLAG = "--loss-function"

    def __init__(self, name: str) -> None:
        self.name = name
        self.function = load(self.FLAG, name)

    def __call__(self, targets: Tensor, scales: Tensor, log_probs: Tensor, rows: slice) -> Tensor:
        with as_user_error(self.FLAG, self.name):
            losses = self.function(log_probs, targets[rows])
        is_valid = isinstance(losses, Tensor) and losses.shape == log_probs.shape
        if not is_valid or (log_probs.requires_grad and torch.is_grad_enabled() and not losses.requires_grad):
            raise UserError(f"{self.FLAG} {self.name} must compute a loss for each token from log_probs, with no mean.")
        return losses * scales[rows]


class NextToken(Objective):
    """Cross entropy, as a weighted mean over the scored tokens. A z-loss is trained on too, but logged apart."""

    def __init__(
        self,
        seq_length: int,
        bands: int | None = None,
        z_loss_coeff: float = 0.0,
        sources: Sequence[str] = (),
        loss_function: str | None = None,
    ) -> None:
        """With `bands`, evaluations also give the loss in so many ranges of context length.

        With `sources`, training examples must come from `with_source`, and the loss is also logged for each.
        `loss_function` names a user's function, which is trained on in place of the cross entropy, and logged apart.
        """
        self.seq_length = seq_length
        self.by_position = bands is not None
        self.band_width = math.ceil(seq_length / (bands or 1))
        self.sums = dict.fromkeys(("loss", "weight"), math.ceil(seq_length / self.band_width))
        self.z_loss_coeff = z_loss_coeff
        if z_loss_coeff:
            self.sums["z_loss"] = 1
        self.user_loss = UserTokenLoss(loss_function) if loss_function else None
        if loss_function:
            self.sums["custom_loss"] = 1
        self.sources = sources
        if sources:
            self.sums["by_source"] = 2 * len(sources)

    def weights(self, example: Example) -> Sequence[float]:
        return [float(example.weights.sum(dtype=np.float64))]

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        arguments = (hidden, batch.scored, batch.targets, batch.weights * scales[0])
        weights = batch.weights[batch.scored].double()
        if self.z_loss_coeff:
            value, losses, squares = head.with_z_loss(*arguments, self.z_loss_coeff)
            more = {"z_loss": (squares * weights).sum()}
        elif self.user_loss:
            token_loss = partial(self.user_loss, batch.targets[batch.scored], weights.float() * scales[0])
            value, log_probs = head.token_loss(hidden, batch.scored, batch.targets, token_loss)
            losses = -log_probs
            more = {"custom_loss": value / (scales[0] or 1)}
        else:
            value, losses = head(*arguments)
            more = {}
        terms = torch.stack([losses * weights, weights])
        if self.by_position:
            bands = batch.places[batch.scored] // self.band_width
            sums = terms.new_zeros((2, self.sums["loss"])).index_add_(1, bands, terms)
        else:
            sums = terms.sum(1)
        if self.sources:
            more["by_source"] = terms.new_zeros((2, len(self.sources)))
            if SOURCE in batch.extras:
                more["by_source"].index_add_(1, batch.extras[SOURCE][batch.scored], terms)
        return Loss(value, {"loss": sums[0], "weight": sums[1], **more})

    def interval_means(self, sums: Sums) -> dict[str, tuple[float, float]]:
        pairs = sums["by_source"].reshape(2, -1).T.tolist() if self.sources else []
        return {f"loss/{name}": (total, weight) for name, (total, weight) in zip(self.sources, pairs, strict=True)}

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        loss = float(sums["loss"].sum() / (sums["weight"].sum() or 1))
        metrics: Metrics = {"loss": loss}
        if self.z_loss_coeff and not evaluating:
            metrics["z_loss"] = float(sums["z_loss"][0] / (sums["weight"].sum() or 1))
        if self.user_loss:
            metrics["custom_loss"] = float(sums["custom_loss"][0] / (sums["weight"].sum() or 1))
        if evaluating:
            metrics["perplexity"] = math.exp(min(loss, 700))
        if evaluating and self.by_position:
            metrics["loss_by_position"] = [
                [min((band + 1) * self.band_width, self.seq_length), float(sums["loss"][band] / sums["weight"][band])]
                for band in np.flatnonzero(sums["weight"]).tolist()
            ]
        return metrics


def check_metric_names(owner: str, names: Iterable[str], taken: Collection[str] = ()) -> None:
    """Refuses a user's metric that would be mistaken for one of megalm's."""
    for name in names:
        if name in (*taken, *RESERVED_METRICS) or name.startswith(("eval_", "test_")):
            raise UserError(f"{owner} gives the metric {name!r}, but megalm uses that name. Choose another.")


def with_source(example: Example, number: int) -> Example:
    """The example, marked as coming from this one of `NextToken`'s sources."""
    return replace(example, extras={**example.extras, SOURCE: np.full(len(example.tokens), number)})


def sequence_log_probs(head: LMHead, hidden: Tensor, batch: Batch, temperature: float = 1.0) -> Tensor:
    """Each sequence's sum of log-probabilities over its scored tokens: fp64 [sequences], and differentiable.

    The examples mark each sequence's last token as `ends`. All TP and CP ranks get the same sums, and must compute
    the same loss from them. `Loss.sums` are added up over the CP ranks, so only CP rank 0 may report such values.
    """
    mesh = head.mesh
    ends = batch.extras["ends"] if batch.extras else batch.scored  # A micro-batch of padding alone has no sequences.
    log_probs = head.log_probs(hidden, batch.scored, batch.targets, temperature)
    total = len(batch.tokens) * mesh.cp.size
    places = torch.arange(total, device=ends.device)[local_tokens(total, mesh)]
    sequence = torch.searchsorted(ends, places[batch.scored])
    # Not index_add, whose order of additions varies on a GPU: TP ranks must get the same bits.
    local = torch.where(sequence == torch.arange(len(ends), device=ends.device)[:, None], log_probs, 0.0)
    local = local.sum(1, dtype=torch.float64)  # Losses take differences of these sums, which may be in the thousands.
    # The value is the sum over the CP ranks. The gradient goes to this rank's tokens only.
    return all_reduce(local.detach().clone(), mesh.cp).wait() + (local - local.detach())
