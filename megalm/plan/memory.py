"""The most that tensors hold on the fullest rank. The sizes follow what each operation keeps for its backward pass."""

from functools import lru_cache
from typing import NamedTuple

from megalm.distributed.pipeline.schedules import BACKWARD, FORWARD, ORDERS, WEIGHTS
from megalm.plan.candidate import Candidate, bucket_numbers

LARGEST_BUCKET = 2e8  # What DeepSpeed reduces at once.


class Memory(NamedTuple):
    """In bytes. Buffers that come and go count as activations."""

    weights: float
    gradients: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


class LayerBytes(NamedTuple):
    """For one layer and micro-batch."""

    computed: float  # What the backward pass needs.
    kept: float  # What of that waits from the forward pass.
    working: float  # What more exists at the height of the backward pass.
    deferred: float  # What its weight gradients need, under zero-bubble.


def peak_memory(candidate: Candidate) -> Memory:
    layer = layer_bytes(candidate)
    ranks = (Memory(*state_bytes(candidate, r), _activations(candidate, r, layer)) for r in candidate.telling_ranks())
    return max(ranks, key=sum)


def state_bytes(candidate: Candidate, rank: int) -> tuple[float, float, float]:
    """Weights, gradients and optimizer."""
    size, zero, numbers = candidate.problem.machine.itemsize, candidate.zero, candidate.numbers(rank)
    shard = numbers / candidate.replicas
    flags, gpu = candidate.problem.settings.layout, candidate.problem.machine.gpu
    masters = size < 4 or (candidate.deepspeed and zero < 3)  # Else the weights are their own.
    weights = size * (shard if zero > 2 else numbers) * (not (gpu and flags.offload_parameters))
    gradients, optimizer = 4 * (shard if zero > 1 else numbers), (8 + 4 * masters) * (shard if zero else numbers)
    if gpu and flags.offload_optimizer:
        return weights, gradients * (zero < 2), 0.0
    return weights, gradients, optimizer


def _zero_buffers(candidate: Candidate, rank: int) -> tuple[float, float, float]:
    """What DeepSpeed holds beside its state: always, while a backward pass reduces, and during the update."""
    if not candidate.deepspeed:
        return 0.0, 0.0, 0.0
    config, machine, zero = candidate.problem.config, candidate.problem.machine, candidate.zero
    size, numbers = machine.itemsize, candidate.numbers(rank)
    layer = bucket_numbers(config, candidate.layout.tp, 1, False, False)
    table = candidate.widths.vocabulary * config.hidden_size * (rank in (0, candidate.layout.pp - 1))
    bucket, shard = min(layer, LARGEST_BUCKET), numbers / (candidate.replicas if zero else 1)
    largest = max(bucket, table, candidate.widths.up * config.hidden_size)  # That is reduced at once, in fp32.
    if zero == 3:  # Its prefetching runs further and further ahead, up to its limit.
        return 4 * bucket + size * min(numbers, 3 * max(layer, table)), 8 * largest, 0.0
    reducing = size * bucket * (1 + machine.gpu) + 4 * largest * (size < 4)
    return (0.0, reducing + 4 * shard * (size == 4), 0.0) if zero == 2 else (0.0, 0.0, reducing + 4 * shard)


def layer_bytes(candidate: Candidate) -> LayerBytes:
    problem, widths, stream, layout = candidate.problem, candidate.widths, candidate.stream, candidate.layout
    config, speed, machine = problem.config, problem.settings.speed, problem.machine
    column, selective = candidate.tokens * machine.itemsize, candidate.recompute == "selective"
    fused, whole = machine.gpu and speed.kernels != "torch", column * config.hidden_size

    streams = 2.0 - config.parallel_residual + 2 * (not selective)  # The two norms' inputs, and their outputs.
    if not machine.gpu and machine.itemsize < 4:  # Norms that work on fp32 copies.
        streams += 4 - streams + 2 * (not selective) + 4 * (config.normalization == "RMSNorm")
    if config.hidden_dropout:
        streams += 2 / machine.itemsize if machine.gpu else 2
    attention = column * (widths.qkv * (1 + config.qk_norm) + widths.queries * (1 + (layout.cp > 1)))
    rebiased = selective and config.mlp_bias and not fused  # Both the projection and its sum with the bias stay.
    mlp = column * (widths.up * (1 + rebiased) + widths.inner * (not selective))
    computed = streams * stream + attention + mlp * (speed.mlp_tiles == 1)

    # The height is in the MLP, when its activation's gradient is made, or in attention.
    in_mlp = (column * (widths.up + widths.inner * selective) + mlp * (speed.mlp_tiles > 1)) / speed.mlp_tiles
    in_attention = column * (2 * widths.qkv + widths.queries) - mlp * (speed.mlp_tiles == 1)
    working = stream + max(in_mlp, in_attention) + whole * layout.sequence_parallel
    deferred = 2 * stream + 2 * whole + column * (widths.qkv + widths.queries + widths.up + widths.inner)
    if candidate.recompute != "full":
        return LayerBytes(computed, computed, working, deferred)
    kept = 0.0 if speed.offload_activations and machine.gpu else stream
    return LayerBytes(computed, kept, working + computed - kept, deferred)


def _activations(candidate: Candidate, rank: int, layer: LayerBytes) -> float:
    problem, stream, pp = candidate.problem, candidate.stream, candidate.layout.pp
    config, size = problem.config, problem.machine.itemsize
    whole, angles = candidate.tokens * config.hidden_size * size, candidate.tokens * config.rotary_channels * 4
    table = candidate.widths.vocabulary * config.hidden_size
    # Without sinks a weight's gradient is a tensor of its own; the head's is made in fp32, with the loss.
    loose = candidate.deepspeed or problem.settings.speed.compile
    gradient = size * candidate.widths.up * config.hidden_size * loose
    head_gradient = table * (4 + size) * candidate.deepspeed

    stages = list(candidate.stages(rank).values())
    kept = [len(stage.layers) * layer.kept + stream + angles + whole * stage.last for stage in stages]
    deferred = [len(stage.layers) * layer.deferred for stage in stages]
    extra, (always, reducing, updating) = {}, _zero_buffers(candidate, rank)
    embedding_gradient = max(head_gradient, size * table + reducing) * candidate.deepspeed
    for chunk, stage in enumerate(stages):
        backward = (layer.working + gradient - (stream + whole) * stage.last) * bool(stage.layers)
        if candidate.schedule == "zero-bubble":
            backward = max(backward, deferred[chunk] - kept[chunk] + 2 * stream + layer.working / 2)
        at_end = (embedding_gradient + 2 * whole - kept[chunk]) * stage.first
        extra[BACKWARD, chunk] = max(backward + max(reducing - layer.kept, 0), at_end)
        gathered = whole * candidate.layout.sequence_parallel
        extra[FORWARD, chunk] = (stream + gathered + _logits(candidate) + head_gradient) * stage.last

    # After three rounds of micro-batches a schedule only repeats itself.
    moments = _moments(candidate.schedule, pp, min(candidate.micro_batches, 3 * pp), len(stages), rank)
    sizes = kept + deferred
    held = max(sum(map(float.__mul__, counts, sizes)) + extra[action] for action, counts in moments)
    return always + max(held + 2 * stream * (pp > 1), updating)


def _logits(candidate: Candidate) -> float:
    machine, speed = candidate.problem.machine, candidate.problem.settings.speed
    widened = machine.itemsize < 4 and (not machine.gpu or speed.kernels == "torch")
    usual = 4096 if machine.gpu else 512 if candidate.widths.vocabulary > 1 << 16 else 1024  # The blocked loss's own.
    rows = min(candidate.tokens, speed.logit_block_size or usual)
    return rows * candidate.widths.vocabulary * (machine.itemsize + 4 * widened)


@lru_cache(maxsize=4096)
def _moments(name: str, pp: int, count: int, chunks: int, rank: int) -> list[tuple[tuple[str, int], tuple[float, ...]]]:
    """The passes at which a rank is nearly at its fullest.

    With each: the micro-batches that each chunk holds for a backward pass, and then those held for weight gradients.
    """
    counts, moments = [0.0] * (2 * chunks), set()
    for action in ORDERS[name](rank, pp, count, chunks):
        chunk = action.stage // pp
        if action.kind == WEIGHTS:
            counts[chunks + chunk] -= 1
            continue
        counts[chunk] += action.kind == FORWARD
        moments.add(((action.kind, chunk), tuple(counts)))
        counts[chunk] -= action.kind == BACKWARD
        counts[chunks + chunk] += action.kind == BACKWARD and name == "zero-bubble"
    most: dict[tuple[str, int], float] = {}
    for key, held in moments:
        most[key] = max(most.get(key, 0.0), sum(held))
    return [(key, held) for key, held in moments if sum(held) == most[key]]
