"""Attention from matmuls over blocks of queries: any device, dtype and mask, with dropout, in linear memory.

Each query block is multiplied with all of its visible keys at once, so no online softmax is needed. Query heads that
share a KV head are stacked along the rows of one matmul. Scores are in base 2, as exp2 is faster.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megalm_kernels.attention.dropout import KeepMasks
from megalm_kernels.attention.kernel import Kernel, Options
from megalm_kernels.segments import Run, Segments

# Queries per block. Smaller blocks compute fewer masked scores, and larger ones need fewer calls from Python. The two
# costs are level when the square on a block's diagonal is this much work.
BLOCKS = (64, 96, 128, 192)
DIAGONAL_WORK = 4e6
DROPOUT_BLOCK = 96  # Masks are drawn block by block, so another size would change the losses of resumed runs.
BATCH_SCORES = 2**21  # Equal segments are batched until a block has this many scores.
ROW_PADDING = 16  # Rows whose length is a power of two would share a cache set, and be slow to transpose.
LOG2_E = math.log2(math.e)


def work(scores: float, head_size: int) -> float:
    """A measure of the time that this many scores take. A score's softmax costs as much as 16 channels of matmuls."""
    return scores * (head_size + 16)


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

    def __init__(self, q: Tensor, k: Tensor, segments: Segments, options: Options) -> None:
        self.like = q.new_empty(0, dtype=torch.promote_types(q.dtype, torch.float32))
        self.heads = q.shape[1]
        self.kv_heads = k.shape[1]
        self.group = self.heads // self.kv_heads
        self.prompt_of = segments.prompt_of
        self.window = options.window or segments.longest
        self.block = DROPOUT_BLOCK if options.dropout.rate else self._best_block(segments, q.shape[2])
        self.batches = [
            batch
            for run in segments.runs()
            for batch in run.split(1 if options.dropout.rate else BATCH_SCORES // self._block_scores(run))
        ]
        square = self.like.new_full([min(self.block, segments.longest)] * 2, -math.inf)
        self._too_late = square.triu(1).repeat_interleave(self.group, 0)
        self._too_early = square.tril_(-1).repeat_interleave(self.group, 0) if options.window else None

    def _best_block(self, segments: Segments, head_size: int) -> int:
        matrices = self.heads * max(segments.runs(), key=lambda run: run.rows * run.length**2).rows
        return next((size for size in BLOCKS if work(matrices * size**2, head_size) >= DIAGONAL_WORK), BLOCKS[-1])

    def _widest(self, run: Run) -> int:
        """An upper bound on the keys that a block sees."""
        return min(self.prompt_of(run).length + run.length, self.block + self.window * (2 if run.prefix else 1))

    def _block_scores(self, run: Run) -> int:
        return self.heads * min(self.block, run.length) * self._widest(run)

    def scores_buffer(self) -> _Scratch:
        return _Scratch(self.like, max(run.rows * self._block_scores(run) for run in self.batches))

    def keys_buffer(self, channels: int) -> _Scratch:
        return _Scratch(self.like, self.kv_heads * channels * max(run.rows * self._widest(run) for run in self.batches))

    def by_head(self, run: Run, tokens: Tensor) -> Tensor:
        """View the run's part of [T, heads, D] as [segments, KV heads, L, heads per group, D]."""
        part = tokens.narrow(0, run.start, run.rows * run.length)
        return part.view(run.rows, run.length, self.kv_heads, -1, tokens.shape[2]).transpose(1, 2)

    def rows(self, run: Run, tokens: Tensor, factor: float = 1.0, last: Tensor | float | None = None) -> Tensor:
        """Copy the run's part of [T, heads, D] to [segments x KV heads, L x heads per group, D].

        `last` is one more channel. If the other operand of a matmul has ones there, it is added to the product.
        """
        view = self.by_head(run, tokens).to(self.like.dtype)
        *shape, channels = view.shape
        copy = self.like.new_empty(*shape, channels + (last is not None))
        torch.mul(view, factor, out=copy[..., :channels])
        if last is not None:
            copy[..., channels:] = last
        return copy.view(run.rows * self.kv_heads, -1, copy.shape[4])

    def keys(self, run: Run, tokens: Tensor, factor: float = 1.0, last: float | None = None) -> Tensor:
        """Like `rows`, for keys or values. Each segment's start with those of its shared prompt."""
        own = self.rows(run, tokens, factor, last)
        prompt = self.prompt_of(run)
        if not prompt.length:
            return own
        return torch.cat([self.rows(prompt, tokens, factor, last).repeat(run.rows, 1, 1), own], 1)

    def store_key_gradients(self, run: Run, tokens: Tensor, gradients: Tensor) -> None:
        """The reverse of `keys`. A shared prompt's own run comes first, so its continuations add to its gradients."""
        by_head = gradients.view(run.rows, self.kv_heads, -1, 1, tokens.shape[2])
        prompt = self.prompt_of(run)
        self.by_head(run, tokens).copy_(by_head[:, :, prompt.length :])
        if prompt.length:
            self.by_head(prompt, tokens).add_(by_head[:, :, : prompt.length].sum(0))

    def scores(
        self, run: Run, queries: Tensor, keys: Tensor, buffer: _Scratch
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yields each block's slices of `queries` and of `keys`, and the masked product of the two."""
        context = self.prompt_of(run).length
        edges = [*range(0, run.prefix, self.block), *range(run.prefix, run.length, self.block)]
        for first, end in zip(edges, [*edges[1:], run.length], strict=True):
            rows = slice(first * self.group, end * self.group)
            first, end = context + first, context + end
            # The first and the last key that the block's first query could see, if its segment had no ends.
            earliest = first - self.window + 1
            latest = first + self.window - 1 if first < run.prefix else first
            start = max(earliest, 0)
            stop = min(latest + end - first, max(end, run.prefix))
            columns = slice(start, stop)
            scores = buffer.product(queries[:, rows], keys[:, columns].mT)
            height = scores.shape[1]
            if latest < stop:
                scores[:, :, latest - start :].add_(self._too_late[:height, : stop - latest])
            if self._too_early is not None and end > self.window:
                mask = self._too_early[:height, start - earliest : end - first]
                scores[:, :, : mask.shape[1]].add_(mask)
            yield rows, columns, scores


def _joined(view: Tensor, parts: list[Tensor]) -> Tensor:
    """Join the blocks' results in the shape of `view`, which is from `_Blocks.by_head`."""
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).view(view.shape)


def forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
    blocks = _Blocks(q, k, segments, options)
    rate = options.dropout.rate
    masks = KeepMasks(options.dropout) if rate else None
    scores_buffer = blocks.scores_buffer()
    mask_buffer = blocks.scores_buffer() if masks else scores_buffer
    out = q.new_empty(q.shape)
    lse = blocks.like.new_empty(*q.shape[:2], 1)
    for run in blocks.batches:
        queries = blocks.rows(run, q, options.scale * LOG2_E)
        keys = blocks.keys(run, k)
        values = blocks.keys(run, v, 1 / (1 - rate))
        outputs, row_maxes, row_sums = [], [], []
        for _, columns, scores in blocks.scores(run, queries, keys, scores_buffer):
            row_maxes.append(scores.amax(2, keepdim=True))
            probs = scores.sub_(row_maxes[-1]).exp2_()
            row_sums.append(probs.sum(2, keepdim=True))
            if masks:
                probs.mul_(masks.fill(mask_buffer.view(*probs.shape)))
            outputs.append(torch.bmm(probs, values[:, columns]))
        run_out, run_lse = blocks.by_head(run, out), blocks.by_head(run, lse)
        row_sum = _joined(run_lse, row_sums)
        torch.div(_joined(run_out, outputs), row_sum, out=run_out)
        torch.add(row_sum.log_(), _joined(run_lse, row_maxes), alpha=1 / LOG2_E, out=run_lse)
    return out, lse.squeeze(2)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    blocks = _Blocks(q, k, segments, options)
    rate = options.dropout.rate
    masks = KeepMasks(options.dropout) if rate else None
    scores_buffer, grad_buffer = blocks.scores_buffer(), blocks.scores_buffer()
    mask_buffer = blocks.scores_buffer() if masks else scores_buffer
    size = q.shape[2]
    keys_buffer = blocks.keys_buffer(size)
    minus_lse = lse.unsqueeze(2) * -LOG2_E
    # Softmax's backward subtracts rowsum(grad * out) from each row, as in FlashAttention.
    minus_delta = (grad.to(lse.dtype) * out).sum(2, keepdim=True).neg_()
    dq = q.new_empty(q.shape)
    dk, dv = ((blocks.like if segments.shared_prompts else x).new_empty(x.shape) for x in (k, v))
    for run in blocks.batches:
        queries = blocks.rows(run, q, options.scale * LOG2_E, last=blocks.by_head(run, minus_lse))
        grads = blocks.rows(run, grad, 1 / (1 - rate), last=blocks.by_head(run, minus_delta))
        keys = blocks.keys(run, k, last=1.0)
        values = blocks.keys(run, v, last=0.0 if masks else 1.0)
        d_queries = []
        # dK and dV are accumulated transposed, because BLAS is slow when the large operand is the transposed one.
        width = keys.shape[1]
        d_keys, d_values = blocks.like.new_zeros(2, len(keys), size, width + ROW_PADDING)[..., :width]
        for rows, columns, scores in blocks.scores(run, queries, keys, scores_buffer):
            kept = probs = scores.exp2_()
            d_scores = grad_buffer.product(grads[:, rows], values[:, columns].mT)
            if masks:
                kept = masks.fill(mask_buffer.view(*probs.shape)).mul_(probs)
                d_scores.mul_(kept).addcmul_(probs, grads[:, rows, size:])
            else:
                d_scores.mul_(probs)
            d_values[:, :, columns].add_(keys_buffer.product(grads[:, rows, :size].mT, kept))
            d_keys[:, :, columns].add_(keys_buffer.product(queries[:, rows, :size].mT, d_scores), alpha=1 / LOG2_E)
            d_queries.append(torch.bmm(d_scores, keys[:, columns, :size]))
        run_dq = blocks.by_head(run, dq)
        torch.mul(_joined(run_dq, d_queries), options.scale, out=run_dq)
        blocks.store_key_gradients(run, dk, d_keys.mT)
        blocks.store_key_gradients(run, dv, d_values.mT)
    return dq, dk.to(k.dtype), dv.to(v.dtype)


BLOCKED = Kernel("blocked attention", forward, backward)
