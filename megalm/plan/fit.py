"""Whether a job's own layout fits in its GPUs, for `megalm submit`."""

from megalm.config.flags import flag_values
from megalm.config.validation import resolve_settings
from megalm.metrics.devices import Gpu
from megalm.plan.candidate import Problem
from megalm.plan.machine import GIB, machine_of
from megalm.plan.problem import find_model
from megalm.plan.search import smallest
from megalm.plan.tasks import with_task
from megalm.training.run import Recipe, SettingsT


def memory_warning(settings: SettingsT, recipe: Recipe[SettingsT], gpu: Gpu, world: int, per_node: int) -> str | None:
    config, seq_length, _ = find_model(settings, recipe)
    resolved = resolve_settings(settings, config, seq_length, world, on_gpu=True)
    flags = resolved.training
    machine = machine_of(gpu, 2 if flags.fp16 or flags.uses_bf16(True, gpu.bf16) else 4, per_node)
    problem = Problem(resolved, frozenset(flag_values(resolved)), config, seq_length, machine)
    found = smallest(with_task(problem, recipe.name), world)
    if found is None or found[1].total <= machine.room:
        return None
    rows = "" if recipe.name == "pretrain" else " on rows of --seq-length tokens"
    return (
        f"{recipe.name} needs about {found[1].total / GIB:.0f} GiB on each GPU{rows}, and one {gpu.name} has "
        f"{machine.room / GIB:.0f} free for tensors. `megalm plan` finds a layout that fits."
    )
