"""Formats the planner's output: a table, JSON records, or the error that explains why no layout fits."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megalm.config.flags import words_of
from megalm.errors import UserError
from megalm.models.spec import parameter_count
from megalm.plan.candidate import Problem
from megalm.plan.machine import GIB
from megalm.plan.phases import Step, utilisation
from megalm.plan.search import Plan, first_refusal, smallest
from megalm.plan.tasks import with_task
from megalm.training.progress import run_end

RATE_UNCERTAINTY = 0.25  # The two fitted devices' shares of their peaks lie about this far from their mean.
MAX_GPUS = 1 << 17
PARTS = ("weights", "gradients", "optimizer", "activations")


def record_of(plan: Plan, given: Mapping[str, Any]) -> dict[str, Any]:
    run = plan.candidate.problem.settings.training
    steps = run_end(run)[1] / run.global_batch_size
    step = Step(plan.candidate)
    phases = [
        {"name": name, "time": seconds, "peak_memory_bytes": round(memory), "kv_cache_bytes": round(kv_cache)}
        for name, seconds, memory, kv_cache in step.costs()
    ]
    return {
        "version": 1,
        "flags": words_of({**given, **step.choices()}),
        "peak_memory_bytes": round(plan.memory.total),
        "memory_bytes": {part: round(size) for part, size in zip(PARTS, plan.memory, strict=True)},
        "step_time": plan.step_time,
        "tokens_per_s_per_gpu": _tokens_per_second(plan, plan.step_time),
        "rate_assumed": plan.candidate.problem.machine.assumed,
        **({"step_time_range": _step_time_range(plan)} if plan.candidate.problem.machine.assumed else {}),
        "mfu": utilisation(plan.candidate, plan.step_time),
        "days": steps * plan.step_time / 86400 if steps else None,
        **({"phases": phases} if phases else {}),
    }


def _tokens_per_second(plan: Plan, seconds: float) -> float:
    """For each GPU."""
    problem = plan.candidate.problem
    return problem.settings.training.global_batch_size * _step_tokens(problem) / seconds / plan.candidate.layout.world


def _step_time_range(plan: Plan) -> list[float]:
    problem = plan.candidate.problem
    machines = (problem.machine.with_matmuls(1 + sign * RATE_UNCERTAINTY) for sign in (1, -1))
    alone = replace(problem, phases=(), shared_prompt=None)
    problems = (with_task(replace(alone, machine=machine), problem.task) for machine in machines)
    return [Step(replace(plan.candidate, problem=each)).seconds() for each in problems]


def _rate_lines(plan: Plan, record: Mapping[str, Any]) -> list[str]:
    machine = plan.candidate.problem.machine
    if not machine.assumed:
        return []
    fast, slow = record["step_time_range"]
    days = [record["days"] * seconds / plan.step_time for seconds in (fast, slow)] if record["days"] else None
    return [
        f"The {machine.name}'s matmul rate is assumed, at {machine.matmul / machine.peak:.0%} of its peak. If that is "
        f"off by {RATE_UNCERTAINTY:.0%}, the first layout gives {_tokens_per_second(plan, slow):,.0f} to "
        f"{_tokens_per_second(plan, fast):,.0f} tokens/s for each GPU"
        + (f", and takes {days[0]:.3g} to {days[1]:.3g} days." if days else ".")
    ]


def table_of(plans: list[Plan], given: Mapping[str, Any]) -> str:
    problem, world = plans[0].candidate.problem, plans[0].candidate.layout.world
    machine, records = problem.machine, [record_of(plan, given) for plan in plans]
    unit, scale = ("GiB", GIB) if plans[0].memory.total >= GIB else ("MiB", 1 << 20)
    speed = ["step s", f"tokens/s/{'GPU' if machine.gpu else 'rank'}", "MFU", "days"]
    rows = [["TP", "PP", "CP", "DP", "ZeRO", "micro", "recompute", "schedule", *PARTS, unit, *speed]]
    for plan, record in zip(plans, records, strict=True):
        candidate, layout = plan.candidate, plan.candidate.layout
        schedule = f"{candidate.schedule} x{candidate.chunks}" if candidate.chunks > 1 else candidate.schedule
        rows.append(
            [
                f"{layout.tp}+SP" if layout.sequence_parallel else str(layout.tp),
                *map(str, (layout.pp, layout.cp, layout.dp, candidate.zero, candidate.micro_batch_size)),
                candidate.recompute or "-",
                schedule if layout.pp > 1 else "-",
                *(f"{size / scale:.1f}" for size in (*plan.memory, plan.memory.total)),
                f"{plan.step_time:.3g}",
                f"{record['tokens_per_s_per_gpu']:,.0f}",
                f"{record['mfu']:.0%}",
                f"{record['days']:.3g}" if record["days"] else "-",
            ]
        )
    if problem.config.num_experts:
        for row, ep in zip(rows, ["EP", *(plan.candidate.layout.ep for plan in plans)], strict=True):
            row.insert(rows[0].index("DP") + 1, str(ep))
    if any(plan.candidate.layout.hybrid for plan in plans):
        groups = [str(plan.candidate.layout.shards) if plan.candidate.zero else "-" for plan in plans]
        for row, group in zip(rows, ["group", *groups], strict=True):
            row.insert(rows[0].index("ZeRO") + 1, group)
    if any(plan.candidate.layout.ring > 1 for plan in plans):
        for row, ring in zip(rows, ["ring", *(plan.candidate.layout.ring for plan in plans)], strict=True):
            row.insert(rows[0].index("CP") + 1, str(ring))
    lines = [
        f"{parameter_count(problem.config):,} parameters, {problem.settings.training.global_batch_size} x "
        f"{_step_tokens(problem)} tokens a step, in {8 * machine.itemsize} bits on {world} x {machine.name}.",
        f"These are estimates. Memory is the fullest rank's tensors; {machine.room / GIB:.1f} of its "
        f"{machine.memory / GIB:.1f} GiB are taken to be free for them.",
        "",
        *_aligned(rows),
        "",
    ]
    if phases := records[0].get("phases"):
        costs = [["the first layout's phases", "s", unit, "KV cache"]]
        for phase in phases:
            sizes = (phase["peak_memory_bytes"], phase["kv_cache_bytes"])
            costs.append([phase["name"], f"{phase['time']:.3g}", *(f"{n / scale:.1f}" if n else "-" for n in sizes)])
        lines += [*_aligned(costs), ""]
    lines += _rate_lines(plans[0], records[0])
    if any(plan.step_time < plans[0].step_time for plan in plans):
        lines.append("A faster layout is listed lower, because it leaves little memory to spare.")
    if problem.task != "pretrain":
        lines.append("Every text is taken to fill --seq-length, so shorter rows take less time and memory.")
    if not records[0]["days"]:
        needed = ", which the run needs," if problem.task == "pretrain" else ""
        lines.append(f"Give --train-iters or --train-samples{needed} to see the days.")
    if world > machine.per_node:
        lines.append("That takes several nodes: start it under srun or torchrun, or with `megalm submit`.")
    return "\n".join([*lines, shlex.join(["megalm", problem.task, *records[0]["flags"]])])


def _step_tokens(problem: Problem) -> int:
    """The tokens of one item of the global batch: a sequence, a pair, or a prompt with all its completions."""
    return (problem.phases[0].problem if problem.phases else problem).example.tokens


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def no_plan(problem: Problem, gpus: int) -> UserError:
    leanest = smallest(problem, gpus)
    machine = problem.machine
    if leanest is None:
        reason = first_refusal(problem, gpus) or "the layout flags given leave no way to divide them."
        return UserError(f"no layout of {gpus} ranks is valid: {reason}")
    memory = leanest[1]
    largest_first = sorted(zip(memory, PARTS, strict=True), reverse=True)
    parts = ", ".join(f"{part} {size / GIB:.1f}" for size, part in largest_first)
    finding = (
        f"nothing fits on {gpus} x {machine.name}: the smallest layout needs about {memory.total / GIB:.1f} GiB "
        f"({parts}), and {max(machine.room, 0) / GIB:.1f} are free for tensors."
    )
    more = 1 << gpus.bit_length()
    while machine.gpu and more <= MAX_GPUS:
        leanest = smallest(problem, more)
        if leanest and leanest[1].total <= machine.room:
            return UserError(f"{finding} --gpus {more} would do.")
        more *= 2
    caveat = "More GPUs alone would not do. " if machine.gpu else ""
    return UserError(f"{finding} {caveat}Use a smaller model or --seq-length, or fewer fixed layout flags.")
