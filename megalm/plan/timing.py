"""A step's time: the cost of each stage's passes, laid out by the trainer's own schedule, and then the update."""

from itertools import accumulate
from typing import NamedTuple

from megalm.distributed.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, compute_orders, finish_times
from megalm.models.spec import layer_flops, model_flops
from megalm.plan.candidate import Candidate, bucket_numbers
from megalm.plan.machine import HOST_LINK

EXPOSED = 0.3  # Of a collective that runs beside computation on a GPU: the two slow each other down.
ADAM_BYTES = 34  # Moved for each number: the norm reads its gradient, and the update reads four and writes four.
HOST_ADAM_BANDWIDTH = 2e10  # One rank's share of the host's memory.


class Passes(NamedTuple):
    """Seconds for one micro-batch. The backward pass is in two halves: for the inputs, and for the weights."""

    forward: float
    inputs: float
    weights: float


def step_time(candidate: Candidate) -> float:
    pp, count, costs = candidate.layout.pp, candidate.micro_batches, _stage_costs(candidate)
    if pp == 1:
        return count * sum(costs[0]) + _update(candidate, costs)
    split, table = candidate.schedule == "zero-bubble", {}
    for stage, cost in enumerate(costs):
        table[FORWARD, stage], table[WEIGHTS, stage] = cost.forward, cost.weights
        table[BACKWARD, stage] = cost.inputs + cost.weights * (not split)
    # Beyond three rounds, each micro-batch adds the busiest rank's work and nothing else.
    simulated = min(count, 3 * pp + count % pp)
    orders = compute_orders(candidate.schedule, pp, simulated, candidate.chunks)
    length = max(finish_times(orders, lambda action: table[action.kind, action.stage]).values())
    length += (count - simulated) * max(sum(map(sum, costs[rank::pp])) for rank in range(pp))
    return _with_update(candidate, length, costs)


def least_step_time(candidate: Candidate) -> float:
    """No more than `step_time`, and quick: a rank waits for its first input, works, and its last gradient goes back."""
    pp, costs, split = candidate.layout.pp, _stage_costs(candidate), candidate.schedule == "zero-bubble"
    waits = [0.0, *accumulate(cost.forward if split else sum(cost) for cost in costs[: pp - 1])]
    length = max(waits[rank] + candidate.micro_batches * sum(map(sum, costs[rank::pp])) for rank in range(pp))
    return _with_update(candidate, length, costs)


def utilisation(candidate: Candidate, seconds: float) -> float:
    """MFU, as the trainer reports it."""
    problem, length = candidate.problem, candidate.problem.seq_length
    flops = problem.settings.run.global_batch_size * model_flops(problem.config, length, length**2, length)
    return flops / (seconds * candidate.layout.world * problem.machine.peak)


def _with_update(candidate: Candidate, length: float, costs: list[Passes]) -> float:
    pp = candidate.layout.pp
    # Where ranks share cores, one that waits lends its core to the others.
    busy = candidate.micro_batches * sum(map(sum, costs)) / pp
    return max(busy, length / candidate.problem.machine.crowding) + _update(candidate, costs)


def _stage_costs(candidate: Candidate) -> list[Passes]:
    problem, layout, machine = candidate.problem, candidate.layout, candidate.problem.machine
    layer, (embedding, head) = _layer(candidate), _ends(candidate)
    transfer = machine.seconds("send", candidate.stream, min(2, layout.pp), layout.world // layout.pp)
    if not machine.gpu and problem.machine.crowding == 1:
        transfer /= 2  # Sender and receiver share the work.
    plain = {n: Passes(n * layer[0] + transfer, n * layer[1] + transfer, n * layer[2]) for n in set(candidate.layers)}
    costs = [plain[count] for count in candidate.layers]
    for stage, end in ((0, embedding), (-1, head)):
        costs[stage] = Passes(*map(sum, zip(costs[stage], end, strict=True)))
    return costs


def _layer(candidate: Candidate) -> Passes:
    problem, layout, widths, tokens = candidate.problem, candidate.layout, candidate.widths, candidate.tokens
    config, machine, size = problem.config, problem.machine, problem.machine.itemsize
    numbers = bucket_numbers(config, layout.tp, 1, False, False)
    product = 2 * tokens * numbers / machine.matmul
    squares = candidate.micro_batch_size * problem.seq_length**2
    attention = layer_flops(config, 0, squares) / (3 * layout.tp * layout.cp * machine.attention)
    # Each activation is written once and read about once in each pass; the fp32 gradient is read and written.
    activations = (6 * candidate.stream + tokens * size * (widths.qkv + widths.queries + widths.up)) / machine.bandwidth
    forward = product + attention + 2 * activations + size * numbers / machine.bandwidth
    inputs = product + 2.5 * attention + 3 * activations + size * numbers / machine.bandwidth
    weights = product + (4 + 3 * size if candidate.deepspeed else 4) * numbers / machine.bandwidth

    gather, scatter = _crossings(candidate)
    swaps = sum(machine.seconds("all_to_all", tokens * size * w, layout.cp, layout.tp) for w in widths[:2])
    forward += 2 * (gather + scatter) + swaps
    # Under zero-bubble no weight gradient is computed beside the backward pass's collectives.
    beside = EXPOSED if machine.gpu and candidate.schedule != "zero-bubble" else 1.0
    inputs += 2 * (gather + beside * scatter) + swaps
    weights += 2 * beside * gather

    speed = problem.settings.speed
    in_mlp = product * (widths.up + widths.inner) * config.hidden_size / numbers
    inputs += {"full": forward, "selective": activations, None: 0.0}[candidate.recompute] + in_mlp * (
        speed.mlp_tiles > 1
    )
    if speed.offload_activations and machine.gpu:
        forward, inputs = (time + candidate.stream / HOST_LINK for time in (forward, inputs))
    launches = machine.launch * (1 + (candidate.recompute == "full"))
    if machine.gpu:
        forward, inputs = max(forward, machine.launch), max(inputs, 2 * launches - weights)
    else:
        forward, inputs = forward + machine.launch, inputs + launches
    return _with_zero(candidate, Passes(forward, inputs, weights), numbers)


def _ends(candidate: Candidate) -> tuple[Passes, Passes]:
    """The embedding and the head. The head makes its gradients in the forward pass."""
    machine, rows = candidate.problem.machine, candidate.widths.vocabulary
    numbers, crossing = rows * candidate.problem.config.hidden_size, sum(_crossings(candidate)) / 2
    plain = crossing + machine.launch / 2 + 4 * candidate.stream / machine.bandwidth
    moved = (4 * candidate.tokens * rows + 2 * numbers) * machine.itemsize + 4 * numbers
    loose = 16 * numbers * candidate.deepspeed / machine.bandwidth
    head = 6 * candidate.tokens * numbers / machine.matmul + moved / machine.bandwidth
    ends = Passes(plain, plain + loose, 0.0), Passes(plain + head, plain + loose, 0.0)
    return _with_zero(candidate, ends[0], numbers), _with_zero(candidate, ends[1], numbers)


def _crossings(candidate: Candidate) -> tuple[float, float]:
    """Into a tensor-parallel region, and out of it."""
    layout, seconds = candidate.layout, candidate.problem.machine.seconds
    if not layout.sequence_parallel:
        return 0.0, seconds("all_reduce", candidate.stream, layout.tp, 1)
    whole = candidate.stream * layout.tp
    return seconds("all_gather", whole, layout.tp, 1), seconds("reduce_scatter", whole, layout.tp, 1)


def _among_replicas(candidate: Candidate, collective: str, size: float) -> float:
    return candidate.problem.machine.seconds(collective, size, candidate.replicas, candidate.layout.tp)


def _beside(candidate: Candidate, computation: float, transfer: float) -> float:
    """What a transfer adds to a computation that it runs beside. gloo needs the same cores, so it hides nothing."""
    if not candidate.problem.machine.gpu:
        return transfer
    return max(transfer - computation, 0.0) + EXPOSED * min(transfer, computation)


def _with_zero(candidate: Candidate, passes: Passes, numbers: int) -> Passes:
    """ZeRO-2 sums the gradients for every micro-batch, and ZeRO-3 also fetches the weights for each pass."""
    if candidate.zero < 2:
        return passes
    machine = candidate.problem.machine
    fetch = _among_replicas(candidate, "all_gather", machine.itemsize * numbers) * (candidate.zero > 2)
    if candidate.problem.settings.layout.offload_parameters and machine.gpu:
        fetch += machine.itemsize * numbers / candidate.replicas / HOST_LINK
    reduce = _among_replicas(candidate, "reduce_scatter", 4 * numbers)
    hooks = 0.0 if machine.gpu else machine.launch * (candidate.zero - 1) * 4
    return Passes(
        passes.forward + _beside(candidate, passes.forward, fetch) + hooks,
        passes.inputs + _beside(candidate, passes.inputs + passes.weights, fetch + reduce) + hooks,
        passes.weights,
    )


def _update(candidate: Candidate, costs: list[Passes]) -> float:
    """The first pipeline rank's, which is the last to have its gradients."""
    problem, layout, machine, zero = candidate.problem, candidate.layout, candidate.problem.machine, candidate.zero
    numbers, mine = candidate.numbers(0), costs[:: layout.pp]
    own = numbers / candidate.replicas if zero else numbers
    reduce = _among_replicas(candidate, "reduce_scatter" if zero else "all_reduce", 4 * numbers) * (zero < 2)
    publish = _among_replicas(candidate, "all_gather", machine.itemsize * numbers) * (zero in (1, 2))
    seconds = (ADAM_BYTES * own + 4 * (own if zero > 1 else numbers)) / machine.bandwidth
    if problem.settings.layout.offload_optimizer and machine.gpu:
        trips = candidate.micro_batches if zero > 1 else 1
        seconds += own * (ADAM_BYTES / HOST_ADAM_BANDWIDTH + (4 * trips + machine.itemsize) / HOST_LINK)
    seconds += _beside(candidate, sum(cost.inputs + cost.weights for cost in mine), reduce)
    seconds += publish if candidate.deepspeed else _beside(candidate, sum(cost.forward for cost in mine), publish)
    if problem.config.tied:
        tied = 4 * candidate.widths.vocabulary * problem.config.hidden_size * own / numbers
        seconds += machine.seconds("all_reduce", tied, min(2, layout.pp), layout.world // layout.pp)
    return seconds + 3 * machine.seconds("all_reduce", 0, layout.world, 1) if layout.world > 1 else seconds
