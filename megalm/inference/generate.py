"""Samples completions from a model in its training layout: prefill, then decoding with a KV cache."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import to_device
from megalm.distributed.collectives import all_reduce, broadcast, receive, send
from megalm.distributed.seeds import derive_seed
from megalm.errors import UserError
from megalm.inference.config import SamplingParams, longest_text, prompt_problem
from megalm.inference.kv_cache import KVCache
from megalm.inference.sampling import sample
from megalm.models.attention import Attend
from megalm.models.heads import LMHead
from megalm.models.transformer import Transformer
from megalm.training.model import Model
from megalm_kernels import Segments

PREFILL_TOKENS = 8192  # Roughly the most prompt tokens in one forward pass, which bounds activation memory.
CHECK_INTERVALS = {"cpu": 1, "cuda": 8}  # Decoding steps between checks for stop tokens. A check syncs the device.


class Completion(NamedTuple):
    tokens: np.ndarray  # int64, with the stop token if there was one.
    log_probs: np.ndarray  # fp32, at the sampling temperature, before any top-k or top-p.


def generate(
    model: Model, prompts: Sequence[np.ndarray], sample_ids: Sequence[int], sampling: SamplingParams
) -> list[Completion]:
    """All ranks call this together, each with its DP rank's prompts, which may be none, and get their completions.

    A completion depends on its prompt, its sample id and the seed, and not on the layout or the other prompts.
    It ends early at the model's maximum sequence length.
    """
    mesh, lengths = model.mesh, np.array([len(prompt) for prompt in prompts], dtype=np.int64)
    if model.config.num_labels:
        raise UserError("this model gives scores, not text. Use `megalm score`, or a language model.")
    for sample_id, prompt in zip(sample_ids, prompts, strict=True):
        if problem := prompt_problem(prompt, model.config):
            raise UserError(f"row {sample_id}: {problem}.")
    budgets = np.full(len(prompts), sampling.max_new_tokens)
    if limit := longest_text(model.config):
        budgets = np.minimum(budgets, limit - lengths)
    # Sorting puts prompts of similar length in one batch. CP ranks split the prompts, as DP ranks would.
    mine = np.argsort(-lengths, kind="stable")[mesh.cp.rank :: mesh.cp.size]
    size = sampling.batch_size or max(1, len(mine))
    with torch.no_grad(), model.backend.gathered():
        decoder = model.decoding_module()
        sampled = torch.zeros((2, len(prompts), budgets.max(initial=0)), dtype=torch.float64, device=mesh.device)
        for batch in (mine[start : start + size] for start in range(0, len(mine), size)):
            seeds = np.array([derive_seed(sampling.seed, "sample", int(sample_ids[row])) for row in batch])
            active = _ActiveRows(batch, seeds, lengths[batch], budgets[batch])
            _BatchDecoder(model, decoder, sampling).run([prompts[row] for row in batch], active, sampled)
    if not len(prompts):
        return []
    tokens, log_probs = all_reduce(sampled, mesh.cp).wait().cpu().numpy()
    return [_completion(*row, sampling) for row in zip(tokens, log_probs, budgets, strict=True)]


def _completion(tokens: np.ndarray, log_probs: np.ndarray, budget: int, sampling: SamplingParams) -> Completion:
    stops = np.flatnonzero(np.isin(tokens[:budget], sampling.stop_tokens))
    end = stops[0] + 1 if len(stops) else budget
    if not np.isfinite(log_probs[:end]).all():
        raise UserError("the model's logits are not finite: it has diverged, or it overflows and needs --fp32.")
    return Completion(tokens[:end].astype(np.int64), log_probs[:end].astype(np.float32))


class _ActiveRows(NamedTuple):
    """The rows that are still being generated, in the KV cache's order."""

    indices: np.ndarray  # Each row's index in the caller's prompts.
    seeds: np.ndarray
    lengths: np.ndarray  # Each prompt's length.
    budgets: np.ndarray  # The most new tokens for each row.


class _BatchDecoder:
    """Generates one batch. A replica's TP and PP ranks sample the same tokens, so they drop rows and stop together."""

    def __init__(self, model: Model, decoder: Transformer, sampling: SamplingParams) -> None:
        self.model, self.decoder, self.sampling, self.mesh = model, decoder, sampling, model.mesh
        self.like = torch.empty(0, dtype=model.dtype, device=model.mesh.device)
        self.to_device = partial(to_device, device=model.mesh.device)

    def run(self, prompts: Sequence[np.ndarray], active: _ActiveRows, sampled: Tensor) -> None:
        """Writes each row's tokens and log-probabilities into `sampled`. A few more may follow its stop token."""
        cache, stops = self._cache(active), self.sampling.stop_tokens
        interval = CHECK_INTERVALS[self.mesh.device.type]
        hidden = self._prefill(prompts, active.lengths, cache)
        indices, seeds, lengths = map(self.to_device, active[:3])
        for position in range(active.budgets.max()):
            next_tokens = self._sample_next(hidden, seeds, position)
            sampled[:, indices, position] = next_tokens
            tokens = next_tokens[0].long()
            unfinished = active.budgets > position + 1
            if stops and (position + 1) % interval == 0:
                recent = sampled[0, indices, position + 1 - interval : position + 1].cpu().numpy()
                unfinished &= ~np.isin(recent, stops).any(1)
            if not unfinished.any():
                return
            if not unfinished.all():
                order = self._drop_finished(unfinished, cache)
                active, tokens = _ActiveRows(*(column[order] for column in active)), tokens[self.to_device(order)]
                indices, seeds, lengths = map(self.to_device, active[:3])
            cache.filled += 1
            hidden = self._forward(tokens, lengths + position, cache.decode)

    def _cache(self, active: _ActiveRows) -> KVCache:
        config, start = self.model.config, int(active.lengths.max())
        layers = [number for stage in self.model.stages.values() for number in stage.layers]
        slots = start + int(active.budgets.max()) - 1
        shape = (len(active.indices), self.mesh.tp_rank.width(config.num_query_groups), slots, config.kv_channels)
        cache = KVCache(layers, shape, start, self.like)
        if active.lengths.min() < start:
            cache.mask_left_padding(self.to_device(start - active.lengths))
        return cache

    def _prefill(self, prompts: Sequence[np.ndarray], lengths: np.ndarray, cache: KVCache) -> Tensor | None:
        """Fills the KV cache from packed, unpadded prompts. Returns each one's last hidden state on the last stage."""
        cuts = np.flatnonzero(np.diff((lengths.cumsum() - 1) // PREFILL_TOKENS)) + 1
        last_hidden = []
        for group in np.split(np.arange(len(prompts)), cuts):
            offsets = np.concatenate([[0], lengths[group].cumsum()])
            rows = np.repeat(group, lengths[group])
            positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths[group])
            tokens = np.concatenate([prompts[row] for row in group]).astype(np.int64)
            slots = self.to_device(positions + cache.filled - lengths[rows])
            attend = partial(cache.prefill, Segments.build(offsets).to(self.mesh.device), self.to_device(rows), slots)
            hidden = self._forward(self.to_device(tokens), self.to_device(positions), attend)
            if hidden is not None:
                last_hidden.append(hidden[self.to_device(offsets[1:] - 1)])
        return torch.cat(last_hidden) if last_hidden else None

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        """The last stage's hidden states, or None on other stages. Transfers have one order, so sends can block."""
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

    def _sample_next(self, hidden: Tensor | None, seeds: Tensor, position: int) -> Tensor:
        next_tokens = seeds.new_empty((2, len(seeds)), dtype=torch.float64)
        if hidden is not None:
            head = self.decoder.head
            assert isinstance(head, LMHead)
            logits = head.logits(self.decoder.norm(hidden)[0])
            next_tokens = sample(logits, head.vocab, seeds, position, self.sampling)
        return broadcast(next_tokens, self.mesh.pp, self.mesh.pp.size - 1).wait("pipeline")

    def _drop_finished(self, unfinished: np.ndarray, cache: KVCache) -> np.ndarray:
        """Compacts the KV cache, copying at most one row for each finished one. Returns each kept row's old index."""
        order = np.arange(unfinished.sum())
        finished = np.flatnonzero(~unfinished[: len(order)])
        moved = np.flatnonzero(unfinished[len(order) :]) + len(order)
        order[finished] = moved
        cache.shrink(len(order), self.to_device(finished), self.to_device(moved))
        return order
