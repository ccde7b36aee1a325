"""What Muon changes in a candidate's memory and step time. Under AdamW every function here gives zero."""

from functools import lru_cache
from typing import NamedTuple

from megalm.models.blocks import LayerSpec
from megalm.models.lora import AdaptedLayerSpec
from megalm.optim.muon.owners import ROUND_ELEMENTS, iteration_flops
from megalm.plan.candidate import Candidate

# Beside what it sends and receives, a rank holds its own matrices before and after they are orthogonalised.
# With several rounds, the next one's inputs are on their way too, in two more buffers.
COPIES, PREFETCHED_COPIES = 2, 2


class _Work(NamedTuple):
    """Unsharded matrices: their elements, and the FLOPs of one Newton-Schulz iteration."""

    elements: float
    flops: float


def hidden_share(candidate: Candidate, rank: int) -> float:
    """The share that Muon trains of the parameters that a rank keeps state for. The layers' few vectors count too."""
    if candidate.problem.settings.optimizer.optimizer != "muon":
        return 0.0
    layers = candidate.layer_parameters(rank)
    if not (candidate.zero and candidate.spread_parameters(rank)):
        return layers and layers / candidate.parameters(rank)
    return 1 - (candidate.parameters(rank) - layers) / candidate.layout.shards / candidate.shard(rank)


def buffer_bytes(candidate: Candidate, rank: int) -> float:
    """The temporary bytes of the orthogonalisation, on the fullest rank of a pipeline stage."""
    if not hidden_share(candidate, rank):
        return 0.0
    owned, largest = _owned(candidate, rank)
    per_round = min(owned.elements, max(ROUND_ELEMENTS, largest.elements))
    results = per_round * (1 if candidate.zero else candidate.replicas)  # Every replica gets a copy of the results.
    elements = COPIES * per_round + 3 * results  # The inputs as sent, and the results as sent and as received.
    if owned.elements > per_round:
        elements += PREFETCHED_COPIES * per_round + 2 * results
    return candidate.problem.machine.itemsize * elements


def step_seconds(candidate: Candidate) -> float:
    """The iterations, and the all-to-alls to and from the owners, on the slowest pipeline stage."""
    problem, layout = candidate.problem, candidate.layout
    machine = problem.machine
    seconds = [0.0]
    for rank in (rank for rank in candidate.extreme_ranks() if hidden_share(candidate, rank)):
        owned, _ = _owned(candidate, rank)
        moved = machine.itemsize * owned.elements * (2 if candidate.zero else 1 + candidate.replicas)
        iterations = problem.settings.optimizer.muon.muon_num_ns_steps * owned.flops / machine.matmul
        seconds.append(iterations + machine.seconds("all_to_all", moved, layout.tp * layout.shards, 1))
    return max(seconds)


def _owned(candidate: Candidate, rank: int) -> tuple[_Work, _Work]:
    """What the busiest rank of a pipeline stage orthogonalises, and the stage's largest matrix."""
    pp = candidate.layout.pp
    counts = map(sum, zip(*candidate.stage_layers[rank::pp], strict=True))
    kinds = [
        (count, *_layer_work(kind.spec)) for count, kind in zip(counts, candidate.layer_kinds, strict=True) if count
    ]
    largest = max(matrix for _, _, matrix in kinds)
    ranks = candidate.layout.tp * candidate.layout.shards  # Each ZeRO group orthogonalises every matrix.
    elements = sum(count * layer.elements for count, layer, _ in kinds) / ranks
    flops = sum(count * layer.flops for count, layer, _ in kinds) / ranks
    return _Work(max(elements, largest.elements), max(flops, largest.flops)), largest


@lru_cache(maxsize=1024)
def _layer_work(layer: LayerSpec) -> tuple[_Work, _Work]:
    """The sum over a layer's matrices, and the largest of them."""
    trained = layer.adapter_parameters if isinstance(layer, AdaptedLayerSpec) else layer.parameters()
    shapes = [param.shape for param in trained if len(param.shape) > 1]
    matrices = [_Work(shape[0] * shape[1], iteration_flops(shape)) for shape in shapes] or [_Work(0, 0)]
    return _Work(*map(sum, zip(*matrices, strict=True))), max(matrices)
