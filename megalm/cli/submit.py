"""`megalm submit`."""

import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from importlib import import_module
from io import StringIO
from pathlib import Path

from megalm.checkpoint.hf.publish import check_publishing
from megalm.cli.main import COMMANDS, training_commands
from megalm.cli.plan import TASKS
from megalm.cli.task import training_flags, training_settings
from megalm.config.flags import flag_values
from megalm.config.settings import Settings, SpeedFlags
from megalm.errors import UserError
from megalm.launch.slurm import sbatch
from megalm.launch.slurm.options import Stage, count, seeds_of, stages_of
from megalm.launch.slurm.sbatch import SEED, per_seed, with_flags
from megalm.metrics.devices import Gpu, known_gpus
from megalm.plan.fit import memory_warning
from megalm.plan.machine import find_gpu
from megalm.training.ownership import check_task
from megalm.training.start import find_start

USUAL_GPU = "H100"
USAGE = """usage: megalm submit --nodes N --gpus-per-node G [SLURM OPTIONS] [TASK] FLAGS [--then TASK FLAGS]...

Checks a run's flags, writes an sbatch file here, and submits it. TASK is any training command, such as sft; the
default is pretrain. Near its time limit or when pre-empted, a job with --save saves, requeues and resumes.

  --nodes N            the number of nodes (default: 1)
  --gpus-per-node G    the GPUs on each node, with one rank for each; on CPUs, use --ntasks-per-node
  --seeds N [N ...]    a job array with a run and separate outputs for each seed; {seed} in a flag is the seed
  --then TASK FLAGS    another job, which starts when the one before it has finished its run
  --warn-minutes N     how long before the time limit to save (default: 5)
  --setup LINE         a shell line to run first, such as 'module load cuda'; it may be repeated
  --device NAME        the GPU model, for the check of memory (default: from Slurm's options, or else H100)
  --dry-run            print the file, and submit nothing

sbatch's options pass through: --time, --partition, --account, --cpus-per-task and so on. Write one that only your
site has as --name=value, before TASK."""


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(USAGE)
        return 0
    stages = stages_of(words, training_commands())
    seeds = seeds_of(stages[0].options)
    moved: dict[str, str] = {}
    earlier_outputs: list[str] = []
    scripts = []
    for stage in stages:
        if seeds:
            stage = _seeded(stage, moved)
        elif any(SEED in word for word in stage.words):
            raise UserError(f"{SEED} in a flag needs --seeds, as in --seeds 1 2 3.")
        first_words = [word.replace(SEED, str(seeds[0])) for word in stage.words] if seeds else stage.words
        settings, demo = training_settings(stage.task, COMMANDS[stage.task].module, first_words)
        tasks = _tasks_per_node(stage, settings)
        warnings = _check(stage, settings, demo, tasks, earlier_outputs)
        outputs = [path for path in (settings.saving.save, settings.export.export_to) if path]
        if taken := set(map(os.path.abspath, outputs)) & set(map(os.path.abspath, earlier_outputs)):
            raise UserError(f"two stages write to {min(taken)}. Give each its own --save and --export-to.")
        earlier_outputs += outputs
        scripts.append((stage.task, sbatch.script(stage, tasks, seeds, saves=bool(settings.saving.save))))
        if not settings.saving.save:
            warnings.append(f"warning: {stage.task} has no --save, so it cannot resume after its time limit.")
        elif not (settings.saving.save_interval or settings.training.skip_train):
            warnings.append(
                f"warning: {stage.task} has no --save-interval, so a failed node would cost the job's work."
            )
        for warning in warnings:
            print(warning, file=sys.stderr)
    if not any("dry-run" in stage.options for stage in stages):
        sbatch.submit_chain(scripts, array=bool(seeds))
        return 0
    between = f"\n# Then, with {' '.join(sbatch.waiting_for('JOB', bool(seeds)))}:\n"
    print(between.join(text for _, text in scripts), end="")
    return 0


def _seeded(stage: Stage, moved: dict[str, str]) -> Stage:
    """The stage with separate outputs for each seed. `moved` collects where each output folder went."""
    if any(word.partition("=")[0] == "--seed" for word in stage.words):
        raise UserError("--seeds sets each task's --seed. Drop one of them.")
    with redirect_stderr(StringIO()):  # The flags are parsed again for the checks, which prints their notes.
        given = training_flags(stage.task, COMMANDS[stage.task].module, stage.words, as_text=True)
    if given.get("profile"):
        given.setdefault("profile_dir", SpeedFlags.profile_dir)
    lists = {name: value if isinstance(value, list | tuple) else [value] for name, value in given.items()}
    single = {name.replace("_", "-"): str(values[0]) for name, values in lists.items() if len(values) == 1}
    return replace(stage, words=tuple(with_flags(stage.words, per_seed(single, moved))))


def _gpus_per_node(stage: Stage) -> int:
    gres = re.search(r"\bgpu(?::[A-Za-z][^:,]*)?:(\d+)", str(stage.options.get("gres", "")))
    return count(stage.options, "gpus-per-node", 0, least=0) or (int(gres[1]) if gres else 0)


def _tasks_per_node(stage: Stage, settings: Settings) -> int:
    layout = settings.layout
    nodes, gpus = count(stage.options, "nodes", 1), _gpus_per_node(stage)
    replica = layout.tp * layout.pp * layout.cp
    tasks = count(stage.options, "ntasks-per-node", gpus or math.ceil(replica * layout.dp_without_launcher / nodes))
    if 0 < gpus < tasks and not settings.training.cpu:
        raise UserError(f"--ntasks-per-node {tasks} is more than --gpus-per-node {gpus}. Drop the first.")
    ranks = f"{nodes} nodes x {tasks} ranks"
    if nodes * tasks % replica:
        raise UserError(f"{ranks} is not a multiple of --tp x --pp x --cp, which is {replica}. Change either.")
    if layout.dp and replica * layout.dp != nodes * tasks:
        raise UserError(f"{ranks} make {nodes * tasks // replica} replicas, not --dp {layout.dp}. Drop --dp.")
    if nodes > 1 and tasks % layout.tp:
        print(f"warning: with {tasks} ranks on a node, groups of --tp {layout.tp} span nodes.", file=sys.stderr)
    return tasks


def _check(stage: Stage, settings: Settings, demo: bool, per_node: int, earlier_outputs: Sequence[str]) -> list[str]:
    """Refuses now what the job would refuse after its wait, as far as its inputs exist yet. Returns warnings."""
    world, gpu = count(stage.options, "nodes", 1) * per_node, _gpu_of(stage, settings)
    check_publishing(settings.reports, exports=settings.export.export_to is not None)
    dependent = "dependency" in stage.options  # The job that it waits for may write any input, the data included.

    def unwritten(path: str | None) -> bool:
        if not path:
            return False
        inside = any(Path(os.path.abspath(path)).is_relative_to(os.path.abspath(out)) for out in earlier_outputs)
        return inside or (dependent and not os.path.exists(path))

    if unwritten(settings.start.init_from) or unwritten(settings.saving.load):
        return []
    recipe = import_module(f"{COMMANDS[stage.task].module}.data").RECIPE
    start = find_start(settings)
    check_task(settings, start, recipe.name)
    recipe.outline(settings, start, world)
    if demo or dependent or unwritten(settings.tokenizer.tokenizer_model):
        return []
    warnings = recipe.check_data(settings, world)
    inputs_exist = not unwritten(flag_values(settings).get("reward_model"))
    if (
        gpu
        and stage.task in TASKS
        and inputs_exist
        and (warning := memory_warning(settings, recipe, gpu, world, per_node))
    ):
        other = "" if "device" in stage.options else " If the GPUs are of another model, name it in --device."
        warnings.append(f"warning: {warning}{other}")
    return warnings


def _gpu_of(stage: Stage, settings: Settings) -> Gpu | None:
    """The job's GPU model, as far as its options tell. None if it trains on CPUs."""
    if name := stage.options.get("device"):
        return find_gpu(name)
    if settings.training.cpu or not _gpus_per_node(stage):
        return None
    words = " ".join(str(stage.options.get(name)) for name in ("gpus-per-node", "gres", "constraint", "partition"))
    named = [gpu for gpu in known_gpus() if gpu.name.lower() in words.lower().replace("_", "-")]
    return max(named, key=lambda gpu: len(gpu.name)) if named else find_gpu(USUAL_GPU)
