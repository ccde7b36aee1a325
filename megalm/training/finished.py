"""finished.json, which lets a rerun of a finished run exit without starting its ranks. Needs no torch."""

import json
from pathlib import Path
from typing import Any

from megalm.checkpoint.format import open_step
from megalm.checkpoint.hf.publish import exported_from
from megalm.checkpoint.run_folder import FINISHED, how_to_go_on, is_step, saves_in, step_folder
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.tensor_files import Damaged, read_json_or_empty
from megalm.config.flags import flag_values
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.training.run import Run

VERSION = 1


def mark_finished(run: Run, step: int, result: ModelSource) -> None:
    note = _note_of(run, step) | {"result": {"step": result.step, "identity": result.identity}}
    path = Path(run.settings.saving.save or "", FINISHED)
    try:
        with atomic_write(path) as temporary:
            temporary.write_text(json.dumps(note, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. {how_to_go_on(path.parent, error)}") from None


def is_finished(run: Run) -> bool:
    """Whether this very command has already run to its end, and its export is still there. Reads no tensors."""
    save, out = run.settings.saving.save, run.settings.export.folder
    links = run.settings.export.links
    if not save or run.resume != save or (links and not (links / "config.json").exists()):
        return False
    note = read_json_or_empty(Path(save, FINISHED))
    result = note.pop("result", {})
    return note == _note_of(run, run.step) and (out is None or exported_from(out).get("identity") == result["identity"])


def has_ended(run: Run) -> bool:
    """Whether the run finished at the length that its flags ask for. Unlike `is_finished`, this needs no data."""
    save, flags = run.settings.saving.save, flag_values(run.settings)
    note = read_json_or_empty(Path(save, FINISHED)) if save and not flags["skip_train"] else {}
    lengths = filter(flags.get, ("train_iters", "train_samples", "epochs"))
    at_its_end = (note.get("run"), note.get("step")) == (run.id, run.step)
    return at_its_end and all(note["settings"].get(name) == flags[name] for name in lengths)


def result_is_intact(run: Run, rank: int = 0, ranks: int = 1) -> bool:
    """Verifies this rank's share of the checksums of a finished run's last checkpoint, and of its best one."""
    save = Path(run.settings.saving.save or "")
    try:
        last = open_step(dict(saves_in(save))[run.step])
        best_step = read_json_or_empty(save / FINISHED)["result"]["step"]
        last.verify(rank, ranks)
        if best_step != run.step and is_step(best := step_folder(save, best_step)):
            open_step(best).verify(rank, ranks)
    except Damaged:
        return False
    return True


def finished_message(step: int) -> str:
    return f"the run is finished at step {step}; to go on, make it longer"


def _note_of(run: Run, step: int) -> dict[str, Any]:
    # Launch scripts name DeepSpeed's file after the Slurm job, and its values are among the other settings.
    ignored = ("overwrite", "deepspeed_config")
    settings = {name: value for name, value in flag_values(run.settings).items() if name not in ignored}
    return {"version": VERSION, "run": run.id, "step": step, "settings": json.loads(json.dumps(settings))}
