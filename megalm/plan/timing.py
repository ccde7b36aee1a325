"""Estimates a step's time: each stage's passes, laid out by the trainer's own schedule, then the optimizer step."""

from itertools import accumulate
from operator import mul

from megalm.distributed.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, compute_orders, finish_times
from megalm.plan import muon
from megalm.plan.candidate import Candidate, LayerSizes
from megalm.plan.communication import (
    Passes,
    exposed,
    gradient_reduction,
    layer_collectives,
    overlaps_reduction,
    overlaps_reduction_across_groups,
    reduction_across_groups,
    ring_steps,
    tp_collectives,
)
from megalm.plan.machine import COLLECTIVE_LAUNCH_SECONDS, HOST_LINK

ADAM_BYTES = 34  # Memory traffic for each parameter: the gradient norm's read, and Adam's reads and writes.
HOST_ADAM_BANDWIDTH = 2e10  # One rank's share of the host's memory bandwidth, in bytes a second.


def step_time(candidate: Candidate) -> float:
    pp, count = candidate.layout.pp, candidate.micro_batches
    costs = _stage_costs(candidate)
    if pp == 1:
        return count * sum(costs[0]) + _optimizer_step(candidate, costs)
    split = candidate.schedule == "zero-bubble"
    table = {}
    for stage, cost in enumerate(costs):
        table[FORWARD, stage], table[WEIGHTS, stage] = cost.forward, cost.wgrad
        table[BACKWARD, stage] = cost.dgrad if split else cost.dgrad + cost.wgrad
    # Beyond three rounds, each micro-batch adds the busiest rank's work and nothing else.
    simulated = min(count, 3 * pp + count % pp)
    orders = compute_orders(candidate.schedule, pp, simulated, candidate.chunks)
    length = max(finish_times(orders, lambda action: table[action.kind, action.stage]).values())
    length += (count - simulated) * max(sum(map(sum, costs[rank::pp])) for rank in range(pp))
    return _with_optimizer_step(candidate, length, costs)


def least_step_time(candidate: Candidate) -> float:
    """A quick lower bound on `step_time`: a rank waits for its first input, and then never idles."""
    pp = candidate.layout.pp
    costs = _stage_costs(candidate)
    split = candidate.schedule == "zero-bubble"
    waits = [0.0, *accumulate(cost.forward if split else sum(cost) for cost in costs[: pp - 1])]
    length = max(waits[rank] + candidate.micro_batches * sum(map(sum, costs[rank::pp])) for rank in range(pp))
    return _with_optimizer_step(candidate, length, costs)


def forward_time(candidate: Candidate) -> float:
    """The time of forward passes without gradients over a whole batch."""
    pp = candidate.layout.pp
    costs = [cost.forward for cost in _stage_costs(candidate, training=False)]
    by_rank = [sum(costs[rank::pp]) for rank in range(pp)]
    length = sum(by_rank) + (candidate.micro_batches - 1) * max(by_rank)
    return max(candidate.micro_batches * sum(by_rank) / pp, length / candidate.problem.machine.crowding)


def _with_optimizer_step(candidate: Candidate, length: float, costs: list[Passes]) -> float:
    pp = candidate.layout.pp
    # Where ranks share cores, one that waits lends its core to the others.
    busy = candidate.micro_batches * sum(map(sum, costs)) / pp
    return max(busy, length / candidate.problem.machine.crowding) + _optimizer_step(candidate, costs)


def _stage_costs(candidate: Candidate, training: bool = True) -> list[Passes]:
    problem, layout, machine = candidate.problem, candidate.layout, candidate.problem.machine
    kinds = [layer_passes(candidate, kind) for kind in candidate.layer_kinds]
    transfer = machine.seconds("send", candidate.hidden_bytes, min(2, layout.pp), layout.world // layout.pp)
    if not machine.gpu and problem.machine.crowding == 1:
        transfer /= 2  # On a CPU the sender and the receiver share the work.
    by_layers = {}
    for counts in set(candidate.stage_layers):
        forward, dgrad, wgrad = (sum(map(mul, counts, seconds)) for seconds in zip(*kinds, strict=True))
        by_layers[counts] = Passes(forward + transfer, dgrad + transfer, wgrad)
    costs = [by_layers[counts] for counts in candidate.stage_layers]
    for stage, end in zip((0, -1), _embedding_and_head(candidate, training), strict=True):
        costs[stage] = Passes(*map(sum, zip(costs[stage], end, strict=True)))
    return costs


def layer_passes(candidate: Candidate, layer: LayerSizes) -> Passes:
    problem, layout, tokens = candidate.problem, candidate.layout, candidate.tokens
    machine, speed = problem.machine, problem.settings.speed
    size = machine.itemsize
    matmuls = 2 * tokens * layer.active / machine.matmul
    squares = candidate.micro_batch_size * problem.example.squares(layer.spec.attention)
    attention = layer.spec.flops(0, squares) / (3 * layout.tp * layout.cp * machine.attention)
    # Each activation is written once and read about once in each pass; the fp32 gradient is read and written.
    hidden_copies = 8 if layer.spec.pre_norms and layer.spec.post_norms else 6
    written = hidden_copies * candidate.hidden_bytes + tokens * size * (layer.attention.written + layer.ffn.written)
    activations = written / machine.bandwidth
    weight_reads = size * layer.weights / machine.bandwidth
    forward = matmuls + attention + 2 * activations + weight_reads
    dgrad = matmuls + 2.5 * attention + 3 * activations + weight_reads
    wgrad = matmuls + (4 + 3 * size if candidate.deepspeed else 4) * layer.parameters / machine.bandwidth
    if layer.frozen:  # Adapters pass over their inputs and outputs again, and their own wgrads are never deferred.
        forward += activations
        dgrad += 2 * activations + 2 * tokens * layer.parameters / machine.matmul
        wgrad = 0.0

    for added in (layer_collectives(candidate, layer), ring_steps(candidate, layer, attention, 2.5 * attention)):
        forward += added.forward
        dgrad += added.dgrad
        wgrad += added.wgrad

    dgrad += {"full": forward, "selective": activations, None: 0.0}[candidate.recompute]
    if speed.mlp_tiles > 1:
        ffn = layer.spec.ffn.flops(1, 0)
        dgrad += matmuls * ffn / (ffn + layer.spec.attention.flops(1, 0))
    if speed.offload_activations and machine.gpu:
        copy = candidate.hidden_bytes / HOST_LINK
        forward += exposed(candidate, forward, copy)
        dgrad += exposed(candidate, dgrad + wgrad, copy)
    backward_passes = 2 if candidate.recompute == "full" else 1
    if machine.gpu:  # The host launches kernels while the GPU computes, so the slower of the two counts.
        collectives_launched = 0 if layout.tp == 1 else 5 if layout.sequence_parallel else 2
        launch = machine.launch + collectives_launched * COLLECTIVE_LAUNCH_SECONDS
        passes = Passes(max(forward, launch), max(dgrad, backward_passes * launch - wgrad), wgrad)
    else:
        passes = Passes(forward + machine.launch, dgrad + backward_passes * machine.launch, wgrad)
    return _with_zero(candidate, passes, layer.weights, layer.parameters)


def _embedding_and_head(candidate: Candidate, training: bool) -> tuple[Passes, Passes]:
    """The times of the embedding and of the head. The head's gradients come with its logits, or with their repeat."""
    machine, rows = candidate.problem.machine, candidate.vocab_rows
    parameters = rows * candidate.problem.config.hidden_size
    base = sum(tp_collectives(candidate)) / 2 + machine.launch / 2 + 4 * candidate.hidden_bytes / machine.bandwidth
    trained = 0 if candidate.problem.config.lora else parameters
    backward = base + (16 * trained / machine.bandwidth if candidate.deepspeed else 0)
    embedding = _with_zero(candidate, Passes(base, backward, 0.0), parameters, trained)
    if candidate.problem.config.num_labels:
        return embedding, Passes(base, base, 0.0)
    matmul = 2 * candidate.scored * parameters / machine.matmul
    moved = (2 * candidate.scored * rows + parameters) * machine.itemsize / machine.bandwidth
    logits = matmul + moved
    with_gradients = (3 if trained else 2) * matmul + 2 * moved + 4 * trained / machine.bandwidth
    # A frozen head's one gradient can be kept from the forward pass.
    if training and not (candidate.problem.logits_twice and trained):
        return embedding, _with_zero(candidate, Passes(base + with_gradients, backward, 0.0), parameters, trained)
    return embedding, _with_zero(candidate, Passes(base + logits, backward + with_gradients, 0.0), parameters, trained)


def _dp_collective(candidate: Candidate, collective: str, size: float) -> float:
    return candidate.problem.machine.seconds(collective, size, candidate.layout.shards, candidate.layout.tp)


def _with_zero(candidate: Candidate, passes: Passes, parameters: int, trained: int) -> Passes:
    """Adds ZeRO-2's reduction for every micro-batch, and ZeRO-3's all-gather of the weights for each pass."""
    if candidate.zero < 2:
        return passes
    machine = candidate.problem.machine
    fetch = _dp_collective(candidate, "all_gather", machine.itemsize * parameters) * (candidate.zero > 2)
    if candidate.problem.settings.layout.offload_parameters and machine.gpu:
        fetch += machine.itemsize * parameters / candidate.layout.shards / HOST_LINK
    reduce = _dp_collective(candidate, gradient_reduction(candidate), 4 * trained)
    backward = passes.dgrad + passes.wgrad if overlaps_reduction(candidate) else 0.0
    hooks = 0.0 if machine.gpu else machine.launch * (candidate.zero - 1) * 4
    return Passes(
        passes.forward + exposed(candidate, passes.forward, fetch) + hooks,
        passes.dgrad + exposed(candidate, backward, fetch + reduce) + hooks,
        passes.wgrad,
    )


def _optimizer_step(candidate: Candidate, costs: list[Passes]) -> float:
    """The optimizer step and its collectives, on the first pipeline rank, which is the last to have its gradients."""
    problem, layout, machine, zero = candidate.problem, candidate.layout, candidate.problem.machine, candidate.zero
    parameters = candidate.parameters(0)
    own_stages = costs[:: layout.pp]
    own = candidate.shard(0) if zero else parameters
    spread = candidate.spread_parameters(0)

    def collective(name: str, itemsize: int) -> float:
        experts = machine.seconds(name, itemsize * spread, layout.expert_shards, layout.ep) if spread else 0.0
        return _dp_collective(candidate, name, itemsize * (parameters - spread)) + experts

    reduce = collective(gradient_reduction(candidate), 4) * (zero < 2)
    all_gather = collective("all_gather", machine.itemsize) * (zero in (1, 2))
    seconds = (ADAM_BYTES * own + 4 * (own if zero > 1 else parameters)) / machine.bandwidth
    seconds += muon.step_seconds(candidate)
    if problem.settings.layout.offload_optimizer and machine.gpu:
        trips = candidate.micro_batches if zero > 1 else 1
        seconds += own * (ADAM_BYTES / HOST_ADAM_BANDWIDTH + (4 * trips + machine.itemsize) / HOST_LINK)
    backward = sum(cost.dgrad + cost.wgrad for cost in own_stages)
    seconds += exposed(candidate, backward if overlaps_reduction(candidate) else 0.0, reduce)
    cover = max(backward - reduce, 0.0) if overlaps_reduction_across_groups(candidate) else 0.0
    seconds += exposed(candidate, cover, reduction_across_groups(candidate, 0))
    seconds += (
        all_gather if candidate.deepspeed else exposed(candidate, sum(cost.forward for cost in own_stages), all_gather)
    )
    if replicated := candidate.expert_parameters(0) - spread:  # Without EP, the TP ranks sum the experts' gradients.
        seconds += machine.seconds("all_reduce", 4 * replicated * own / parameters, layout.tp, 1)
    if problem.config.tied and not problem.config.lora:
        tied = 4 * candidate.vocab_rows * problem.config.hidden_size * own / parameters
        seconds += machine.seconds("all_reduce", tied, min(2, layout.pp), layout.world // layout.pp)
    return seconds + 3 * machine.seconds("all_reduce", 0, layout.world, 1) if layout.world > 1 else seconds
