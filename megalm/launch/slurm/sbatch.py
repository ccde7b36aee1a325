"""Writes sbatch files, with separate outputs for each seed of an array, and submits them."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.launch.slurm.options import OURS, Options, Stage, count, minutes_of
from megalm.launch.slurm.requeue import GRACE_SECONDS, TORCHRUN_GRACE
from megalm.models.families import VARIABLE as FAMILIES
from megalm.plugins import caller

SEED = "{seed}"
FOLDER_FLAGS = ("export-links", "save", "export-to", "tensorboard-dir", "profile-dir", "samples-dir")
RUN_NAME_FLAGS = ("wandb-exp-name", "push-to-hub")


def per_seed(values: Mapping[str, str], moved: dict[str, str]) -> dict[str, str]:
    """The flags that must differ between seeds. `moved` maps each output folder so far to its per-seed folder."""
    changes = {"seed": SEED}
    for name in FOLDER_FLAGS:
        if name in values and SEED not in values[name] and _relocated(values[name], moved) is None:
            moved[values[name]] = os.path.join(values[name], f"seed-{SEED}")
    for name, value in values.items():
        takes_a_path = name in (*FOLDER_FLAGS, "load", "init-from") or name.endswith(("-model", "-config", "-file"))
        if SEED in value:
            changes[name] = value
        elif name in RUN_NAME_FLAGS:
            changes[name] = f"{value}-seed-{SEED}"
        elif takes_a_path and (relocated := _relocated(value, moved)):
            changes[name] = relocated
        elif name in ("metrics-file", "stop-file"):
            changes[name] = os.path.join(os.path.dirname(value), f"seed-{SEED}", os.path.basename(value))
    return changes


def with_flags(words: Sequence[str], changes: Mapping[str, str]) -> list[str]:
    """The command line with the flags in `changes`, which take one value each, replaced or added."""
    kept = []
    replaced = False
    for word in words:
        if word.startswith("--"):
            replaced = word[2:].partition("=")[0].replace("_", "-") in changes
        if not replaced:
            kept.append(word)
    return [*kept, *(word for name, value in changes.items() for word in (f"--{name}", value))]


def _relocated(path: str, moved: Mapping[str, str]) -> str | None:
    for old, new in moved.items():
        if Path(os.path.abspath(path)).is_relative_to(os.path.abspath(old)):
            return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))
    return None


WARN_MINUTES = 5
LINE_WIDTH = 100
REFUSED = {
    "ntasks": "Use --nodes with --gpus-per-node, or with --ntasks-per-node on CPUs.",
    "gpus": "Use --nodes with --gpus-per-node.",
    "ntasks-per-gpu": "There is one task for each GPU: use --gpus-per-node.",
    "wrap": "The command is megalm's.",
}


def script(stage: Stage, tasks_per_node: int, seeds: Sequence[int], saves: bool) -> str:
    options = _directives(stage, tasks_per_node, len(seeds), saves)
    megalm = f"{shlex.quote(sys.executable)} -m megalm"
    srun = "srun --kill-on-bad-exit"
    if "export" in options:  # srun would inherit the job's --export=NONE.
        srun += " --export=ALL"
    if "cpus-per-task" in options:  # In some versions of Slurm, srun does not inherit it from the job.
        srun += f" --cpus-per-task={count(options, 'cpus-per-task', 1)}"
    command = [f"exec {megalm} requeue {srun}", f"{megalm} {stage.task}", *shell_lines(stage.words, bool(seeds))]
    values = {name: "" if value is None else f"={_sbatch_quote(value)}" for name, value in options.items()}
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{name}{value}" for name, value in values.items()),
        # `module` and `conda activate` read variables that may be unset.
        *(["set -e", setup, "set -u"] if (setup := stage.options.get("setup")) else ["set -eu"]),
        *([f"export {FAMILIES}={shlex.quote(os.environ[FAMILIES])}"] if FAMILIES in os.environ else []),
        f"export {TORCHRUN_GRACE}=${{{TORCHRUN_GRACE}:-{GRACE_SECONDS}}}",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *([f"seeds=({' '.join(map(str, seeds))})", "seed=${seeds[SLURM_ARRAY_TASK_ID]}"] if seeds else []),
        " \\\n    ".join(command),
    ]
    return "\n".join(lines) + "\n"


def _directives(stage: Stage, tasks_per_node: int, seeds: int, saves: bool) -> Options:
    given = {name: value for name, value in stage.options.items() if name not in OURS}
    for name in REFUSED.keys() & given.keys():
        raise UserError(f"megalm submit cannot take --{name}. {REFUSED[name]}")
    if count(given, "gpus-per-node", 1, least=0) == 0:
        del given["gpus-per-node"]
    options: Options = {"job-name": f"megalm-{stage.task}", "nodes": "1", "ntasks-per-node": str(tasks_per_node)}
    if seeds:
        options["array"] = f"0-{seeds - 1}"
    if saves and "signal" not in given:
        warning = count(stage.options, "warn-minutes", WARN_MINUTES)
        limit = minutes_of(given.get("time") or "0")
        if limit is not None and limit <= warning + 1:  # Slurm may send the warning a minute early.
            raise UserError(
                f"--time {given['time']} leaves no time to train before the warning, {warning} minutes from its end. "
                "Give a longer --time, or a shorter --warn-minutes."
            )
        options["signal"] = f"B:USR1@{60 * warning}"
    elif "warn-minutes" in stage.options:
        raise UserError("--warn-minutes needs --save, and cannot go with --signal. Drop it.")
    if not {"requeue", "no-requeue"} & given.keys():
        options["requeue" if saves else "no-requeue"] = None
    return options | {"open-mode": "append"} | given


def _sbatch_quote(value: str) -> str:
    """Quotes a value for an #SBATCH line. Unlike a shell, sbatch treats a backslash as an escape in any quotes."""
    if not value.isprintable():
        raise UserError(f"a Slurm option cannot hold a line break or another control character, as {value!r} does.")
    return value if shlex.quote(value) == value else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def shell_lines(words: Sequence[str], seeded: bool = False) -> list[str]:
    """The command line quoted for the shell, and wrapped so that each flag stays with its values."""
    flags: list[str] = []
    for word in words:
        parts = word.split(SEED) if seeded else [word]
        quoted = '"$seed"'.join(shlex.quote(part) if part or not word else "" for part in parts)
        if flags and not word.startswith("--"):
            flags[-1] += f" {quoted}"
        else:
            flags.append(quoted)
    lines: list[str] = []
    for flag in flags:
        if lines and len(lines[-1]) + len(flag) < LINE_WIDTH:
            lines[-1] += f" {flag}"
        else:
            lines.append(flag)
    return lines


def waiting_for(job: str, array: bool) -> list[str]:
    """The sbatch options that start a job after `job` succeeds, which it does only once its run has finished."""
    return [f"--dependency={'aftercorr' if array else 'afterok'}:{job}", "--kill-on-invalid-dep=yes"]


def submit_chain(scripts: Sequence[tuple[str, str]], array: bool) -> None:
    """Submits each task's script to start after the one before. If Slurm refuses one, none is left in the queue."""
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on the PATH. Run this on the cluster, or add --dry-run to see the file.")
    # A job inherits this environment, and outlives the temporary folder of a `megalm.run` that submits it.
    environment = {name: value for name, value in os.environ.items() if name != caller.VARIABLE}
    jobs: list[str] = []
    for task, text in scripts:
        # The file is named by its content's hash, so that it never replaces another job's script.
        content = text.encode(errors="surrogateescape")
        path = Path(f"megalm-{task}-{hashlib.sha256(content).hexdigest()[:8]}.sbatch")
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)
        command = ["sbatch", "--parsable", *(waiting_for(jobs[-1], array) if jobs else []), str(path)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
        job = done.stdout.strip().rpartition("\n")[2].partition(";")[0]
        if done.returncode and job.isdecimal():  # With --wait, sbatch ends as the job does.
            raise UserError(f"job {job} ({path}) ended with status {done.returncode}. See its log.")
        if done.returncode:
            if jobs:
                subprocess.run(["scancel", *jobs], check=False)
            cancelled = " The stages before it are cancelled." if jobs else ""
            raise UserError(f"Slurm refused {path} ({' '.join(done.stderr.split())}).{cancelled}")
        print(done.stderr, end="", file=sys.stderr)
        print(f"submitted {path} as job {job}" + (f", to follow job {jobs[-1]}" if jobs else ""))
        jobs.append(job)
