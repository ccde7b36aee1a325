"""Upstream's output folder: Hugging Face weights at its top, and megalm's run inside."""

import itertools
import os
import shutil
import time
from datetime import timedelta
from pathlib import Path

from megalm.checkpoint.lease import RESTART_COUNTS, Lease
from megalm.compat.table import Call, Values
from megalm.engine.links import linked_files
from megalm.errors import UserError
from megalm.launch.environment import launcher_ranks

CHECKPOINTS, EXPORT, METRICS = "checkpoints", "huggingface", "metrics.jsonl"
NEVER = 10**9  # As an interval, only at the end. As a number of batches, all of them.
MOVED = "compat/moved-aside"  # A key in the ranks' store.


def outputs_in(call: Call, folder: str) -> Values:
    save = call.native.get("save") or os.path.join(folder, CHECKPOINTS)
    places = {"save": save, "export_to": os.path.join(save, EXPORT), "export_links": folder}
    return places | {"metrics_file": os.path.join(folder, METRICS)}


def run_in(name: str) -> str:
    """The megalm run inside an output folder; any other name as it is."""
    inside = os.path.join(name, CHECKPOINTS)
    return inside if os.path.isdir(inside) else name


def start_afresh(call: Call, values: Values) -> None:
    """Moves an earlier run aside, on the first rank and before the others look. A restarted job keeps its own."""
    if call.printing or any(os.environ.get(name, "0") not in ("", "0") for name in RESTART_COUNTS):
        return
    ranks = launcher_ranks()
    if ranks is None or ranks.rank == 0:
        _move_aside(call, values | call.native)
    if ranks:
        from megalm.launch.given import check_in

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
