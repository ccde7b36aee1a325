"""Estimates the peak memory of the fullest rank, from what each operation saves for its backward pass."""

from functools import lru_cache
from typing import NamedTuple

from megalm.distributed.pipeline.schedules import BACKWARD, FORWARD, ORDERS, WEIGHTS
from megalm.models.blocks import MLPSpec
from megalm.models.lora import AdaptedLayerSpec
from megalm.models.spec import model_spec
from megalm.optim.optimizers import AdamW, Muon
from megalm.plan import cpu_attention, muon
from megalm.plan.candidate import Candidate, LayerSizes
from megalm.plan.communication import postpones_wgrad

LARGEST_BUCKET = 2e8  # The most elements that DeepSpeed reduces at once.
CPU_TILE = 512  # The width of a tile of logits in the fp32 loss on a CPU.


class Memory(NamedTuple):
    """One rank's memory, in bytes. Temporary buffers count as activations."""

    weights: float
    gradients: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


class LayerBytes(NamedTuple):
    """The activations of one layer and micro-batch."""

    saved: float  # The bytes held from the forward pass until the backward pass.
    temporary: float  # The further bytes that exist at the peak of the backward pass.
    wgrad: float  # The bytes held until wgrad, under the zero-bubble schedule.


class ZeroBuffers(NamedTuple):
    """The bytes that DeepSpeed holds beside its state."""

    always: float = 0.0
    gathered: float = 0.0  # The bytes of ZeRO-3's all-gathered weights, which are freed before the optimizer step.
    reducing: float = 0.0  # The bytes held while a backward pass reduces gradients.
    updating: float = 0.0  # The bytes held during the optimizer step.


def peak_memory(candidate: Candidate) -> Memory:
    kinds = [layer_bytes(candidate, kind) for kind in candidate.layer_kinds]
    ranks = (Memory(*state_bytes(candidate, r), _activations(candidate, r, kinds)) for r in candidate.extreme_ranks())
    return max(ranks, key=sum)


def training_bytes(candidate: Candidate, rank: int) -> float:
    """The most that a pipeline rank holds beside its state during an optimizer step's passes and update."""
    return _activations(candidate, rank, [layer_bytes(candidate, kind) for kind in candidate.layer_kinds])


def forward_bytes(candidate: Candidate, rank: int) -> float:
    """The same for forward passes without gradients, which hold one layer's activations at a time."""
    working = max(forward_layer_bytes(candidate, kind) for kind in candidate.layer_kinds)
    if rank == candidate.layout.pp - 1:
        working = max(working, 2 * candidate.hidden_bytes + candidate.gathered_bytes + _logits(candidate))
    return working + _zero_buffers(candidate, rank).gathered


def forward_layer_bytes(candidate: Candidate, layer: LayerSizes) -> float:
    """The layer's input, the residual, a norm's output, and the larger block's activations and output."""
    widest = max(layer.attention.saved, layer.ffn.saved) * candidate.tokens * candidate.problem.machine.itemsize
    return 3 * candidate.hidden_bytes + 2 * candidate.gathered_bytes + widest


def state_bytes(candidate: Candidate, rank: int) -> tuple[float, float, float]:
    """The bytes of a pipeline rank's weights, gradients and optimizer state."""
    settings, machine, zero = candidate.problem.settings, candidate.problem.machine, candidate.zero
    full = candidate.parameters(rank)
    shard = candidate.shard(rank)
    frozen = candidate.frozen_parameters(rank)
    weights = machine.itemsize * (shard + frozen / candidate.layout.shards if zero > 2 else full + frozen)
    if machine.gpu and settings.layout.offload_parameters:
        weights = 0.0
    gradients = 4 * (shard if zero > 1 else full)
    if machine.gpu and settings.layout.offload_optimizer:
        return weights, gradients if zero < 2 else 0.0, 0.0
    hidden = muon.hidden_share(candidate, rank)
    fp32_tensors = hidden * len(Muon.state_names) + (1 - hidden) * len(AdamW.state_names)
    if machine.itemsize < 4 or (candidate.deepspeed and zero < 3):
        fp32_tensors += 1  # The master weights.
    return weights, gradients, 4 * fp32_tensors * (shard if zero else full)


def _zero_buffers(candidate: Candidate, rank: int) -> ZeroBuffers:
    if not candidate.deepspeed:
        return ZeroBuffers()
    machine = candidate.problem.machine
    size = machine.itemsize
    full = candidate.parameters(rank)
    layer = max(kind.weights for kind in candidate.layer_kinds)
    table = candidate.vocab_rows * candidate.problem.config.hidden_size if rank in (0, candidate.layout.pp - 1) else 0
    bucket = min(layer, LARGEST_BUCKET)
    # The most elements that DeepSpeed reduces at once.
    largest = max(bucket, table, *(kind.largest_parameter for kind in candidate.layer_kinds))
    if frozen := candidate.frozen_parameters(rank):
        largest = min(bucket, full)
    if candidate.zero == 3:  # Prefetching runs further and further ahead, up to its limit.
        gathered = size * min(full + frozen, 3 * max(layer, table))
        return ZeroBuffers(always=4 * bucket, gathered=gathered, reducing=8 * largest)
    shard = full / candidate.layout.shards if candidate.zero else full
    reducing = size * bucket * (2 if machine.gpu else 1) + (4 * largest if size < 4 else 0)
    if candidate.zero == 2:
        return ZeroBuffers(reducing=reducing + (4 * shard if size == 4 else 0))
    return ZeroBuffers(updating=reducing + 4 * shard)


def layer_bytes(candidate: Candidate, layer: LayerSizes) -> LayerBytes:
    speed, machine = candidate.problem.settings.speed, candidate.problem.machine
    hidden, gathered = candidate.hidden_bytes, candidate.gathered_bytes
    per_value = candidate.tokens * machine.itemsize  # The bytes of one value for each token.

    # Tensors of the hidden states' size: the norms' inputs, the two blocks' inputs, and the dropout masks.
    pre_norms, post_norms = 2 * layer.spec.pre_norms, 2 * layer.spec.post_norms
    copies: float = post_norms + (pre_norms / 2 if layer.spec.parallel_residual else pre_norms)
    if not machine.gpu and machine.itemsize < 4:  # On a CPU the norms save fp32 copies.
        norm = layer.spec.norm
        copies = (pre_norms + post_norms) * (2 if norm.layer_norm or norm.weight_offset else 4)
    if candidate.recompute != "selective" or not pre_norms:
        copies += 2
    if layer.spec.hidden_dropout:
        copies += 2 / machine.itemsize if machine.gpu else 2

    lora = _lora_values(candidate, layer)
    copies += lora.hidden_copies
    ffn = per_value * (layer.ffn.saved + lora.values)
    saved_ffn, recomputed_ffn = (ffn, 0.0) if speed.mlp_tiles == 1 else (0.0, ffn)
    saved = copies * hidden + per_value * layer.attention.saved + saved_ffn
    peak_in_ffn = (per_value * layer.ffn.temporary + recomputed_ffn) / speed.mlp_tiles
    accumulated = 4 * candidate.tokens * layer.attention.accumulated
    scratch = cpu_attention.scratch_bytes(candidate, layer.spec.attention)
    peak_in_attention = per_value * layer.attention.temporary + accumulated + scratch - saved_ffn
    temporary = hidden + max(peak_in_ffn, peak_in_attention) + (gathered if candidate.layout.sequence_parallel else 0)
    wgrad = 2 * hidden + 2 * gathered + per_value * (layer.attention.wgrad + layer.ffn.wgrad)
    if layer.frozen:  # No wgrad is deferred.
        wgrad = 0.0
    if candidate.recompute != "full":
        return LayerBytes(saved, temporary, wgrad)
    if postpones_wgrad(candidate):  # The layer after this one has left a wgrad, with its gradient, for later.
        temporary += gathered
    checkpointed = 0.0 if speed.offload_activations and machine.gpu else hidden
    return LayerBytes(checkpointed, temporary + saved - checkpointed, wgrad)


class LoRAValues(NamedTuple):
    """What LoRA adds to a layer's saved activations, or, where negative, what it spares."""

    hidden_copies: int = 0
    values: float = 0.0  # For each token.


def _lora_values(candidate: Candidate, layer: LayerSizes) -> LoRAValues:
    """An adapter saves its A's output. A linear layer that has no adapter does not save its input."""
    spec = layer.spec
    if not isinstance(spec, AdaptedLayerSpec):
        return LoRAValues()
    low = spec.rank * len(spec.adapters)
    if candidate.recompute == "selective":
        return LoRAValues(0, low)
    adapted = {module for modules in spec.adapters for module in modules}
    copies = -adapted.isdisjoint(("attention.q", "attention.k", "attention.v"))
    if not isinstance(spec.ffn, MLPSpec):
        return LoRAValues(copies, low)
    inner = 0 if "mlp.down" in adapted else spec.ffn.ffn_hidden_size / candidate.layout.tp
    return LoRAValues(copies - adapted.isdisjoint(("mlp.gate", "mlp.up")), low - inner)


def _activations(candidate: Candidate, rank: int, kinds: list[LayerBytes]) -> float:
    problem, pp = candidate.problem, candidate.layout.pp
    hidden, gathered = candidate.hidden_bytes, candidate.gathered_bytes
    size = problem.machine.itemsize
    angles = candidate.tokens * sum(rope.channels for rope in model_spec(problem.config).ropes) * 4
    table = 0 if problem.config.lora else candidate.vocab_rows * problem.config.hidden_size  # As far as it is trained.
    buffers = _zero_buffers(candidate, rank)

    # Without main_grad a weight's gradient is a tensor of its own. The head's is made in fp32, with the loss.
    gradient = head_gradient = embedding_gradient = 0.0
    if candidate.deepspeed:
        gradient = size * max(kind.largest_parameter for kind in candidate.layer_kinds)
        head_gradient = 0.0 if problem.config.num_labels else table * (4 + size)
        embedding_gradient = max(head_gradient, size * table + buffers.reducing)
    reducing = max(buffers.reducing - min(kind.saved for kind in kinds), 0)

    saved, wgrad = [], []  # For each chunk of the rank, the bytes that one micro-batch holds.
    during = {}  # For each pass of each chunk, the temporary bytes that it needs.
    for chunk, stage in enumerate(range(rank, len(candidate.layers), pp)):
        layers = [(count, kind) for count, kind in zip(candidate.stage_layers[stage], kinds, strict=True) if count]
        last = stage == len(candidate.layers) - 1
        saved.append(sum(count * kind.saved for count, kind in layers) + hidden + angles + (gathered if last else 0))
        wgrad.append(float(sum(count * kind.wgrad for count, kind in layers)))
        temporary = max(kind.temporary for kind in kinds)
        backward = temporary + gradient - (hidden + gathered if last else 0) if layers else 0.0
        if candidate.schedule == "zero-bubble":
            backward = max(backward, wgrad[chunk] - saved[chunk] + 2 * hidden + temporary / 2)
        at_embedding = embedding_gradient + 2 * gathered - saved[chunk] if stage == 0 else 0.0
        during[BACKWARD, chunk] = max(backward + reducing, at_embedding)
        at_head = hidden + _logits(candidate) + head_gradient + (gathered if candidate.layout.sequence_parallel else 0)
        during[FORWARD, chunk] = at_head if last else 0.0

    # After three rounds of micro-batches a schedule only repeats itself.
    passes = _fullest_passes(candidate.schedule, pp, min(candidate.micro_batches, 3 * pp), candidate.chunks, rank)
    peak = max(sum(map(float.__mul__, counts, saved + wgrad)) + during[action] for action, counts in passes)
    return buffers.always + max(
        peak + buffers.gathered + (2 * hidden if pp > 1 else 0), buffers.updating + muon.buffer_bytes(candidate, rank)
    )


def _logits(candidate: Candidate) -> float:
    """The bytes of the blocked loss's one block of logits."""
    machine, speed = candidate.problem.machine, candidate.problem.settings.speed
    copied_to_fp32 = machine.itemsize < 4 and (not machine.gpu or speed.kernels == "torch")
    default_rows = 4096 if machine.gpu else 512 if candidate.vocab_rows > 1 << 16 else 1024
    rows = min(candidate.scored, speed.logit_block_size or default_rows)
    lora = candidate.problem.config.lora
    if lora and not lora.tokens and not machine.gpu and machine.itemsize == 4:  # Without a wgrad, one tile at a time.
        return rows * min(CPU_TILE, candidate.vocab_rows) * 4
    return rows * candidate.vocab_rows * (machine.itemsize + 4 if copied_to_fp32 else machine.itemsize)


@lru_cache(maxsize=4096)
def _fullest_passes(
    schedule: str, pp: int, micro_batches: int, chunks: int, rank: int
) -> list[tuple[tuple[str, int], tuple[float, ...]]]:
    """The passes, as (kind, chunk), during which a rank holds the most micro-batches.

    With each come the micro-batches that each chunk holds for a backward pass, then those held for weight gradients.
    """
    counts = [0.0] * (2 * chunks)
    passes = set()
    for action in ORDERS[schedule](rank, pp, micro_batches, chunks):
        chunk = action.stage // pp
        if action.kind == WEIGHTS:
            counts[chunks + chunk] -= 1
            continue
        if action.kind == FORWARD:
            counts[chunk] += 1
        passes.add(((action.kind, chunk), tuple(counts)))
        if action.kind == BACKWARD:
            counts[chunk] -= 1
            counts[chunks + chunk] += schedule == "zero-bubble"
    most: dict[tuple[str, int], float] = {}
    for key, held in passes:
        most[key] = max(most.get(key, 0.0), sum(held))
    return [(key, held) for key, held in passes if sum(held) == most[key]]
