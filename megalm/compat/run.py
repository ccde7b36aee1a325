"""Runs another trainer's command line as a megalm command, reading its launcher's settings and using its folders."""

import itertools
import math
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from megalm.checkpoint.hf.publish import linked_files
from megalm.checkpoint.lock import RESTART_COUNTS, Lease
from megalm.cli import main as cli
from megalm.cli.parser import parse
from megalm.compat.table import Call, Program, Values, read
from megalm.config.deepspeed import apply_deepspeed_config
from megalm.config.flags import as_yaml, flag_name, flag_values, words_of
from megalm.config.settings import Settings
from megalm.distributed.environ import temporary_environ
from megalm.errors import UserError
from megalm.hub import CACHE_VARIABLE
from megalm.launch.environment import launcher_nodes, launcher_ranks
from megalm.launch.start import fail_together

# FSDP's sharding strategies, in the order of torch's numeric codes, which start at 1.
FSDP_STAGES = {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2, "NO_SHARD": 0, "HYBRID_SHARD": 3, "HYBRID_SHARD_ZERO2": 2}
ZERO_GROUP_FLAGS = {"zero_group_size", "num_distributed_optimizer_instances"}
PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}
CHECKPOINTS, EXPORT, METRICS = "checkpoints", "huggingface", "metrics.jsonl"
NEVER = 10**9  # As an interval this means only at the end, and as a number of batches it means all of them.
MOVED = "compat/moved-aside"  # The rendezvous store's key that says that rank 0 has moved an earlier run aside.
MODELS = ("init_from", "model_config", "reward_model")


def global_batch(call: Call, each: int, sharing: int = 1) -> int:
    """The upstream trainer's global batch size, in which each group of `sharing` ranks takes `each` samples."""
    if "global_batch_size" in call.native:
        return int(call.native["global_batch_size"])
    ranks, layout = launcher_ranks(), {"cp": sharing} | call.native
    world = ranks.world if ranks else math.prod(layout.get(axis, 1) for axis in ("dp", "tp", "pp", "cp"))
    if each * world % sharing:
        raise UserError(f"{world} ranks cannot share rows in groups of {sharing}. Start a multiple of {sharing}.")
    return each * world // sharing


def fsdp_values(call: Call, strategy: str | None = None) -> Values:
    """The ZeRO stage and group size for a strategy's name, or else for FSDP_SHARDING_STRATEGY."""
    typed = (strategy or os.environ.get("FSDP_SHARDING_STRATEGY") or "FULL_SHARD").upper().strip("_")
    name = {str(code): name for code, name in enumerate(FSDP_STAGES, 1)}.get(typed, typed)
    if name not in FSDP_STAGES:
        raise UserError(f"FSDP_SHARDING_STRATEGY cannot be {typed!r}. Use 1 to 5, or {', '.join(FSDP_STAGES)}.")
    overridden = call.native.get("zero_stage") == 0 or call.native.keys() & ZERO_GROUP_FLAGS
    hybrid = name.startswith("HYBRID") and not overridden
    return {"zero_stage": FSDP_STAGES[name], "zero_group_size": _node_group(call, name) if hybrid else None}


def _node_group(call: Call, strategy: str) -> int | None:
    """The size of the largest ZeRO groups that each stay inside a node. None if one node holds all of DP x CP."""
    ranks, nodes = launcher_ranks(), launcher_nodes()
    if ranks is None:
        return None
    if nodes is None or ranks.world % nodes:
        cause = f"{nodes} nodes cannot have equal shares of them" if nodes else "the launcher does not count its nodes"
        call.notes.append(f"FSDP's {strategy} shards over all ranks, since {cause}. Give --zero-group-size")
        return None
    tp, pp = (call.native.get(axis, 1) for axis in ("tp", "pp"))
    replicas = ranks.world // (tp * pp)
    size = math.gcd(max(1, ranks.world // nodes // tp), replicas)
    return size if size < replicas else None


def accelerate_values(call: Call) -> Values:
    """The megalm flags for the accelerate configuration, which `accelerate launch` passes as variables."""
    precision = _variable("MIXED_PRECISION") or "no"
    if precision not in PRECISIONS:
        raise UserError(f"accelerate's mixed_precision cannot be {precision}. Use {', '.join(PRECISIONS)}.")
    values: Values = {PRECISIONS[precision]: True, "clip_grad": 0}
    if _variable("USE_FSDP") == "true":
        return values | fsdp_values(call)
    if _variable("USE_DEEPSPEED") != "true":
        return values
    return values | {
        "deepspeed": True,
        "deepspeed_config": _variable("DEEPSPEED_CONFIG_FILE"),
        "zero_stage": _variable("DEEPSPEED_ZERO_STAGE") or 2,
        "clip_grad": _variable("GRADIENT_CLIPPING") or 0,
        "offload_optimizer": _offloads("OPTIMIZER"),
        "offload_parameters": _offloads("PARAM"),
    }


def _variable(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}", "")
    return None if value.lower() in ("", "none", "auto") else value


def _offloads(part: str) -> bool:
    device = _variable(f"DEEPSPEED_OFFLOAD_{part}_DEVICE")
    if device not in (None, "cpu"):
        raise UserError(f"accelerate's offload_{part.lower()}_device cannot be {device}. Use cpu or none.")
    return device == "cpu"


def outputs_in(call: Call, folder: str) -> Values:
    save = call.native.get("save") or os.path.join(folder, CHECKPOINTS)
    places = {"save": save, "export_to": os.path.join(save, EXPORT), "export_links": folder}
    return places | {"metrics_file": os.path.join(folder, METRICS)}


def run_in(name: str) -> str:
    """The megalm run inside the output folder `name` if there is one, and otherwise `name` itself."""
    inside = os.path.join(name, CHECKPOINTS)
    return inside if os.path.isdir(inside) else name


def start_afresh(call: Call, values: Values) -> None:
    """Rank 0 moves an earlier run aside before the other ranks open the folder. A restarted job keeps its run."""
    if call.printing or any(os.environ.get(name, "0") not in ("", "0") for name in RESTART_COUNTS):
        return
    ranks = launcher_ranks()
    if ranks is None or ranks.rank == 0:
        _move_aside(call, values | call.native)
    if ranks:
        from megalm.launch.external import check_in

        store = check_in(ranks).connection(timedelta(minutes=call.native.get("distributed_timeout_minutes", 30)))
        if ranks.rank == 0:
            store.set(MOVED, "")
        while not store.check([MOVED]):
            time.sleep(0.1)


def _move_aside(call: Call, values: Values) -> None:
    folder, save = Path(values["export_links"]), Path(values["save"])
    old = [*linked_files(folder), save, Path(values["metrics_file"])]
    if values.get("tensorboard_dir"):
        old += Path(values["tensorboard_dir"]).glob("events.out.tfevents.*.megalm")
    old = [path for path in old if path.exists()]
    if not old:
        return
    for name in filter(None, map(values.get, ("init_from", "model_config", "tokenizer_model", "load"))):
        if Path(name).resolve() == folder.resolve() or Path(name).resolve().is_relative_to(save.resolve()):
            raise UserError(f"--overwrite_output_dir would move this run's input {name}. Use another --output_dir.")
    if folder.resolve().is_relative_to(save.resolve()):
        raise UserError(f"--overwrite_output_dir cannot move --save {save} into itself. Drop one of them.")
    if save.exists():
        Lease(save).release()  # Refuses while another job is writing there.
    aside = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
    aside.mkdir(parents=True)
    for path in old:
        shutil.move(path, aside / path.name)
    call.notes.append(f"--overwrite_output_dir moved the earlier run to {aside}")


def run(program: Program) -> NoReturn:
    cli.begin_training(sys.argv[1:])
    sys.exit(main(program, sys.argv[1:]))


def main(program: Program, words: Sequence[str]) -> int:
    return cli.exit_status(lambda: _translate_and_run(program, words))


def _translate_and_run(program: Program, words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(_help(program))
        return 0
    call, values = fail_together(translate, program, words)
    ranks = launcher_ranks()
    first = ranks is None or ranks.rank == 0
    for note in call.notes if first else ():
        print(textwrap.indent(f"note: {note}.", "# " if call.printing else ""), flush=True)
    if not call.printing or all(os.path.exists(values[name]) for name in MODELS if name in values):
        with temporary_environ(_cache_variables(call)):
            return cli.dispatch([program.command, *words_of(values)])
    # The model would have to be downloaded, or is an earlier stage's that has yet to run.
    settings = fail_together(settings_of, call, values)
    if first:
        print(as_yaml(flag_values(settings) | {"print_config": None}), end="")
    return 0


def translate(program: Program, words: Sequence[str]) -> tuple[Call, Values]:
    call = read(program, words)
    with temporary_environ(_cache_variables(call)):
        return call, call.values()


def _cache_variables(call: Call) -> dict[str, str]:
    """--cache_dir, as a variable, so that the ranks also find the hub's models there."""
    return (
        {CACHE_VARIABLE: os.path.abspath(os.path.expanduser(call["cache_dir"]))} if call.given.get("cache_dir") else {}
    )


def settings_of(call: Call, values: Values) -> Settings:
    """The command's settings, as far as they can be resolved without opening the model."""
    settings: Settings = parse(call.program.settings, words_of(values), call.program.command, "")
    layout, ranks = settings.layout, launcher_ranks()
    dp = layout.dp or (
        max(1, ranks.world // (layout.tp * layout.pp * layout.cp)) if ranks else layout.dp_without_launcher
    )
    return apply_deepspeed_config(settings, dp)


def _help(program: Program) -> str:
    lines = [f"usage: python -m megalm.compat.{program.name} [FLAGS]", "", program.about or "", ""]
    for name, option in program.options.items():
        value = "" if option.kind is bool else " " + ("|".join(option.choices) or option.kind.__name__.upper())
        default = "" if option.default in (None, False, ()) else f" (default: {option.default})"
        ours = f" = {flag_name(option.to)}" if option.to and flag_name(option.to) != f"--{name}" else ""
        lines.append(f"  --{name}{value}{'...' if option.many else ''}{ours}{default}")
    closing = f"The flags of `megalm {program.command}` may follow. --print-config gives the run in those flags."
    return "\n".join([*lines, "", closing])
