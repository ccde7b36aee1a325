"""The seconds that a candidate's collectives add to the computation that they overlap."""

from functools import lru_cache
from typing import NamedTuple

from megalm.distributed.overlap.chunks import overlap_for
from megalm.distributed.sharding import TPRank
from megalm.models.blocks import BlockSpec
from megalm.models.moe.spec import MoESpec
from megalm.optim.buckets import deepspeed_reduces_to_owners
from megalm.plan.candidate import Candidate, LayerSizes

EXPOSED = 0.3  # The share of an overlapped collective that still shows, since it slows the GPU down.


class Passes(NamedTuple):
    """Seconds for one micro-batch. The backward pass is split into the input gradients and the weight gradients."""

    forward: float
    dgrad: float
    wgrad: float


class _Matmul(NamedTuple):
    seconds: float
    chunks: int


def exposed(candidate: Candidate, computation: float, transfer: float) -> float:
    """The seconds that a transfer adds to a computation that it overlaps. gloo needs the same cores, so hides none."""
    if not candidate.problem.machine.gpu:
        return transfer
    return max(transfer - computation, 0.0) + EXPOSED * min(transfer, computation)


def tp_collectives(candidate: Candidate) -> tuple[float, float]:
    """The seconds of the collective before a column-parallel layer, and of the one after a row-parallel layer."""
    layout, seconds = candidate.layout, candidate.problem.machine.seconds
    if not layout.sequence_parallel:
        return 0.0, seconds("all_reduce", candidate.hidden_bytes, layout.tp, 1)
    whole = candidate.hidden_bytes * layout.tp
    return seconds("all_gather", whole, layout.tp, 1), seconds("reduce_scatter", whole, layout.tp, 1)


def postpones_wgrad(candidate: Candidate) -> bool:
    """Whether row-parallel wgrads wait for a later collective of the same backward pass."""
    speed, layout = candidate.problem.settings.speed, candidate.layout
    has_collective = layout.ulysses > 1 or (layout.sequence_parallel and speed.tp_comm_overlap)
    if candidate.problem.config.lora:
        return False
    return has_collective and not (candidate.deepspeed or speed.compile or candidate.schedule == "zero-bubble")


def layer_collectives(candidate: Candidate, layer: LayerSizes) -> Passes:
    """What one layer's TP, Ulysses and EP collectives add to its passes."""
    layout, machine = candidate.layout, candidate.problem.machine
    routing = _routing(candidate, layer.spec.ffn) if isinstance(layer.spec.ffn, MoESpec) else 0.0
    if layout.tp == layout.cp == 1:
        return Passes(routing, routing, 0.0)
    speed = candidate.problem.settings.speed
    gather, reduce = tp_collectives(candidate)
    blocks = [
        [_matmul(candidate, width, tiles) for width in widths]
        for block, tiles in ((layer.spec.attention, 1), (layer.spec.ffn, speed.mlp_tiles))
        if (widths := _widths(block, layout.tp))
    ]
    # In the backward pass, a block's collectives come after the other block's postponed wgrad.
    postponed = [row.seconds if postpones_wgrad(candidate) else 0.0 for _, row in reversed(blocks)]
    forward = dgrad = routing
    wgrad = 0.0
    for (column, row), cover in zip(blocks, postponed, strict=True):
        forward += _in_chunks(candidate, column, gather) + _in_chunks(candidate, row, reduce)
        dgrad += _in_chunks(candidate, row, gather, cover)
        if layer.frozen:  # No wgrad hides the reduction, or needs the input again.
            dgrad += _in_chunks(candidate, column, reduce)
        elif candidate.schedule == "zero-bubble":
            dgrad += _in_chunks(candidate, column, reduce)
            wgrad += exposed(candidate, row.seconds if speed.tp_comm_overlap else 0.0, gather)
        else:
            dgrad += exposed(candidate, column.seconds, reduce)
            wgrad += exposed(candidate, column.seconds, gather)

    exchanged = (*layer.attention.all_to_alls, *layer.ffn.all_to_alls)
    per_value = candidate.tokens * machine.itemsize
    all_to_alls = sum(machine.seconds("all_to_all", per_value * each, layout.ulysses, layout.tp) for each in exchanged)
    cover = 0.0 if layout.sequence_parallel else sum(postponed)  # Under SP the all-gathers have used the wgrads up.
    return Passes(forward + all_to_alls, dgrad + exposed(candidate, cover, all_to_alls), wgrad)


def ring_steps(candidate: Candidate, layer: LayerSizes, forward: float, backward: float) -> Passes:
    """What a ring adds to attention's two passes, which take these seconds: transfers, merges and further launches."""
    layout, machine = candidate.layout, candidate.problem.machine
    if layout.ring == 1:
        return Passes(0.0, 0.0, 0.0)
    stride, others = layout.tp * layout.ulysses, layout.ring - 1
    hop = 2 if layout.ring * stride <= machine.per_node else layout.ring  # The slowest link sets the pace.
    sent = candidate.tokens * layer.attention.passed_on
    keys, gradients = (machine.seconds("send", size * sent, hop, stride) for size in (machine.itemsize, 4))
    merge = (8 + machine.itemsize) * candidate.tokens * layer.attention.accumulated / machine.bandwidth

    def step(seconds: float, transfer: float) -> float:
        share = seconds / layout.ring
        return max(merge + exposed(candidate, share, transfer), machine.launch / 2 - share)

    # The backward pass's first keys overlap nothing.
    in_backward = keys + (others - 1) * step(backward, keys + gradients) + step(backward, gradients)
    return Passes(others * step(forward, keys), in_backward, 0.0)


def overlaps_reduction(candidate: Candidate) -> bool:
    """Whether the backward pass goes on while gradients are reduced over DP x CP."""
    if not candidate.deepspeed:
        return True
    return candidate.problem.machine.gpu and (candidate.zero == 3 or (candidate.zero == 2 and candidate.layout.pp == 1))


def overlaps_reduction_across_groups(candidate: Candidate) -> bool:
    """Whether the last backward pass goes on while hybrid sharding all-reduces the shards."""
    if not candidate.deepspeed:
        return True
    if candidate.problem.settings.layout.offload_optimizer:
        return False
    return candidate.zero == 3 or (candidate.zero == 2 and candidate.problem.machine.itemsize < 4)


def reduction_across_groups(candidate: Candidate, rank: int) -> float:
    """The seconds of hybrid sharding's one all-reduce of a pipeline rank's gradient shards."""
    layout, seconds = candidate.layout, candidate.problem.machine.seconds
    if not layout.hybrid:
        return 0.0
    expert_bytes = 4 * candidate.spread_parameters(rank) / layout.expert_shards
    other_bytes = 4 * candidate.shard(rank) - expert_bytes
    total = seconds("all_reduce", other_bytes, candidate.replicas // layout.shards, layout.tp * layout.shards)
    if expert_bytes:
        copies = layout.edp // layout.expert_shards
        total += seconds("all_reduce", expert_bytes, copies, layout.ep * layout.expert_shards)
    return total


def gradient_reduction(candidate: Candidate) -> str:
    """The collective whose traffic the reduction inside a ZeRO group has. At stage 0 that is all of DP x CP."""
    if candidate.deepspeed and candidate.zero in (1, 2):
        scatters = deepspeed_reduces_to_owners(candidate.layout.shards)
    else:
        scatters = candidate.zero > 0
    return "reduce_scatter" if scatters else "all_reduce"


def _routing(candidate: Candidate, block: MoESpec) -> float:
    """The collectives around the routed experts, in either pass. Without SP the TP ranks all-gather their tokens."""
    layout, machine = candidate.layout, candidate.problem.machine
    seconds = 0.0 if layout.sequence_parallel else machine.seconds("all_gather", candidate.hidden_bytes, layout.tp, 1)
    if layout.ep > 1:  # The dispatch and the combine.
        sent = candidate.gathered_bytes / layout.tp * block.ranks_per_token(layout.ep)
        seconds += 2 * machine.seconds("all_to_all", sent, layout.ep, 1) + machine.launch / 2
    return seconds


def _in_chunks(candidate: Candidate, matmul: _Matmul, transfer: float, cover: float = 0.0) -> float:
    """One chunk's transfer overlaps nothing but `cover`. The others also overlap all but one chunk of the matmul."""
    if not transfer:
        return 0.0
    alone = transfer / matmul.chunks
    others = transfer - alone + (matmul.chunks - 1) * candidate.problem.machine.latency
    computation = matmul.seconds * (1 - 1 / matmul.chunks) + max(cover - alone, 0.0)
    return exposed(candidate, cover, alone) + exposed(candidate, computation, others)


def _matmul(candidate: Candidate, width: int, tiles: int) -> _Matmul:
    problem, machine, speed = candidate.problem, candidate.problem.machine, candidate.problem.settings.speed
    hidden_size = problem.config.hidden_size
    overlap = overlap_for(machine.gpu, speed.tp_comm_chunks if speed.tp_comm_overlap else 1)
    chunks = overlap.chunks(int(candidate.tokens) // tiles, hidden_size, width, machine.itemsize)
    return _Matmul(2 * candidate.tokens * hidden_size * width / machine.matmul, chunks)


@lru_cache(maxsize=1024)
def _widths(block: BlockSpec, tp: int) -> tuple[int, int] | None:
    """One rank's width of the block's column-parallel and row-parallel layers, or None if it has no such layers."""
    matrices = [param for param in block.parameters() if param.tp and len(param.shape) == 2]
    widths = [0, 0]
    for spec in TPRank(0, tp).shard(matrices, "layer").values():
        widths[spec.dim] += spec.shape[spec.dim]
    return (widths[0], widths[1]) if matrices else None
