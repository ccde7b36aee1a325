"""Samples completions from a model as it is sharded for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from megalm.config.settings import SpeedFlags
from megalm.data.batch import to_device
from megalm.distributed.collectives import all_reduce, broadcast, receive, send
from megalm.distributed.mesh import Group
from megalm.distributed.seeds import derive_seed
from megalm.distributed.tensor_parallel import BuildContext
from megalm.errors import UserError
from megalm.inference.config import SamplingParams, longest_text, prompt_problem
from megalm.inference.kv_cache import KVCache
from megalm.inference.sampling import sample
from megalm.models.attention import Attend
from megalm.models.config import ModelConfig
from megalm.models.heads import LMHead
from megalm.models.transformer import Transformer
from megalm.training.model import Model
from megalm_kernels import Segments
from megalm_kernels.matmul import thin_linear

PREFILL_TOKENS = 8192  # About so many go through the model at once, which bounds the activations.
CHECK_INTERVALS = {"cpu": 1, "cuda": 8}  # Tokens between looks for stop tokens, each of which waits for the device.


class Completion(NamedTuple):
    tokens: np.ndarray  # int64, with the stop token if there was one.
    log_probs: np.ndarray  # fp32, at the sampling temperature, before any top-k or top-p.


def generate(
    model: Model, prompts: Sequence[np.ndarray], rows: Sequence[int], sampling: SamplingParams
) -> list[Completion]:
    """All ranks call this together, each with its DP replica's prompts, if it has any, and get their completions.

    A completion depends on the prompt, the seed and its number in `rows`, and not on the layout or the other prompts.
    It is cut short where the model's positions end.
    """
    mesh, lengths = model.mesh, np.array([len(prompt) for prompt in prompts], dtype=np.int64)
    _check(model.config, prompts, rows)
    budgets = np.full(len(prompts), sampling.max_new_tokens)
    if limit := longest_text(model.config):
        budgets = np.minimum(budgets, limit - lengths)
    # Prompts of like length share a cache, and the CP ranks deal them out.
    mine = np.argsort(-lengths, kind="stable")[mesh.cp.rank :: mesh.cp.size]
    size = sampling.batch_size or max(1, len(mine))
    with torch.no_grad(), model.backend.gathered():
        decoder = _decoder(model)
        drawn = torch.zeros((2, len(prompts), budgets.max(initial=0)), dtype=torch.float64, device=mesh.device)
        for batch in (mine[start : start + size] for start in range(0, len(mine), size)):
            keys = np.array([derive_seed(sampling.seed, "sample", int(rows[at])) for at in batch])
            rollout = _Rollout(model, decoder, sampling)
            rollout.run([prompts[at] for at in batch], _Live(batch, keys, lengths[batch], budgets[batch]), drawn)
    if not len(prompts):
        return []
    tokens, log_probs = all_reduce(drawn, mesh.cp).wait().cpu().numpy()
    return [_completion(*row, sampling) for row in zip(tokens, log_probs, budgets, strict=True)]


def _check(config: ModelConfig, prompts: Sequence[np.ndarray], rows: Sequence[int]) -> None:
    if config.num_labels:
        raise UserError("this model gives scores, not text. Use `megalm score`, or a language model.")
    for row, prompt in zip(rows, prompts, strict=True):
        if problem := prompt_problem(prompt, config):
            raise UserError(f"row {row}: {problem}.")


def _completion(tokens: np.ndarray, log_probs: np.ndarray, budget: int, sampling: SamplingParams) -> Completion:
    stops = np.flatnonzero(np.isin(tokens[:budget], sampling.stop_tokens))
    end = stops[0] + 1 if len(stops) else budget
    if not np.isfinite(log_probs[:end]).all():
        raise UserError("the model's logits are not finite: it has diverged, or it overflows and needs --fp32.")
    return Completion(tokens[:end].astype(np.int64), log_probs[:end].astype(np.float32))


@dataclass(frozen=True)
class _Lent:
    """The weights of a back end that has gathered them, with none of its bookkeeping."""

    owner: Any

    def parameter(self, name: str) -> nn.Parameter | None:
        return self.owner.parameter(name)

    def main_grad(self, name: str) -> None:
        return None

    def before_forward(self, unit: str) -> None:
        pass

    def after_backward(self, unit: str) -> None:
        pass


def _decoder(model: Model) -> Transformer:
    """New modules around the same parameters: free of SP, CP, dropout, compiled graphs and ZeRO-3's hooks."""
    mesh = replace(model.mesh, layout=replace(model.mesh.layout, sequence_parallel=False), cp=Group())
    build = BuildContext(mesh, replace(model.kernels, linear=thin_linear), _Lent(model.backend.module.weights))
    return Transformer(model.config, build, model.stages.values(), SpeedFlags()).eval()


class _Live(NamedTuple):
    """The rows that are still being written, in the cache's order."""

    places: np.ndarray  # Among the caller's prompts.
    keys: np.ndarray
    lengths: np.ndarray  # Of the prompts.
    budgets: np.ndarray


class _Rollout:
    """All TP and PP ranks of a replica see the same tokens, so they drop the same rows and stop together."""

    def __init__(self, model: Model, decoder: Transformer, sampling: SamplingParams) -> None:
        self.model, self.decoder, self.sampling, self.mesh = model, decoder, sampling, model.mesh
        self.like = torch.empty(0, dtype=model.dtype, device=model.mesh.device)
        self.to_device = partial(to_device, device=model.mesh.device)

    def run(self, prompts: Sequence[np.ndarray], live: _Live, drawn: Tensor) -> None:
        """Writes each row's tokens and log-probabilities to its place in `drawn`, and perhaps a few after its end."""
        cache, stops = self._cache(live), self.sampling.stop_tokens
        interval = CHECK_INTERVALS[self.mesh.device.type]
        hidden = self._prefill(prompts, live.lengths, cache)
        places, keys, lengths = map(self.to_device, live[:3])
        for position in range(live.budgets.max()):
            draw = self._draw(hidden, keys, position)
            drawn[:, places, position] = draw
            tokens, going = draw[0].long(), live.budgets > position + 1
            if stops and (position + 1) % interval == 0:
                recent = drawn[0, places, position + 1 - interval : position + 1].cpu().numpy()
                going &= ~np.isin(recent, stops).any(1)
            if not going.any():
                return
            if not going.all():
                order = self._drop(going, cache)
                live, tokens = _Live(*(column[order] for column in live)), tokens[self.to_device(order)]
                places, keys, lengths = map(self.to_device, live[:3])
            cache.filled += 1
            hidden = self._forward(tokens, lengths + position, cache.decode)

    def _cache(self, live: _Live) -> KVCache:
        config, start = self.model.config, int(live.lengths.max())
        layers = [number for stage in self.model.stages.values() for number in stage.layers]
        slots = start + int(live.budgets.max()) - 1
        shape = (len(live.places), self.mesh.tp_rank.kv_heads(config), slots, config.kv_channels)
        cache = KVCache(layers, shape, start, self.like)
        if live.lengths.min() < start:
            cache.hide_before(self.to_device(start - live.lengths))
        return cache

    def _prefill(self, prompts: Sequence[np.ndarray], lengths: np.ndarray, cache: KVCache) -> Tensor | None:
        """Each prompt's last hidden state. The prompts go end to end, with no padding."""
        cuts = np.flatnonzero(np.diff((lengths.cumsum() - 1) // PREFILL_TOKENS)) + 1
        lasts = []
        for group in np.split(np.arange(len(prompts)), cuts):
            offsets = np.concatenate([[0], lengths[group].cumsum()])
            rows = np.repeat(group, lengths[group])
            positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths[group])
            tokens = np.concatenate([prompts[row] for row in group]).astype(np.int64)
            slots = self.to_device(positions + cache.filled - lengths[rows])
            attend = partial(cache.prefill, Segments.build(offsets).to(self.mesh.device), self.to_device(rows), slots)
            hidden = self._forward(self.to_device(tokens), self.to_device(positions), attend)
            if hidden is not None:
                lasts.append(hidden[self.to_device(offsets[1:] - 1)])
        return torch.cat(lasts) if lasts else None

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        """The last stage's output, on its rank. Every rank takes the transfers in one order, so sends may block."""
        pp, hidden = self.mesh.pp, tokens
        for stage in self.model.stages.values():
            if not stage.first:
                buffer = self.like.new_empty((len(tokens), self.model.config.hidden_size))
                hidden = receive(buffer, pp, (pp.rank - 1) % pp.size).wait("pipeline")
            hidden = self.decoder.advance(stage, hidden, positions, attend)
            if stage.last:
                return hidden
            send(hidden, pp, (pp.rank + 1) % pp.size).wait("pipeline")
        return None

    def _draw(self, hidden: Tensor | None, keys: Tensor, position: int) -> Tensor:
        if hidden is None:
            draw = keys.new_empty((2, len(keys)), dtype=torch.float64)
        else:
            head = self.decoder.head
            assert isinstance(head, LMHead)
            draw = sample(head.logits(self.decoder.norm(hidden)[0]), head.vocab, keys, position, self.sampling)
        return broadcast(draw, self.mesh.pp, self.mesh.pp.size - 1).wait("pipeline")

    def _drop(self, going: np.ndarray, cache: KVCache) -> np.ndarray:
        """Where each remaining row was. No more rows are copied than have finished."""
        order = np.arange(going.sum())
        holes, movers = np.flatnonzero(~going[: len(order)]), np.flatnonzero(going[len(order) :]) + len(order)
        order[holes] = movers
        cache.shrink(len(order), self.to_device(holes), self.to_device(movers))
        return order
