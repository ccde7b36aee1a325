"""`megalm submit`."""

import importlib
import io
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from megalm.checkpoint.hf.publish import check_publishing
from megalm.cli.parser import parse
from megalm.config.flags import BOOLEANS, flags_of, non_default
from megalm.config.settings import LayoutFlags, ReportFlags
from megalm.errors import UserError
from megalm.launch.slurm import sbatch
from megalm.launch.slurm.options import Stage, count, seeds_of, stages_of
from megalm.launch.slurm.sbatch import SEED, per_seed, with_flags
from megalm.tasks.pretrain.config import PretrainSettings

USAGE = """usage: megalm submit --nodes N --gpus-per-node G [SLURM OPTIONS] [TASK] FLAGS [--then TASK FLAGS]...

Checks a run's flags, writes an sbatch file here, and submits it. TASK is pretrain (the default), sft, reward, rater or
ppo. Near its time limit or when pre-empted, a job with --save saves, requeues and resumes.

  --nodes N            (default: 1)
  --gpus-per-node G    with a rank for each; on CPUs, use --ntasks-per-node
  --seeds N [N ...]    an array with a task for each seed, and outputs of its own; {seed} in a flag is the seed
  --then TASK FLAGS    another job, which starts when the one before it has finished its run
  --warn-minutes N     how long before the time limit to save (default: 5)
  --dry-run            print the file, and submit nothing

sbatch's options pass through: --time, --partition, --account, --cpus-per-task and so on. Write one that only your
site has as --name=value, before TASK."""
UNWRITTEN = "./an earlier job writes this"


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(USAGE)
        return 0
    stages = stages_of(words)
    seeds = seeds_of(stages[0].options)
    moved: dict[str, str] = {}
    awaited: list[str] = []
    scripts = []
    for stage in stages:
        if seeds:
            stage = _seeded(stage, moved)
        elif any(SEED in word for word in stage.words):
            raise UserError(f"{SEED} in a flag needs --seeds, as in --seeds 1 2 3.")
        examples = [[word.replace(SEED, str(seed)) for word in stage.words] for seed in seeds] or [list(stage.words)]
        values = _values(examples[0])
        tasks = _tasks_per_node(stage, values)
        _check(stage, examples[0], count(stage.options, "nodes", 1) * tasks, awaited)
        outputs = [values[name] for name in ("save", "export-to") if name in values]
        if taken := set(map(os.path.abspath, outputs)) & set(map(os.path.abspath, awaited)):
            raise UserError(f"two stages write to {min(taken)}. Give each its own --save and --export-to.")
        awaited += outputs
        scripts.append((stage.task, sbatch.script(stage, tasks, seeds, saves="save" in values)))
        if "save" not in values:
            print(f"warning: {stage.task} has no --save, so it cannot resume after its time limit.", file=sys.stderr)
    if not any("dry-run" in stage.options for stage in stages):
        sbatch.submit_chain(scripts, array=bool(seeds))
        return 0
    between = f"\n# Then, with {' '.join(sbatch.waiting_for('JOB', bool(seeds)))}:\n"
    print(between.join(text for _, text in scripts), end="")
    return 0


def _seeded(stage: Stage, moved: dict[str, str]) -> Stage:
    if any(word.partition("=")[0] == "--seed" for word in stage.words):
        raise UserError("--seeds sets each task's --seed. Drop one of them.")
    values = _values(stage.words)
    if _is_on(values, "profile"):
        values.setdefault("profile-dir", "profile")
    return replace(stage, words=tuple(with_flags(stage.words, per_seed(values, moved))))


def _values(words: Sequence[str]) -> dict[str, str]:
    """The flags with at most one value, as text, whatever the task. The task's own parser judges them later."""
    import yaml

    lists: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            current = lists[_canonical(name)] = [value] if equals else []
        else:
            current.append(word)
    values = {name: (*texts, "true")[0] for name, texts in lists.items() if len(texts) < 2}
    try:
        entries = yaml.load(Path(values["config"]).read_bytes(), yaml.BaseLoader).items()
    except (KeyError, OSError, yaml.YAMLError, AttributeError):
        return values
    stored = {_canonical(key): text for key, text in entries if isinstance(text, str) and text not in ("", "null", "~")}
    return stored | values


def _canonical(name: str) -> str:
    name = name.lstrip("-").replace("_", "-")
    return next((flag.name for flag in flags_of(LayoutFlags) if name in flag.aliases), name)


def _is_on(values: Mapping[str, str], name: str) -> bool:
    return BOOLEANS.get(values.get(name, "").lower(), False) and f"no-{name}" not in values


def _size(values: Mapping[str, str], *axes: str) -> int:
    return math.prod(flag.read(values[flag.name]) for flag in flags_of(LayoutFlags) if flag.name in {*axes} & {*values})


def _tasks_per_node(stage: Stage, values: Mapping[str, str]) -> int:
    nodes, gpus = count(stage.options, "nodes", 1), count(stage.options, "gpus-per-node", 0, least=0)
    if not gpus and (gres := re.search(r"\bgpu(?::[A-Za-z][^:,]*)?:(\d+)", str(stage.options.get("gres", "")))):
        gpus = int(gres[1])
    tasks = count(stage.options, "ntasks-per-node", gpus or math.ceil(_size(values, "tp", "pp", "cp", "dp") / nodes))
    if 0 < gpus < tasks and not _is_on(values, "cpu"):
        raise UserError(f"--ntasks-per-node {tasks} is more than --gpus-per-node {gpus}. Drop the first.")
    replica, job = _size(values, "tp", "pp", "cp"), f"{nodes} nodes x {tasks} ranks"
    if nodes * tasks % replica:
        raise UserError(f"{job} is not a multiple of --tp x --pp x --cp, which is {replica}. Change either.")
    if "dp" in values and replica * _size(values, "dp") != nodes * tasks:
        raise UserError(f"{job} make {nodes * tasks // replica} replicas, not --dp {values['dp']}. Drop --dp.")
    if nodes > 1 and tasks % _size(values, "tp"):
        print(f"warning: with {tasks} ranks on a node, groups of --tp {values['tp']} span nodes.", file=sys.stderr)
    return tasks


def _check(stage: Stage, words: list[str], world: int, awaited: Sequence[str]) -> None:
    """Refuses now what the job would refuse after its wait in the queue."""
    values = _values(words)
    check_publishing(ReportFlags(push_to_hub=values.get("push-to-hub")), exports="export-to" in values)
    inputs = {name: path for name, path in values.items() if name in ("init-from", "load") or name.endswith("-model")}
    dependent = "dependency" in stage.options  # The job before may be what makes any input, the data included.
    unwritten = [n for n, path in inputs.items() if _inside(path, awaited) or (dependent and not os.path.exists(path))]
    words = with_flags(
        words, dict.fromkeys(unwritten, UNWRITTEN) | {"dp": str(world // _size(values, "tp", "pp", "cp"))}
    )
    try:
        with redirect_stdout(io.StringIO()):
            importlib.import_module(f"megalm.cli.{stage.task}").main([*words, "--print-config"])
        if stage.task == "pretrain" and not dependent:
            _check_data(words, world)
    except UserError as error:
        if UNWRITTEN not in str(error):  # Flags are read before folders, so they have passed if it got that far.
            raise


def _inside(path: str, folders: Sequence[str]) -> bool:
    return any(Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)) for folder in folders)


def _check_data(words: Sequence[str], world: int) -> None:
    from megalm.tasks.pretrain.data import prepare

    settings = parse(PretrainSettings, words, "pretrain", "")
    if (
        settings.data.data_path
        or settings.data.train_data_path
        or non_default(settings.model)
        or non_default(settings.start)
    ):
        prepare(settings, world)
