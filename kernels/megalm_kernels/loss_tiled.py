"""The blocked loss for fp32 on a CPU, where passes over memory cost as much as the matmuls of a narrow head.

A block of logits is made in tiles of the vocabulary, and each is exponentiated and summed while it is still in cache.
It is never normalised: each row's normaliser and scale go into the small operands of the two gradient matmuls.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from megalm_kernels.vocab import VocabShard

TILE = 2048
LN2 = math.log(2)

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
    # on every call. Without gradients no tile is read again, so they all share one.
    places = len(spans) if factors is not None else 1
    buffers = [hidden.new_empty(min(block_rows, len(hidden)) * min(TILE, vocab.size)) for _ in range(places)]
    losses = hidden.new_empty(len(hidden))
    grad_hidden = None if factors is None else hidden.new_zeros(hidden.shape)
    for start in range(0, len(hidden), block_rows):
        rows = slice(start, start + block_rows)
        x, picks = hidden[rows], columns[rows]
        tiles = [buffers[i % places][: len(x) * len(w)].view(len(x), len(w)) for i, w in enumerate(weights)]
        peaks, stats = _exponentiate(x / (temperature * LN2), weights, picks, tiles)
        log_total, target = vocab.merge(stats)
        losses[rows] = log_total - target
        if factors is None or grad_hidden is None or not spans:
            continue
        factor = factors[rows] * reweigh(rows, losses[rows]) if reweigh else factors[rows]
        shares = ((peaks - log_total).exp_() * factor).unsqueeze(2)
        grad_x, small = grad_hidden[rows], x.new_empty(x.shape)
        for span, tile, share in zip(spans, tiles, shares, strict=True):
            grad_x.addcmul_(torch.mm(tile, weight[span], out=small), share)
            if grad_weight is not None:
                grad_weight[span].addmm_(tile.T, torch.mul(x, share, out=small))
        index, hits = picks.clamp(min=0), (-factor * (picks >= 0)).unsqueeze(1)
        grad_x.addcmul_(weight[index], hits)
        if grad_weight is not None:
            grad_weight.index_add_(0, index, x * hits)
    return losses, grad_hidden


def _exponentiate(x: Tensor, weights: list[Tensor], columns: Tensor, tiles: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Fill each tile with exp(logits - its row's peak); return those peaks and the statistics for VocabShard.merge.

    `x` is scaled to give logits in base two, because torch's exp2 is much faster than its exp.
    """
    peaks, totals, picked = x.new_empty(3, len(tiles), len(x))
    within = (columns % TILE).unsqueeze(1)
    for weight, tile, peak, total, pick in zip(weights, tiles, peaks, totals, picked, strict=True):
        torch.mm(x, weight.T, out=tile)
        torch.gather(tile, 1, within.clamp(max=len(weight) - 1), out=pick.unsqueeze(1))
        torch.amax(tile, 1, out=peak)
        torch.sum(tile.sub_(peak.unsqueeze(1)).exp2_(), 1, out=total)
    holds_target = torch.arange(len(tiles), device=x.device).unsqueeze(1) == columns // TILE
    peaks *= LN2
    return peaks, torch.stack([(peaks + totals.log_()).logsumexp(0), (picked * holds_target).sum(0) * LN2])
