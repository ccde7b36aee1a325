"""The note that a run leaves when nothing is left to do, so that a rerun need not start its ranks. Needs no torch."""

import json
from pathlib import Path
from typing import Any

from megalm.checkpoint.hf.publish import exported_from, read_json_or_empty
from megalm.checkpoint.source import ModelSource
from megalm.config.flags import flag_values
from megalm.config.settings import export_folder
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.training.run import Run

NOTE, VERSION = "finished.json", 1


def mark_finished(job: Run, step: int, result: ModelSource) -> None:
    note = _request(job, step) | {"result": {"step": result.step, "identity": result.identity}}
    path = Path(job.settings.saving.save, NOTE)
    try:
        with atomic_write(path) as aside:
            aside.write_text(json.dumps(note, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. The run's checkpoints are whole.") from None


def is_finished(job: Run) -> bool:
    """Whether this very command has already run to its end, and its export is still there."""
    save, out = job.settings.saving.save, export_folder(job.settings)
    links = export_folder(job.settings, "export_links")
    if not save or job.resume != save or (links and not (links / "config.json").exists()):
        return False
    note = read_json_or_empty(Path(save, NOTE))
    result = note.pop("result", {})
    return note == _request(job, job.step) and (out is None or exported_from(out).get("identity") == result["identity"])


def _request(job: Run, step: int) -> dict[str, Any]:
    # Launch scripts name DeepSpeed's file after the job; what it says is among the other settings by now.
    passing = ("overwrite", "deepspeed_config")
    settings = {name: value for name, value in flag_values(job.settings).items() if name not in passing}
    return {"version": VERSION, "run": job.run, "step": step, "settings": json.loads(json.dumps(settings))}
