"""The blocked loss for fp32 on a CPU, where passes over memory cost as much as the matmuls of a narrow head.

Each block of logits is computed in tiles along the vocabulary. While a tile is in cache, it is exponentiated, summed,
and multiplied by the weight for the hidden states' gradient. Tiles are never normalised: the softmax denominator and
the loss scale are applied to the [tokens, hidden] operands. Logits are in base 2, as torch's exp2 is much faster.
Tiles go in batches of one for each thread, which is faster than all threads sharing each small matmul.
Under a soft cap, a tile is also multiplied by the cap's derivative while it is in cache. The cap's tanh(u) is
computed as 2 sigmoid(2u) - 1, which is eight times faster in torch.
"""

import math
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from megalm_kernels.loss.stabilizers import NO_STABILIZERS, Stabilizers
from megalm_kernels.vocab import VocabShard

TILE = 512
LARGEST_BATCH = 16
LN2 = math.log(2)
LARGEST_CAP = 50  # The sigmoid's rounding error is multiplied by the cap, so a larger cap needs tanh itself.
SAFE_EXPONENT = 40  # Sums between 2^-40 and 2^40 can be multiplied by loss scales within fp32's range.

Reweigh = Callable[[slice, Tensor], Tensor]  # (a block's rows, their losses) -> a gradient factor for each row


class _Cap(NamedTuple):
    """A soft cap: the matmul gives the sigmoid's argument, and the logits lie within `height` of zero."""

    height: float
    buffer: Tensor  # Holds the sigmoids of one batch of tiles.

    def logits(self, sigmoids: Tensor, out: Tensor) -> Tensor:
        return torch.add(sigmoids.new_tensor(-self.height), sigmoids, alpha=2 * self.height, out=out)


def tiled_loss(
    hidden: Tensor,
    weight: Tensor,
    columns: Tensor,
    vocab: VocabShard,
    factors: Tensor | None,
    grad_weight: Tensor | None,
    block_rows: int,
    temperature: float,
    reweigh: Reweigh | None = None,
    stabilizers: Stabilizers = NO_STABILIZERS,
) -> tuple[Tensor, Tensor | None]:
    weights = _in_batches(weight[: vocab.size])
    grad_weights = [] if grad_weight is None else _in_batches(grad_weight[: vocab.size])
    # Each batch has its own allocation, small enough for malloc to reuse: a whole block would be mapped and faulted in
    # on every call. Without a weight gradient no tile is read again, so all batches share one buffer.
    buffers = [
        hidden.new_empty(min(block_rows, len(hidden)) * w.shape[0] * w.shape[1]) for w in grad_weights or weights[:1]
    ]
    softcap = stabilizers.softcap
    cap = _Cap(softcap / (temperature * LN2), torch.empty_like(buffers[0])) if softcap and weights else None
    divisor = softcap / 2 if softcap else temperature * LN2
    losses = hidden.new_empty(len(hidden))
    grad_hidden = None if factors is None else hidden.new_zeros(hidden.shape)
    for start in range(0, len(hidden), block_rows):
        rows = slice(start, start + block_rows)
        x = hidden[rows]
        target_columns = columns[rows]
        grad_x = None if grad_hidden is None else grad_hidden[rows]
        shapes = [(w.shape[0], len(x), w.shape[1]) for w in weights]
        tiles = [buffer[: math.prod(shape)].view(shape) for buffer, shape in zip(cycle(buffers), shapes)]
        shift, stats = _statistics(x / divisor, weights, target_columns, tiles, grad_x, cap)
        lse, target = vocab.merge(stats * LN2)
        stabilizers.of_rows(rows).record(lse)
        losses[rows] = lse - target
        if factors is None or grad_x is None or not weights:
            continue
        factor = factors[rows] * reweigh(rows, losses[rows]) if reweigh else factors[rows]
        softmax_scale = ((shift * LN2 - lse).exp_() * stabilizers.softmax_factors(factor, lse)).unsqueeze(1)
        if cap:
            softmax_scale *= 4  # The tiles were multiplied by the sigmoid's derivative, which is a quarter of tanh's.
            factor = factor * (1 - (stats[1] / cap.height).square())
        index = target_columns.clamp(min=0)
        target_scale = (-factor * (target_columns >= 0)).unsqueeze(1)
        grad_x.mul_(softmax_scale).addcmul_(weight[index], target_scale)
        if grad_weight is not None:
            scaled_x = x * softmax_scale
            for grad, batch in zip(grad_weights[::-1], tiles[::-1], strict=True):  # The last tiles are still in cache.
                grad.baddbmm_(batch.mT, scaled_x.expand(len(batch), -1, -1))
            grad_weight.index_add_(0, index, x * target_scale)
    return losses, grad_hidden


def _in_batches(table: Tensor) -> list[Tensor]:
    """Views of [vocabulary, hidden] as [tiles, a tile's ids, hidden]. A last, narrower tile is a batch of its own."""
    whole_tiles, rest = table.split([len(table) - len(table) % TILE, len(table) % TILE])
    batches = whole_tiles.unflatten(0, (len(table) // TILE, TILE)).split(min(torch.get_num_threads(), LARGEST_BATCH))
    return [batch for batch in (*batches, rest.unsqueeze(0)) if batch.numel()]


def _statistics(
    x: Tensor, weights: list[Tensor], columns: Tensor, tiles: list[Tensor], grad_x: Tensor | None, cap: _Cap | None
) -> tuple[Tensor, Tensor]:
    """Fills the tiles with 2^(logits - shift), and `grad_x` with their product with the weights.

    Returns each row's shift, and its log-sum-exp and target logit. Any shift near the row's maximum is stable, so try
    the first tile's maximum, or zero. Only on overflow is the true maximum computed, which costs two more matmuls.
    """
    if not weights:
        return x.new_zeros(len(x)), torch.stack([x.new_full((len(x),), -torch.inf), x.new_zeros(len(x))])

    def row_max(table: list[Tensor]) -> Tensor:
        largest = torch.stack([torch.mm(x, weight.T).amax(1) for weight in table]).amax(0)
        return cap.logits(largest.sigmoid_(), largest) if cap else largest

    shift = row_max([weights[0][0]])
    if shift.abs().max() < SAFE_EXPONENT / 2:
        shift.zero_()
    sum_exp, target = _exponentiate(x, weights, columns, tiles, grad_x, cap, shift)
    if sum_exp.max() > 2.0**SAFE_EXPONENT:
        shift = row_max([weight for batch in weights for weight in batch])
        sum_exp, target = _exponentiate(x, weights, columns, tiles, grad_x, cap, shift)
    return shift, torch.stack([sum_exp.log2_() + shift, target])


def _exponentiate(
    x: Tensor,
    weights: list[Tensor],
    columns: Tensor,
    tiles: list[Tensor],
    grad_x: Tensor | None,
    cap: _Cap | None,
    shift: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = [len(batch) for batch in tiles]
    tile_sums, target_logits = x.new_empty(2, sum(counts), len(x), 1)
    tile_columns = (columns % TILE).unsqueeze(1)
    shifted = bool(shift.any())
    if grad_x is not None:
        grad_x.zero_()
    for count, weight, batch, sum_exp, target_logit in zip(
        counts, weights, tiles, tile_sums.split(counts), target_logits.split(counts), strict=True
    ):
        width = weight.shape[1]
        product = cap.buffer[: batch.numel()].view(batch.shape) if cap else batch
        torch.bmm(x.expand(count, -1, -1), weight.mT, out=product)
        if cap:
            cap.logits(product.sigmoid_(), batch)
        index = tile_columns if width == TILE else tile_columns % width
        torch.gather(batch, 2, index.expand(count, -1, -1), out=target_logit)
        torch.sum((batch.sub_(shift.unsqueeze(1)) if shifted else batch).exp2_(), 2, keepdim=True, out=sum_exp)
        if grad_x is not None:
            if cap:
                torch.ops.aten.sigmoid_backward.grad_input(batch, product, grad_input=batch)
            grad_x.addbmm_(batch, weight)
    holds_target = torch.arange(sum(counts), device=x.device).unsqueeze(1) == columns // TILE
    return tile_sums.sum((0, 2)), (target_logits.squeeze(2) * holds_target).sum(0)
