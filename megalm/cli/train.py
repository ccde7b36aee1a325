"""What the training commands share: printing the settings, and starting the ranks."""

import importlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megalm.checkpoint.hf.publish import check_publishing, exported_from, upload, warning_for
from megalm.checkpoint.run_folder import peek
from megalm.cli.parser import as_yaml
from megalm.config.flags import flag_values, with_flags_set
from megalm.config.settings import export_folder
from megalm.files import atomic_write
from megalm.launch.devices import Devices, choose_device
from megalm.launch.environment import launcher_ranks
from megalm.launch.start import fail_together, launch
from megalm.models.spec import balanced_layers
from megalm.tasks.finetune.config import FinetuneSettings
from megalm.tasks.finetune.data import Recipe, outline, prepare
from megalm.training.finished import is_finished
from megalm.training.run import Run
from megalm.training.start import find_start


def launcher_world() -> int | None:
    ranks = launcher_ranks()
    return ranks.world if ranks else None


def print_config(job: Run) -> int:
    """Defaults that follow from the layout are left out where they say nothing, so the file suits other layouts."""
    config, layout = job.config, job.settings.layout
    model = {
        name: getattr(config, name, None) if value is None else value
        for name, value in flag_values(job.settings.model).items()
    }
    model |= {
        "vocab_size": config.vocab_size if config.vocab_size > 1 else None,
        "rotary_base": config.rotary_base if config.rotary_percent else None,
        "rotary_scaling": job.settings.model.rotary_scaling,
        "hidden_dropout": config.hidden_dropout if config.hidden_dropout == config.embedding_dropout else None,
        "untie_embeddings_and_output_weights": not config.tied,
    }
    balanced = balanced_layers(config, job.seq_length, len(layout.pipeline_layers))
    plain = {"dp": (1, None), "pipeline_chunks": (1, None), "pipeline_layers": (balanced, ())}
    plain["zero_stage"] = (0 if layout.dp * layout.cp == 1 else -1, None)
    unset = {name: blank for name, (value, blank) in plain.items() if getattr(layout, name) == value}
    ranks = launcher_ranks()
    if ranks is None or ranks.rank == 0:
        print(as_yaml(with_flags_set(job.settings, **model, **unset, print_config=None)), end="")
    return 0


def finetune(recipe: Recipe, settings: FinetuneSettings) -> int:
    """The whole of a command that trains on rows, once its flags are parsed."""
    if settings.run.print_config:
        return print_config(fail_together(lambda: outline(recipe, settings, find_start(settings), launcher_world())))
    return start(fail_together(prepare, recipe, settings, launcher_world()), recipe.task)


def start(job: Run, task: str, demo: bool = False) -> int:
    """`task` is `module:class`, and is imported on the ranks: the launcher never loads torch."""
    fail_together(check_push, job)
    job, devices = fail_together(placed, job, demo)
    if is_finished(job):
        if (ranks := launcher_ranks()) is None or ranks.rank == 0:
            print(f"the run is finished at step {job.step}; to go on, make it longer")
    else:
        minutes = job.settings.layout.distributed_timeout_minutes
        if status := launch(job.layout.world, devices, minutes, _train, job, task, tp=job.layout.tp):
            return status
    push_if_finished(job)
    return 0


def placed(job: Run, demo: bool = False) -> tuple[Run, Devices]:
    """Chooses the devices, and with them the default precision."""
    ranks, run = launcher_ranks(), job.settings.run
    local_ranks = ranks.local_world if ranks else job.layout.world
    devices = choose_device(run.cpu, local_ranks, demo, job.settings.layout.distributed_backend)
    settings = with_flags_set(job.settings, bf16=run.uses_bf16(devices.kind == "cuda", devices.bf16))
    return replace(job, settings=settings, notices=(*devices.notices, *job.notices)), devices


def _train(device: Any, job: Run, task: str) -> None:
    from megalm.training.trainer import train

    module, name = task.split(":")
    train(device, job, getattr(importlib.import_module(module), name))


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
