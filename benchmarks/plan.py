"""The planner beside real runs on this machine: the layouts of a two-rank plan, with their memory and step time."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.plan_probe import probe, run_of
from megalm.cli.parser import parse
from megalm.cli.plan import given_values
from megalm.config.flags import with_flags_set, words_of
from megalm.launch.devices import Devices
from megalm.launch.start import launch
from megalm.plan.candidate import Problem
from megalm.plan.config import PlanSettings
from megalm.plan.problem import find_machine, find_model
from megalm.plan.search import best_plans

MODEL = (
    "--arch llama --num-layers 4 --hidden-size 256 --num-attention-heads 8 --num-query-groups 4 --vocab-size 4096 "
    "--seq-length 256 --global-batch-size 8 --cpu"
)
RANKS, ROUNDS, MIB = 2, 5, 1 << 20
# Beside the planner's own list, the best that it finds with each of these fixed.
FIXED = (
    "--tp 2 --sequence-parallel",
    "--dp 2 --micro-batch-size 1",
    "--dp 2 --zero-stage 0",
    "--dp 2 --zero-stage 1",
    "--dp 2 --zero-stage 2",
    "--dp 2 --zero-stage 3",
    "--dp 2 --checkpoint-activations",
    "--dp 2 --recompute-granularity selective",
)


def plans() -> list[tuple[list[str], float, float]]:
    """Flags, bytes and seconds. The planner's first choice comes first."""
    settings = parse(PlanSettings, f"{MODEL} --gpus {RANKS}".split(), "plan", "")
    (config, length, _), (machine, _) = find_model(settings), find_machine(settings.plan, settings.training)
    problem, found = Problem(settings, frozenset(), config, length, machine), {}
    for fixed in ("", *FIXED):
        given = given_values(fixed.split())
        narrowed = replace(problem, settings=with_flags_set(settings, **given), given=frozenset(given))
        for plan in best_plans(narrowed, RANKS, 1 if fixed else 8):
            words = words_of(given | plan.candidate.choices())
            found.setdefault(replace(plan.candidate, problem=None), (words, plan.memory.total, plan.step_time))
    return list(found.values())


def run() -> str:
    planned = plans()
    runs = [run_of([*MODEL.split(), *words]) for words, _, _ in planned]
    with tempfile.TemporaryDirectory(prefix="megalm-bench-") as folder:
        path = Path(folder, "measured.json")
        if launch(RANKS, Devices("cpu"), 5.0, probe, runs, ROUNDS, path):
            raise RuntimeError("the ranks failed")
        peaks, times = json.loads(path.read_text())
    lines = [
        f"`{MODEL}` on {RANKS} ranks; the median of {ROUNDS} steps.\n",
        "| Layout | Predicted MiB | Measured MiB | Error | Predicted s | Measured s | Error |",
        "|---" + "|--:" * 6 + "|",
    ]
    for (words, memory, seconds), peak, time in zip(planned, peaks, times, strict=True):
        layout = " ".join(words)
        for axis in ("tp", "pp", "cp", "dp"):
            layout = layout.replace(f"--{axis} 1", "")
        lines.append(
            f"| `{' '.join(layout.split())}` | {memory / MIB:.1f} | {peak / MIB:.1f} | {memory / peak - 1:+.1%} "
            f"| {seconds:.3f} | {time:.3f} | {seconds / time - 1:+.0%} |"
        )
    worst = max(abs(memory / peak - 1) for (_, memory, _), peak in zip(planned, peaks, strict=True))
    lines.append(
        f"\nOver {len(runs)} layouts, memory is within {worst:.1%}, and the planner's first choice (the first row) "
        f"takes {times[0] / min(times) - 1:.1%} longer than the fastest."
    )
    return "\n".join(lines)


if __name__ == "__main__":
    print(run())
