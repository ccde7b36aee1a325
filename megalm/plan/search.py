"""Searches the layouts from the fastest down, and stops when enough of them fit in memory."""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from megalm.config.context_parallel import check_context_parallel, ring_size, splits_heads, ulysses_sizes
from megalm.config.flags import flag_values, with_flags_set
from megalm.config.hybrid_sharding import fitting_group_size
from megalm.config.validation import check_backend, resolve_settings
from megalm.distributed.layout import Layout
from megalm.errors import UserError
from megalm.models.spec import balanced_layers
from megalm.plan.candidate import Candidate, Problem
from megalm.plan.memory import Memory, state_bytes
from megalm.plan.phases import Step
from megalm.plan.tasks import check_other_models
from megalm.plan.timing import least_step_time

MOST_CHUNKS = 4
# Above this share of the memory, a plan counts as slower than it is: by FULL_PENALTY once the memory is full.
ROOMY_SHARE, FULL_PENALTY = 0.85, 0.08
LEAST_RING_TOKENS = 2048  # With fewer tokens of a sequence on each CP rank, a ring is tried only for a given --cp.
MOST_TOKENS = 1 << 15  # The largest micro-batch of several rows that is tried: a larger one is no faster.


@dataclass(frozen=True)
class Plan:
    candidate: Candidate
    memory: Memory
    step_time: float

    @property
    def cost(self) -> float:
        """The step time, with a penalty for memory so full that an error in its estimate would end the run."""
        share = self.memory.total / self.candidate.problem.machine.room
        return self.step_time * (1 + FULL_PENALTY * max(0.0, share - ROOMY_SHARE) / (1 - ROOMY_SHARE))


def best_plans(problem: Problem, gpus: int, count: int) -> list[Plan]:
    """The best plan of each layout and schedule. Slower variants of those are added only if there are too few."""
    shapes = list(_shapes(problem, gpus))
    variant: dict[str, Any] = {"sequence_parallel": False, "zero_group": None, "ring": 1}
    plans = _fastest(shapes, count, lambda c: (replace(c.layout, **variant), c.schedule))
    if 0 < len(plans) < count:
        taken = [plan.candidate for plan in plans]
        others = [plan for plan in _fastest(shapes, count + len(plans), id) if plan.candidate not in taken]
        plans += others[: count - len(plans)]
    return sorted(plans, key=lambda plan: plan.cost)


def every_candidate(problem: Problem, gpus: int) -> Iterator[Candidate]:
    """Every valid candidate, whether or not it fits in memory."""
    return (each for shape in _shapes(problem, gpus) for each in _variants(shape) if refusal(each) is None)


def plan_of(candidate: Candidate) -> Plan:
    step = Step(candidate)
    return Plan(candidate, step.memory(), step.seconds())


def smallest(problem: Problem, gpus: int) -> tuple[Candidate, Memory] | None:
    """The valid layout that needs the least memory, whether or not it fits."""
    best = None
    # Each layout's first shape has the smallest micro-batch, and the schedule that holds least.
    shapes = {shape.layout: shape for shape in reversed(list(_shapes(problem, gpus)))}
    for candidate in (variant for shape in shapes.values() for variant in _variants(shape)):
        if best is None or sum(state_bytes(candidate, 0)) < best[1].total:
            memory = Step(candidate).memory()
            if (best is None or memory.total < best[1].total) and refusal(candidate) is None:
                best = candidate, memory
    return best


def refusal(candidate: Candidate) -> UserError | None:
    """The error with which the trainer would refuse this candidate, if it would."""
    problem = candidate.problem
    try:
        settings = with_flags_set(problem.settings, **candidate.choices())
        settings = resolve_settings(settings, problem.config, problem.seq_length, candidate.layout.world)
        check_other_models(problem, settings)
        if not problem.machine.gpu:  # A plan for GPUs elsewhere does not need DeepSpeed to be installed here.
            check_backend(settings)
    except UserError as error:
        return error
    return None


def first_refusal(problem: Problem, gpus: int) -> UserError | None:
    """Why there is no valid layout."""
    if shape := next(_shapes(problem, gpus), None):
        return refusal(next(_variants(shape)))
    try:
        check_other_models(problem, resolve_settings(problem.settings, problem.config, problem.seq_length, gpus))
    except UserError as error:
        return error
    return None


def _fastest(shapes: list[Candidate], count: int, kind: Callable[[Candidate], Hashable]) -> list[Plan]:
    """A best-first search for one plan of each kind. A queued cost is a lower bound, refined when it is popped."""
    order = itertools.count()
    queue = [(min(map(_least_seconds, _variants(s, quickest=True))), next(order), "shape", s) for s in shapes]
    heapq.heapify(queue)
    plans: dict[Hashable, Plan] = {}
    timed: dict[int, Plan] = {}
    while queue and len(plans) < count:
        _, _, state, candidate = heapq.heappop(queue)
        if state != "shape" and kind(candidate) in plans:
            continue
        if state == "shape":
            room = candidate.problem.machine.room
            for variant in _variants(candidate):
                if sum(state_bytes(variant, 0)) <= room:
                    heapq.heappush(queue, (_least_seconds(variant), next(order), "bounded", variant))
        elif state == "timed":
            plans[kind(candidate)] = timed[id(candidate)]
        elif Step(candidate).memory().total <= candidate.problem.machine.room and refusal(candidate) is None:
            timed[id(candidate)] = plan_of(candidate)
            heapq.heappush(queue, (timed[id(candidate)].cost, next(order), "timed", candidate))
    return list(plans.values())


def _least_seconds(candidate: Candidate) -> float:
    return Step(candidate).least_seconds() if candidate.problem.phases else least_step_time(candidate)


def _variants(shape: Candidate, quickest: bool = False) -> Iterator[Candidate]:
    """The candidate with each ZeRO stage and group size, and each kind of activation checkpointing."""
    problem = shape.problem
    speed, layout, given = problem.settings.speed, problem.settings.layout, problem.given
    least = 3 if layout.offload_parameters else int(layout.offload_optimizer)
    sharded = shape.replicas > 1 or (shape.layout.ep > 1 and shape.layout.edp > 1) or layout.offload_optimizer
    zeros: list[int] = (
        [*range(least, 4 if sharded else least + 1)] if layout.zero_stage is None else [layout.zero_stage]
    )
    if shape.schedule == "zero-bubble" or shape.layout.ep > 1 or ("deepspeed" in given and not layout.deepspeed):
        zeros = [zero for zero in zeros if zero < 2] or zeros
    recomputes: list[str | None] = [None, "selective", "full"]
    if speed.recompute or speed.offload_activations or "checkpoint_activations" in given:
        recomputes = [speed.recompute or ("full" if speed.offload_activations else None)]
    groups = _zero_groups(shape)
    if quickest:
        zeros, groups, recomputes = zeros[:2], groups[:2], recomputes[:1]
    for zero in zeros:
        for group in groups if zero else [None]:
            grouped = replace(shape.layout, zero_group=group) if group else shape.layout
            yield from (replace(shape, layout=grouped, zero=zero, recompute=recompute) for recompute in recomputes)


def _zero_groups(shape: Candidate) -> list[int | None]:
    """The ZeRO group sizes to try: all of DP x CP, and then the ranks of 1, 2, 4 or more nodes."""
    flags, replicas = shape.problem.settings.layout, shape.replicas
    # Validation refuses the candidates that a flag's value does not divide, but fits a DeepSpeed file's.
    if flags.zero_group_size:
        return [fitting_group_size(flags.zero_group_size, replicas)]
    if flags.num_distributed_optimizer_instances:
        return [replicas // math.gcd(flags.num_distributed_optimizer_instances, replicas)]
    node = max(1, shape.problem.machine.per_node // shape.layout.tp)
    sizes = (node << doublings for doublings in range(replicas.bit_length()))
    return [None, *(size for size in sizes if 1 < size < replicas and replicas % size == 0)]


def _shapes(problem: Problem, gpus: int) -> Iterator[Candidate]:
    """Every way to split the ranks into TP, CP, PP and DP, with each EP size, schedule and micro-batch size."""
    config, run, machine, values = (
        problem.config,
        problem.settings.training,
        problem.machine,
        flag_values(problem.settings),
    )
    batch = math.gcd(run.global_batch_size, *run.rampup_batch_size[:2])

    def options(name: str, free: Iterable[Any]) -> Iterable[Any]:
        return [values[name]] if name in problem.given else free

    @cache
    def layers(stages: int) -> tuple[int, ...]:
        return values["pipeline_layers"] or balanced_layers(config, problem.seq_length, stages)

    largest = max(config.num_attention_heads, config.num_layers, problem.seq_length // LEAST_RING_TOKENS)
    divisors = [n for n in range(1, min(gpus, largest) + 1) if gpus % n == 0]
    for tp, cp, pp in itertools.product(*(options(axis, divisors) for axis in ("tp", "cp", "pp"))):
        dp, rest = divmod(gpus, tp * cp * pp)
        if rest or batch % dp or values["dp"] not in (None, dp):
            continue
        if not splits_heads(config, tp):
            continue
        if not all(splits_heads(phase.problem.config, tp) for phase in problem.phases):
            continue
        rings = _ring_sizes(problem, tp, cp)
        # NCCL's all-reduce is an all-gather and a reduce-scatter, so there sequence parallelism is free.
        splits = options("sequence_parallel", [False] if tp == 1 else [True] if machine.gpu else [False, True])
        most = min(batch // dp, max(1, MOST_TOKENS * cp // problem.example.tokens))
        sizes = [n for n in options("micro_batch_size", range(1, most + 1)) if batch // dp % n == 0]
        shared = math.gcd(config.num_experts or 1, gpus // pp)
        eps = [ep for ep in options("ep", range(1, shared + 1)) if shared % ep == 0]
        for schedule in options("pipeline_schedule", ["1f1b", "zero-bubble", "interleaved"]):
            interleaved = schedule == "interleaved"
            for chunks in options("pipeline_chunks", range(2, MOST_CHUNKS + 1) if interleaved else [1]):
                if (pp == 1 and schedule != "1f1b") or interleaved != (chunks > 1) or pp * chunks > config.num_layers:
                    continue
                if len(layers(pp * chunks)) != pp * chunks:
                    continue
                for ring, ep, split, size in itertools.product(rings, eps, splits, sizes):
                    layout = Layout(tp, cp, dp, pp, split and tp > 1, ep, ring=ring)
                    yield Candidate(problem, layout, schedule, layers(pp * chunks), size, 0, None)


def _ring_sizes(problem: Problem, tp: int, cp: int) -> list[int]:
    """The strategies of context parallelism to try, as the sizes of their rings."""
    flags = replace(problem.settings.layout, tp=tp, cp=cp)
    if flags.cp_comm_type or flags.hierarchical_context_parallel_sizes:
        try:
            check_context_parallel(flags, problem.config)
        except UserError:
            return []
        return [ring_size(flags, problem.config, problem.seq_length)]
    rings = [cp // size for size in reversed(ulysses_sizes(problem.config, tp, cp))]
    if "cp" in problem.given or problem.seq_length >= LEAST_RING_TOKENS * cp:
        return rings
    return [1] if 1 in rings else []
