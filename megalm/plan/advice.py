"""Formats the planner's output: a table, JSON records, or the error that explains why no layout fits."""

import shlex
from collections.abc import Mapping
from typing import Any

from megalm.config.flags import flag_name
from megalm.errors import UserError
from megalm.models.spec import parameter_count
from megalm.plan.candidate import Problem
from megalm.plan.machine import GIB
from megalm.plan.phases import Step, utilisation
from megalm.plan.search import Plan, first_refusal, smallest
from megalm.training.progress import run_end

MAX_GPUS = 1 << 17
PARTS = ("weights", "gradients", "optimizer", "activations")


def words_of(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag_name(name), *map(str, value)] if value else []
        else:
            words += [f"{flag_name(name)}={value}"] if str(value).startswith("-") else [flag_name(name), str(value)]
    return words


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
        "mfu": utilisation(plan.candidate, plan.step_time),
        "days": steps * plan.step_time / 86400 if steps else None,
        **({"phases": phases} if phases else {}),
    }


def table_of(plans: list[Plan], given: Mapping[str, Any]) -> str:
    problem, world = plans[0].candidate.problem, plans[0].candidate.layout.world
    machine, records = problem.machine, [record_of(plan, given) for plan in plans]
    unit, scale = ("GiB", GIB) if plans[0].memory.total >= GIB else ("MiB", 1 << 20)
    rows = [["TP", "PP", "CP", "DP", "ZeRO", "micro", "recompute", "schedule", *PARTS, unit, "step s", "MFU", "days"]]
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
