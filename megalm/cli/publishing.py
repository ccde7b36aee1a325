"""`--push-to-hub`. It comes after the ranks have parted, so that none of them waits for the upload."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megalm.checkpoint.publish import check_publishing, upload, warning_for
from megalm.checkpoint.steps import peek
from megalm.config.export import export_folder
from megalm.engine.finished import exported_from, is_finished
from megalm.engine.job import Run
from megalm.launch.environment import launcher_ranks
from megalm.outputs import atomic_write

UPLOAD_NOTE, UPLOAD_VERSION = "uploaded.json", 1


def check_push(job: Run) -> None:
    check_publishing(job.settings.reports, exports=export_folder(job.settings) is not None)


def push_if_finished(job: Run) -> None:
    """Uploads each export once. A failure is only a warning, and running the command again tries again."""
    flags, save, folder, ranks = (
        job.settings.reports,
        job.settings.saving.save,
        export_folder(job.settings),
        launcher_ranks(),
    )
    if not (flags.push_to_hub and save and folder) or (ranks and ranks.rank):
        return
    newest = peek(Path(save))
    if newest is None or not is_finished(replace(job, resume=save, step=newest.step or 0)):
        return
    note = json.dumps({"version": UPLOAD_VERSION, "repo": flags.push_to_hub, "source": exported_from(folder)}).encode()
    with suppress(OSError):
        if Path(save, UPLOAD_NOTE).read_bytes() == note:
            return
    try:
        print(f"uploaded {folder} to {upload(folder, flags.push_to_hub, flags.hub_public)}")
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        print(warning_for(error, folder, flags.push_to_hub))
        return
    with suppress(OSError), atomic_write(Path(save, UPLOAD_NOTE)) as aside:
        aside.write_bytes(note)
