"""The blocked loss for fp32 on a CPU, where passes over memory cost as much as the matmuls of a narrow head.

A block of logits is made in tiles of the vocabulary. Each is exponentiated, summed and multiplied back towards the
hidden states while it is in cache. It is never normalised: each row's normaliser and scale go into small operands.
Logits are in base two, because torch's exp2 is much faster than its exp.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from megalm_kernels.vocab import VocabShard

TILE = 512
LN2 = math.log(2)
SAFE_EXPONENT = 40  # Sums between 2^-40 and 2^40 leave fp32 ample room for the scales that they meet.

Reweigh = Callable[[slice, Tensor], Tensor]  # From a block's rows and their losses to a further factor for each.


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
) -> tuple[Tensor, Tensor | None]:
    spans = [slice(start, min(start + TILE, vocab.size)) for start in range(0, vocab.size, TILE)]
    weights = [weight[span] for span in spans]
    # Each tile has its own allocation, small enough for malloc to reuse: a whole block would be mapped and faulted in
    # on every call. Without the weight's gradient no tile is read again, so they all share one.
    places = len(spans) if grad_weight is not None else 1
    buffers = [hidden.new_empty(min(block_rows, len(hidden)) * min(TILE, vocab.size)) for _ in range(places)]
    losses = hidden.new_empty(len(hidden))
    grad_hidden = None if factors is None else hidden.new_zeros(hidden.shape)
    for start in range(0, len(hidden), block_rows):
        rows = slice(start, start + block_rows)
        x, picks, mixed = hidden[rows], columns[rows], None if grad_hidden is None else grad_hidden[rows]
        tiles = [buffers[i % places][: len(x) * len(w)].view(len(x), len(w)) for i, w in enumerate(weights)]
        shift, stats = _statistics(x / (temperature * LN2), weights, picks, tiles, mixed)
        log_total, target = vocab.merge(stats * LN2)
        losses[rows] = log_total - target
        if factors is None or mixed is None or not spans:
            continue
        factor = factors[rows] * reweigh(rows, losses[rows]) if reweigh else factors[rows]
        share = ((shift * LN2 - log_total).exp_() * factor).unsqueeze(1)
        index, hits = picks.clamp(min=0), (-factor * (picks >= 0)).unsqueeze(1)
        mixed.mul_(share).addcmul_(weight[index], hits)
        if grad_weight is not None:
            shared = x * share
            for span, tile in zip(spans[::-1], tiles[::-1], strict=True):  # The last tiles are still in cache.
                grad_weight[span].addmm_(tile.T, shared)
            grad_weight.index_add_(0, index, x * hits)
    return losses, grad_hidden


def _statistics(
    x: Tensor, weights: list[Tensor], columns: Tensor, tiles: list[Tensor], mixed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Fills the tiles with 2^(logits - shift), and `mixed` with their product with the weights.

    Returns each row's shift, and its log-sum and target logit. Any shift near the row's peak will do, so the first
    tile's peak is tried, or no shift at all. Only if that overflows is the true peak found, at the cost of two matmuls.
    """
    if not weights:
        return x.new_zeros(len(x)), torch.stack([x.new_full((len(x),), -torch.inf), x.new_zeros(len(x))])
    shift = torch.mm(x, weights[0].T).amax(1)
    if shift.abs().max() < SAFE_EXPONENT / 2:
        shift.zero_()
    total, target = _exponentiate(x, weights, columns, tiles, mixed, shift)
    if total.max() > 2.0**SAFE_EXPONENT:
        shift = torch.stack([torch.mm(x, weight.T).amax(1) for weight in weights]).amax(0)
        total, target = _exponentiate(x, weights, columns, tiles, mixed, shift)
    return shift, torch.stack([total.log2_() + shift, target])


def _exponentiate(
    x: Tensor, weights: list[Tensor], columns: Tensor, tiles: list[Tensor], mixed: Tensor | None, shift: Tensor
) -> tuple[Tensor, Tensor]:
    totals, picked = x.new_empty(2, len(tiles), len(x))
    within, shifted = (columns % TILE).unsqueeze(1), bool(shift.any())
    for number, (weight, tile, total, pick) in enumerate(zip(weights, tiles, totals, picked, strict=True)):
        torch.mm(x, weight.T, out=tile)
        torch.gather(tile, 1, within if len(weight) == TILE else within % len(weight), out=pick.unsqueeze(1))
        torch.sum((tile.sub_(shift.unsqueeze(1)) if shifted else tile).exp2_(), 1, out=total)
        if mixed is not None:
            mixed.addmm_(tile, weight, beta=1 if number else 0)
    holds_target = torch.arange(len(tiles), device=x.device).unsqueeze(1) == columns // TILE
    return totals.sum(0), (picked * holds_target).sum(0)
