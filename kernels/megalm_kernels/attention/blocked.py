"""Attention from matmuls over blocks of queries: any device and dtype, with dropout, in linear memory.

Each query block is multiplied with all of its visible keys at once, so no online softmax is needed. Query heads that
share a KV head are stacked along the rows of one matmul. Scores and log-sum-exp are in base 2, as exp2 is faster.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megalm_kernels.attention.dropout import Dropout, KeepMasks
from megalm_kernels.segments import Segments

# Queries per block. Smaller blocks compute fewer masked scores; larger ones make more efficient matmuls.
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
    """Iterates over segments and query blocks in one order, so forward and backward draw the same dropout masks."""

    def __init__(self, q: Tensor, k: Tensor, segments: Segments) -> None:
        self.segments = segments
        self.kv_heads = k.shape[1]
        self.group = q.shape[1] // k.shape[1]  # Query heads per KV head.
        self.like = q.new_empty(0, dtype=torch.promote_types(q.dtype, torch.float32))
        self.longest = int(segments.lengths.max())
        self.size = q.shape[1] * min(BLOCK, self.longest) * self.longest
        self._causal_mask = self.like.new_full((BLOCK, BLOCK), -math.inf).triu_(1).repeat_interleave(self.group, 0)

    def spans(self) -> Iterator[tuple[slice, int]]:
        offsets = self.segments.offsets.tolist()
        return zip(map(slice, offsets, offsets[1:]), self.segments.prefixes.tolist(), strict=False)

    def by_head(self, tokens: Tensor) -> Tensor:
        """View [L, heads, D] as [KV heads, L, heads per group, D]."""
        return tokens.unflatten(1, (self.kv_heads, -1)).transpose(0, 1)

    def rows(self, tokens: Tensor, factor: float = 1.0) -> Tensor:
        """Copy [L, heads, D] to [KV heads, L x heads per group, D]."""
        view = self.by_head(tokens).to(self.like.dtype)
        return torch.mul(view, factor, out=self.like.new_empty(view.shape)).flatten(1, 2)

    def columns(self, tokens: Tensor) -> Tensor:
        """Copy [L, KV heads, D] to [KV heads, D, L]."""
        view = tokens.permute(1, 2, 0)
        return self.like.new_empty(view.shape).copy_(view)

    def store(self, tokens: Tensor, rows: Tensor) -> None:
        """Copy `rows`, in the layout that the method `rows` returns, back into `tokens` [L, heads, D]."""
        view = self.by_head(tokens)
        view.copy_(rows.view(view.shape))

    def scores(self, queries: Tensor, keys: Tensor, prefix: int, scratch: _Scratch) -> Iterator[tuple[slice, Tensor]]:
        """Yields each query block's slice of `queries`, and its masked scores against its visible keys."""
        length = keys.shape[2]
        edges = [*range(0, prefix, BLOCK), *range(prefix, length, BLOCK)]
        for first, end in zip(edges, [*edges[1:], length], strict=True):
            rows = slice(first * self.group, end * self.group)
            scores = scratch.product(queries[:, rows], keys[:, :, : max(end, prefix)])
            if first >= prefix:
                scores[:, :, first:].add_(self._causal_mask[: scores.shape[1], : end - first])
            yield rows, scores


def forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: Dropout
) -> tuple[Tensor, Tensor]:
    blocks = _Blocks(q, k, segments)
    masks = KeepMasks(dropout)
    scores_buffer, mask_buffer = _Scratch(blocks.like, blocks.size), _Scratch(blocks.like, blocks.size)
    out = q.new_empty(q.shape)
    lse = blocks.like.new_empty(q.shape[:2])
    for span, prefix in blocks.spans():
        queries = blocks.rows(q[span], scale * LOG2_E)
        keys = blocks.columns(k[span])
        values = blocks.rows(v[span], 1 / (1 - dropout.rate))
        outputs, row_maxes, row_sums = [], [], []
        for _, scores in blocks.scores(queries, keys, prefix, scores_buffer):
            row_maxes.append(scores.amax(2, keepdim=True))
            probs = scores.sub_(row_maxes[-1]).exp2_()
            row_sums.append(probs.sum(2, keepdim=True))
            if dropout.rate:
                probs.mul_(masks.fill(mask_buffer.view(*probs.shape)))
            outputs.append(torch.bmm(probs, values[:, : probs.shape[2]]))
        row_sum = torch.cat(row_sums, 1)
        blocks.store(out[span], torch.cat(outputs, 1).div_(row_sum))
        blocks.store(lse[span, :, None], row_sum.log2_().add_(torch.cat(row_maxes, 1)))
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
    blocks = _Blocks(q, k, segments)
    masks = KeepMasks(dropout)
    scores_buffer, mask_buffer, grad_buffer = (_Scratch(blocks.like, blocks.size) for _ in range(3))
    kv_grad_buffer = _Scratch(blocks.like, k.shape[1] * k.shape[2] * blocks.longest)
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    for span, prefix in blocks.spans():
        queries = blocks.rows(q[span], scale * LOG2_E)
        keys = blocks.columns(k[span])
        key_rows = blocks.rows(k[span], scale)
        values = blocks.columns(v[span])
        grads = blocks.rows(grad[span], 1 / (1 - dropout.rate))
        row_lse = blocks.rows(lse[span, :, None])
        # Softmax's backward subtracts rowsum(grad * out) from each row, as in FlashAttention.
        delta = blocks.rows(out[span], 1 - dropout.rate).mul_(grads).sum(2, keepdim=True)
        d_queries = []
        d_keys, d_values = torch.zeros_like(keys), torch.zeros_like(values)
        for rows, scores in blocks.scores(queries, keys, prefix, scores_buffer):
            num_keys = scores.shape[2]
            kept = probs = scores.sub_(row_lse[:, rows]).exp2_()
            d_scores = grad_buffer.product(grads[:, rows], values[:, :, :num_keys])
            if dropout.rate:
                kept = masks.fill(mask_buffer.view(*probs.shape)).mul_(probs)
                d_scores.mul_(kept).addcmul_(probs, delta[:, rows], value=-1)
            else:
                d_scores.sub_(delta[:, rows]).mul_(probs)
            # dK and dV are accumulated transposed, because BLAS is slow when the large operand is the transposed one.
            d_values[:, :, :num_keys].add_(kv_grad_buffer.product(grads[:, rows].mT, kept))
            d_keys[:, :, :num_keys].add_(kv_grad_buffer.product(queries[:, rows].mT, d_scores), alpha=1 / LOG2_E)
            d_queries.append(torch.bmm(d_scores, key_rows[:, :num_keys]))
        blocks.store(dq[span], torch.cat(d_queries, 1))
        dk[span], dv[span] = d_keys.permute(2, 0, 1), d_values.permute(2, 0, 1)
    return dq, dk, dv
