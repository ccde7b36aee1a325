"""The blocked loss for fp32 on a CPU, where passes over memory cost as much as the matmuls of a narrow head.

Each block of logits is computed in tiles along the vocabulary. While a tile is in cache, it is exponentiated, summed,
and multiplied by the weight for the hidden states' gradient. Tiles are never normalised: the softmax denominator and
the loss scale are applied to the [tokens, hidden] operands. Logits are in base 2, as torch's exp2 is much faster.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from megalm_kernels.vocab import VocabShard

TILE = 512
LN2 = math.log(2)
SAFE_EXPONENT = 40  # Sums between 2^-40 and 2^40 can be multiplied by loss scales within fp32's range.

Reweigh = Callable[[slice, Tensor], Tensor]  # (a block's rows, their losses) -> a gradient factor for each row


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
    # on every call. Without a weight gradient no tile is read again, so all tiles share one buffer.
    num_buffers = len(spans) if grad_weight is not None else 1
    buffers = [hidden.new_empty(min(block_rows, len(hidden)) * min(TILE, vocab.size)) for _ in range(num_buffers)]
    losses = hidden.new_empty(len(hidden))
    grad_hidden = None if factors is None else hidden.new_zeros(hidden.shape)
    for start in range(0, len(hidden), block_rows):
        rows = slice(start, start + block_rows)
        x = hidden[rows]
        target_columns = columns[rows]
        grad_x = None if grad_hidden is None else grad_hidden[rows]
        tiles = [buffers[i % num_buffers][: len(x) * len(w)].view(len(x), len(w)) for i, w in enumerate(weights)]
        shift, stats = _statistics(x / (temperature * LN2), weights, target_columns, tiles, grad_x)
        lse, target = vocab.merge(stats * LN2)
        losses[rows] = lse - target
        if factors is None or grad_x is None or not spans:
            continue
        factor = factors[rows] * reweigh(rows, losses[rows]) if reweigh else factors[rows]
        softmax_scale = ((shift * LN2 - lse).exp_() * factor).unsqueeze(1)
        index = target_columns.clamp(min=0)
        target_scale = (-factor * (target_columns >= 0)).unsqueeze(1)
        grad_x.mul_(softmax_scale).addcmul_(weight[index], target_scale)
        if grad_weight is not None:
            scaled_x = x * softmax_scale
            for span, tile in zip(spans[::-1], tiles[::-1], strict=True):  # The last tiles are still in cache.
                grad_weight[span].addmm_(tile.T, scaled_x)
            grad_weight.index_add_(0, index, x * target_scale)
    return losses, grad_hidden


def _statistics(
    x: Tensor, weights: list[Tensor], columns: Tensor, tiles: list[Tensor], grad_x: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Fills the tiles with 2^(logits - shift), and `grad_x` with their product with the weights.

    Returns each row's shift, and its log-sum-exp and target logit. Any shift near the row's maximum is stable, so try
    the first tile's maximum, or zero. Only on overflow is the true maximum computed, which costs two more matmuls.
    """
    if not weights:
        return x.new_zeros(len(x)), torch.stack([x.new_full((len(x),), -torch.inf), x.new_zeros(len(x))])
    shift = torch.mm(x, weights[0].T).amax(1)
    if shift.abs().max() < SAFE_EXPONENT / 2:
        shift.zero_()
    sum_exp, target = _exponentiate(x, weights, columns, tiles, grad_x, shift)
    if sum_exp.max() > 2.0**SAFE_EXPONENT:
        shift = torch.stack([torch.mm(x, weight.T).amax(1) for weight in weights]).amax(0)
        sum_exp, target = _exponentiate(x, weights, columns, tiles, grad_x, shift)
    return shift, torch.stack([sum_exp.log2_() + shift, target])


def _exponentiate(
    x: Tensor, weights: list[Tensor], columns: Tensor, tiles: list[Tensor], grad_x: Tensor | None, shift: Tensor
) -> tuple[Tensor, Tensor]:
    tile_sums, target_logits = x.new_empty(2, len(tiles), len(x))
    tile_columns = (columns % TILE).unsqueeze(1)
    shifted = bool(shift.any())
    for number, (weight, tile, sum_exp, target_logit) in enumerate(
        zip(weights, tiles, tile_sums, target_logits, strict=True)
    ):
        torch.mm(x, weight.T, out=tile)
        torch.gather(
            tile, 1, tile_columns if len(weight) == TILE else tile_columns % len(weight), out=target_logit.unsqueeze(1)
        )
        torch.sum((tile.sub_(shift.unsqueeze(1)) if shifted else tile).exp2_(), 1, out=sum_exp)
        if grad_x is not None:
            grad_x.addmm_(tile, weight, beta=1 if number else 0)
    holds_target = torch.arange(len(tiles), device=x.device).unsqueeze(1) == columns // TILE
    return tile_sums.sum(0), (target_logits * holds_target).sum(0)
