"""The device's side of generation: prefill, and a decoding step whose whole state is on the device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from megalm.data.batch import to_device
from megalm.distributed.collectives import broadcast, receive, send
from megalm.inference.config import PREFILL_TOKENS, SamplingParams
from megalm.inference.cuda_graphs import Graphed
from megalm.inference.kv_cache import CacheFilled, KVCache, Prompts
from megalm.inference.sampling import sample
from megalm.models.heads import LMHead
from megalm.models.transformer import Transformer
from megalm.training.model import Model
from megalm_kernels import Segments

Column = TypeVar("Column", Tensor, np.ndarray)
Pass = Callable[[Tensor], Tensor]


class Rows(NamedTuple, Generic[Column]):
    """What each row of the batch is generating, in int64. An idle row has zeros in all but its token."""

    token: Column  # The next input, which is not in the KV cache yet.
    position: Column  # That token's position.
    length: Column  # The tokens sampled so far.
    budget: Column  # The most tokens to sample.
    seed: Column
    output: Column  # The sequence's index in `Decoder.sampled`. Index 0 takes what idle rows sample.


class Shape(NamedTuple):
    """All that a decoding step's operations depend on."""

    rows: int  # The step runs this many of the batch's first rows.
    span: int  # No row's position reaches this.


class Decoder:
    """Runs a batch of rows. A replica's TP and PP ranks make the same calls, and hold the same `state`."""

    def __init__(
        self, model: Model, module: Transformer, sampling: SamplingParams, capacity: Shape, sampled: Tensor
    ) -> None:
        """`sampled` is float64 [token or log-probability, output, index]. `module` is the model's decoding module."""
        self.model = model
        self.sampling = sampling
        self.sampled = sampled
        self.module = module
        self.capacity = capacity
        # With several samples for a prompt, the cache has one more row than the batch, for a prompt that must wait.
        self.cache = KVCache(model, capacity.rows + (sampling.num_samples > 1), capacity.span)
        self.to_device = partial(to_device, device=model.mesh.device)
        self.state = self.to_device(np.zeros((len(Rows._fields), capacity.rows), np.int64))
        self.stop_tokens = self.to_device(np.array(sampling.stop_tokens, np.int64))
        self.shape: Shape | None = None

    def prefill(self, texts: Sequence[np.ndarray], rows: np.ndarray) -> None:
        """Writes each text into its row of the KV cache. The texts are packed without padding, and may be empty."""
        lengths = np.array([len(text) for text in texts])
        cuts = np.flatnonzero(np.diff((lengths.cumsum() - 1) // PREFILL_TOKENS)) + 1
        for group in np.split(np.arange(len(texts)), cuts):
            offsets = np.concatenate([[0], lengths[group].cumsum()])
            if not offsets[-1]:
                continue
            tokens = self.to_device(np.concatenate([texts[index] for index in group]).astype(np.int64))
            positions = self.to_device(np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths[group]))
            segments = Segments.build(offsets).to(tokens.device)
            token_rows = self.to_device(np.repeat(rows[group], lengths[group]))
            to_end = np.repeat(offsets[1:], lengths[group]) - np.arange(offsets[-1])
            recent = {size: self.to_device(np.flatnonzero(to_end <= size)) for size in set(self.cache.windows.values())}
            attend = partial(self.cache.prefill, Prompts(segments, token_rows, positions, recent))
            advance = partial(self.module.advance, positions=positions, attend=attend)
            with suppress(CacheFilled):
                self._pipeline([partial(advance, stage) for stage in self.model.stages.values()], tokens)

    def step(self, shape: Shape) -> None:
        """Samples one token for each row, and idles the rows that end with it. The host reads nothing."""
        if shape != self.shape:
            self._prepare(shape)
        rows, pp = self.rows, self.model.mesh.pp
        hidden = self._pipeline(self.stage_passes, rows.token)
        drawn = self.sampled.new_empty((2, shape.rows)) if hidden is None else self.draw(hidden)
        drawn = broadcast(drawn, pp, pp.size - 1).wait("pipeline")
        self.sampled[:, rows.output, rows.length] = drawn
        rows.token.copy_(drawn[0])
        rows.position.add_(1)
        rows.length.add_(1)
        running = (rows.length < rows.budget) & (rows.token.unsqueeze(1) != self.stop_tokens).all(1)
        self.state[1:, : shape.rows].mul_(running)

    def _prepare(self, shape: Shape) -> None:
        """Binds a step's passes to their buffers. The passes do not refer to `self`, so no cycle keeps the cache."""
        self.shape = shape
        self.rows = rows = Rows(*self.state[:, : shape.rows])
        attend = partial(self.cache.decode, rows.position, shape.span)
        advance = partial(self.module.advance, positions=rows.position, attend=attend)
        self.draw = Graphed(partial(_draw, self.module, rows, self.sampling), self.model)
        # Each stage is a graph of its own, so that the transfers between stages stay outside.
        self.stage_passes: list[Pass] = [
            Graphed(partial(advance, stage), self.model) if stage.layers else partial(advance, stage)
            for stage in self.model.stages.values()
        ]

    def _pipeline(self, stage_passes: Sequence[Pass], tokens: Tensor) -> Tensor | None:
        """The last stage's hidden states, or None on other stages. Transfers have one order, so sends can block."""
        pp, hidden = self.model.mesh.pp, tokens
        for stage, stage_pass in zip(self.model.stages.values(), stage_passes, strict=True):
            if not stage.first:
                buffer = tokens.new_empty((len(tokens), self.model.config.hidden_size), dtype=self.model.dtype)
                hidden = receive(buffer, pp, (pp.rank - 1) % pp.size).wait("pipeline")
            hidden = stage_pass(hidden)
            if stage.last:
                return hidden
            send(hidden, pp, (pp.rank + 1) % pp.size).wait("pipeline")
        return None


def _draw(module: Transformer, rows: Rows[Tensor], sampling: SamplingParams, hidden: Tensor) -> Tensor:
    head = module.head
    assert isinstance(head, LMHead)
    return sample(head.logits(module.norm(hidden)[0]), head.vocab, rows.seed, rows.length, sampling)
