"""The memory and the time of a rollout: prefill, and decoding steps that read the weights and the KV cache."""

import math
from dataclasses import replace
from typing import NamedTuple

from megalm.distributed.layout import Layout
from megalm.inference.config import PREFILL_TOKENS, rounded_span
from megalm.models.moe.spec import MoESpec
from megalm.plan.candidate import Candidate, LayerSizes
from megalm.plan.machine import HOST_LINK
from megalm.plan.memory import forward_layer_bytes
from megalm.plan.timing import layer_passes

REPLAY_SECONDS = 4e-5  # The gaps between one layer's kernels in a CUDA graph, which has about a dozen for each layer.
SAMPLING_PASSES = 8  # How often sampling reads or writes a row's fp32 logits.


class Rollout(NamedTuple):
    """One replica's sampling. Its `candidate`'s examples are a prompt with its completions."""

    candidate: Candidate
    rows: int  # The completions that are sampled at once.

    def cache_bytes(self, rank: int) -> float:
        """A pipeline rank's KV cache."""
        candidate, example = self.candidate, self.candidate.problem.example
        rows = self.rows + (example.completions > 1)  # A spare row holds a prompt whose samples must wait.
        span = rounded_span(example.prompt + example.completion - 1)
        return rows * sum(count * self._cached(kind, span) for count, kind in candidate.layers_of(rank))

    def temporary_bytes(self, rank: int) -> float:
        """All that a pipeline rank holds beside the models' state."""
        candidate, problem, layout = self.candidate, self.candidate.problem, self.candidate.layout
        size, example, prefill = problem.machine.itemsize, problem.example, self._prefill()
        working = max(forward_layer_bytes(prefill, kind) for kind in prefill.layer_kinds)
        if example.completions > 1:  # Copying a prompt's keys and values to its other rows.
            working = max(working, self.rows * max(self._cached(kind, example.prompt) for kind in prefill.layer_kinds))
        if rank == layout.pp - 1:
            working = max(working, self.rows * candidate.vocab_rows * (8 + (size if size < 4 else 0)))
        weights = size * candidate.weights(rank) if candidate.zero == 3 else 0.0
        if layout.ep not in (1, layout.tp):  # Each TP rank gathers the experts that it decodes with.
            weights += size * sum(count * _experts(kind) for count, kind in candidate.layers_of(rank)) / layout.tp
        return self.cache_bytes(rank) + working + weights

    def seconds(self) -> float:
        """Only one pipeline stage works at a time, so the stages' times add up."""
        candidate, example, layout = self.candidate, self.candidate.problem.example, self.candidate.layout
        machine, prefill = candidate.problem.machine, self._prefill()
        counts = [sum(column) for column in zip(*candidate.stage_layers, strict=True)]
        kinds = list(zip(counts, prefill.layer_kinds, strict=True))
        seconds = sum(count * layer_passes(prefill, kind).forward for count, kind in kinds)
        seconds *= prompts_of(candidate) / prefill.micro_batch_size
        full, rest = divmod(completions_of(candidate), self.rows)
        seconds += example.completion * (full * self._step(self.rows, counts) + (rest and self._step(rest, counts)))
        if candidate.zero == 3:
            weights = machine.itemsize * candidate.weights(0)
            seconds += machine.seconds("all_gather", weights, layout.shards, layout.tp)
            if machine.gpu and candidate.problem.settings.layout.offload_parameters:
                seconds += weights / layout.shards / HOST_LINK
        return seconds / min(machine.crowding, layout.pp)  # Where ranks share cores, the waiting stages lend theirs.

    def _step(self, rows: int, counts: list[int]) -> float:
        """A decoding step halfway through the completions. `counts` are the model's layers of each kind."""
        candidate, layout, problem = self.candidate, self.candidate.layout, self.candidate.problem
        machine, example, size = problem.machine, problem.example, problem.machine.itemsize
        hidden = rows * problem.config.hidden_size * size
        all_reduce = machine.seconds("all_reduce", hidden, layout.tp, 1)

        def matmuls(active: float, read: float) -> float:
            return max(2 * rows * active / machine.matmul, size * read / machine.bandwidth)

        def with_launches(seconds: float) -> float:
            if not machine.gpu:
                return seconds + machine.launch
            graphed = problem.settings.speed.kernels != "torch"
            return seconds + REPLAY_SECONDS if graphed else max(seconds, machine.launch)

        seconds = 0.0
        for count, kind in zip(counts, candidate.layer_kinds, strict=True):
            read = float(kind.weights)
            if isinstance(ffn := kind.spec.ffn, MoESpec):  # Only the experts that some row picks are read.
                picked = 1 - (1 - ffn.router.top_k / ffn.router.experts) ** rows
                read += _experts(kind) * (picked / layout.tp - 1 / layout.ep)
            cache = rows * self._cached(kind, example.prompt + example.completion // 2) / machine.bandwidth
            seconds += count * with_launches(matmuls(kind.active, read) + cache + 2 * all_reduce)
        head = candidate.vocab_rows * problem.config.hidden_size
        sampling = 4 * SAMPLING_PASSES * rows * candidate.vocab_rows / machine.bandwidth
        seconds += with_launches(matmuls(head, head) + sampling + 2 * all_reduce)
        transfer = machine.seconds("send", hidden, min(2, layout.pp), layout.world // layout.pp)
        return seconds + len(candidate.layers) * (transfer + machine.launch / 10)

    def _cached(self, kind: LayerSizes, length: int) -> float:
        """The bytes of one layer's keys and values for a text of this length, on one rank."""
        attention, candidate = kind.spec.attention, self.candidate
        heads = max(1, attention.kv_heads // candidate.layout.tp)
        slots = min(length, attention.window or length)
        return 2 * heads * attention.head_size * slots * candidate.problem.machine.itemsize

    def _prefill(self) -> Candidate:
        """A prefill's largest forward pass, as a micro-batch. CP ranks act as replicas, and SP is off."""
        candidate, example, layout = self.candidate, self.candidate.problem.example, self.candidate.layout
        prompts = min(math.ceil(self.rows / example.completions), math.ceil(PREFILL_TOKENS / example.prompt))
        return replace(
            candidate,
            problem=candidate.problem.prompts_alone,
            layout=Layout(layout.tp, 1, layout.dp * layout.cp, layout.pp),
            micro_batch_size=prompts,
            zero=0,
            recompute=None,
        )


def _experts(kind: LayerSizes) -> int:
    """The parameters of all of a layer's routed experts."""
    ffn = kind.spec.ffn
    return ffn.router.experts * ffn.expert_elements if isinstance(ffn, MoESpec) else 0


def prompts_of(candidate: Candidate) -> int:
    """The prompts of the busiest replica."""
    return math.ceil(candidate.problem.batch / candidate.replicas)


def completions_of(candidate: Candidate) -> int:
    return prompts_of(candidate) * candidate.problem.example.completions
