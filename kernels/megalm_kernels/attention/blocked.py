"""Attention from matmuls over blocks of queries: any device and dtype, with dropout, in linear memory.

A block meets only the keys that it can see, all at once, so its softmax needs no running maximum. The query heads of
a group lie along the rows of one matmul. Scores and the log-sum-exp are in base 2, since exp2 is the cheaper function.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megalm_kernels.attention.dropout import Dropout, KeepMasks
from megalm_kernels.segments import Segments

# Positions in a block. Fewer waste less above the diagonal; more make better matmuls.
BLOCK = 96
LOG2_E = math.log2(math.e)


class _Scratch:
    """One allocation that every block reuses, so that it stays in cache."""

    def __init__(self, like: Tensor, size: int) -> None:
        self._flat = like.new_empty(size)

    def view(self, *shape: int) -> Tensor:
        return self._flat[: math.prod(shape)].view(shape)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left, right, out=self.view(left.shape[0], left.shape[1], right.shape[2]))


class _Blocks:
    """The walk over segments and blocks that forward and backward share, so that both draw the same masks."""

    def __init__(self, q: Tensor, k: Tensor, segments: Segments) -> None:
        self.segments = segments
        self.kv_heads, self.group = k.shape[1], q.shape[1] // k.shape[1]
        self.like = q.new_empty(0, dtype=torch.promote_types(q.dtype, torch.float32))
        self.longest = int(segments.lengths.max())
        self.size = q.shape[1] * min(BLOCK, self.longest) * self.longest
        self._future = self.like.new_full((BLOCK, BLOCK), -math.inf).triu_(1).repeat_interleave(self.group, 0)

    def spans(self) -> Iterator[tuple[slice, int]]:
        offsets = self.segments.offsets.tolist()
        return zip(map(slice, offsets, offsets[1:]), self.segments.prefixes.tolist(), strict=False)

    def by_head(self, tokens: Tensor) -> Tensor:
        """View [L, heads, D] as [KV heads, L, heads for each, D]."""
        return tokens.unflatten(1, (self.kv_heads, -1)).transpose(0, 1)

    def rows(self, tokens: Tensor, factor: float = 1.0) -> Tensor:
        """Copy [L, heads, D] to [KV heads, L x heads for each, D]."""
        view = self.by_head(tokens).to(self.like.dtype)
        return torch.mul(view, factor, out=self.like.new_empty(view.shape)).flatten(1, 2)

    def columns(self, tokens: Tensor) -> Tensor:
        """Copy [L, KV heads, D] to [KV heads, D, L]."""
        view = tokens.permute(1, 2, 0)
        return self.like.new_empty(view.shape).copy_(view)

    def store(self, tokens: Tensor, rows: Tensor) -> None:
        """The inverse of `rows`."""
        view = self.by_head(tokens)
        view.copy_(rows.view(view.shape))

    def scores(self, queries: Tensor, keys: Tensor, prefix: int, scratch: _Scratch) -> Iterator[tuple[slice, Tensor]]:
        """Each block's rows, and its masked scores against the keys that it sees."""
        length = keys.shape[2]
        edges = [*range(0, prefix, BLOCK), *range(prefix, length, BLOCK)]
        for first, end in zip(edges, [*edges[1:], length], strict=True):
            rows = slice(first * self.group, end * self.group)
            scores = scratch.product(queries[:, rows], keys[:, :, : max(end, prefix)])
            if first >= prefix:
                scores[:, :, first:].add_(self._future[: scores.shape[1], : end - first])
            yield rows, scores


def forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: Dropout
) -> tuple[Tensor, Tensor]:
    blocks, masks = _Blocks(q, k, segments), KeepMasks(dropout)
    for_scores, for_mask = _Scratch(blocks.like, blocks.size), _Scratch(blocks.like, blocks.size)
    out, lse = q.new_empty(q.shape), blocks.like.new_empty(q.shape[:2])
    for span, prefix in blocks.spans():
        queries, keys = blocks.rows(q[span], scale * LOG2_E), blocks.columns(k[span])
        values = blocks.rows(v[span], 1 / (1 - dropout.rate))
        mixed, peaks, totals = [], [], []
        for _, scores in blocks.scores(queries, keys, prefix, for_scores):
            peaks.append(scores.amax(2, keepdim=True))
            weights = scores.sub_(peaks[-1]).exp2_()
            totals.append(weights.sum(2, keepdim=True))
            if dropout.rate:
                weights.mul_(masks.fill(for_mask.view(*weights.shape)))
            mixed.append(torch.bmm(weights, values[:, : weights.shape[2]]))
        total = torch.cat(totals, 1)
        blocks.store(out[span], torch.cat(mixed, 1).div_(total))
        blocks.store(lse[span, :, None], total.log2_().add_(torch.cat(peaks, 1)))
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    segments: Segments,
    scale: float,
    dropout: Dropout,
) -> tuple[Tensor, Tensor, Tensor]:
    blocks, masks = _Blocks(q, k, segments), KeepMasks(dropout)
    for_scores, for_mask, for_grad = (_Scratch(blocks.like, blocks.size) for _ in range(3))
    for_keys = _Scratch(blocks.like, k.shape[1] * k.shape[2] * blocks.longest)
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    for span, prefix in blocks.spans():
        queries, keys = blocks.rows(q[span], scale * LOG2_E), blocks.columns(k[span])
        key_rows, values = blocks.rows(k[span], scale), blocks.columns(v[span])
        grads, norms = blocks.rows(grad[span], 1 / (1 - dropout.rate)), blocks.rows(lse[span, :, None])
        # The softmax's backward subtracts the weighted mean of its gradient, which is grad . out.
        means = blocks.rows(out[span], 1 - dropout.rate).mul_(grads).sum(2, keepdim=True)
        d_queries, d_keys, d_values = [], torch.zeros_like(keys), torch.zeros_like(values)
        for rows, scores in blocks.scores(queries, keys, prefix, for_scores):
            seen = scores.shape[2]
            kept = weights = scores.sub_(norms[:, rows]).exp2_()
            d_scores = for_grad.product(grads[:, rows], values[:, :, :seen])
            if dropout.rate:
                kept = masks.fill(for_mask.view(*weights.shape)).mul_(weights)
                d_scores.mul_(kept).addcmul_(weights, means[:, rows], value=-1)
            else:
                d_scores.sub_(means[:, rows]).mul_(weights)
            # Transposed, because BLAS is slow when the large operand is the transposed one.
            d_values[:, :, :seen].add_(for_keys.product(grads[:, rows].mT, kept))
            d_keys[:, :, :seen].add_(for_keys.product(queries[:, rows].mT, d_scores), alpha=1 / LOG2_E)
            d_queries.append(torch.bmm(d_scores, key_rows[:, :seen]))
        blocks.store(dq[span], torch.cat(d_queries, 1))
        dk[span], dv[span] = d_keys.permute(2, 0, 1), d_values.permute(2, 0, 1)
    return dq, dk, dv
