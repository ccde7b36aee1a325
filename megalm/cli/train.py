"""What the tasks' commands do once their flags are parsed: print the settings, or start the ranks and upload."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from megalm.checkpoint.hf.publish import check_publishing, exported_from, upload, warning_for
from megalm.checkpoint.run_folder import peek
from megalm.checkpoint.tensor_files import read_json_or_empty
from megalm.config.experts import expert_flag_values
from megalm.config.flags import as_yaml, flag_values
from megalm.config.lora import lora_flag_values
from megalm.config.model import implied_flags
from megalm.config.validation import check_backend
from megalm.files import atomic_write
from megalm.launch.devices import Devices, choose_device
from megalm.launch.environment import launcher_ranks
from megalm.launch.memory import check_host_memory, memory_advice
from megalm.launch.start import fail_together, launch
from megalm.models.spec import balanced_layers, model_spec, parameter_count, trained_parameter_count
from megalm.optim.optimizers import state_elements
from megalm.plugins.caller import metrics_file_for_caller
from megalm.plugins.load import check_exists
from megalm.training.finished import finished_message, is_finished, result_is_intact
from megalm.training.run import CallbackSpec, DataT, Recipe, Run, SettingsT
from megalm.training.start import find_start

if TYPE_CHECKING:
    import torch

UPLOAD_NOTE, UPLOAD_VERSION = "uploaded.json", 1


def launcher_world() -> int | None:
    ranks = launcher_ranks()
    return ranks.world if ranks else None


def print_config(recipe: Recipe[SettingsT, DataT], settings: SettingsT) -> int:
    """Prints the settings as YAML, without the values that only follow from this layout."""
    run = fail_together(lambda: recipe.outline(settings, find_start(settings), launcher_world()))
    config, layout = run.config, run.settings.layout
    given = flag_values(run.settings.model)
    model = {name: vars(config).get(name) if value is None else value for name, value in given.items()} | {
        "vocab_size": config.vocab_size or None,
        "rotary_base": config.rotary_base if config.rotary_percent else None,
        "rotary_scaling": run.settings.model.rotary_scaling,
        "hidden_dropout": config.hidden_dropout if config.hidden_dropout == config.embedding_dropout else None,
        "untie_embeddings_and_output_weights": not config.tied,
        **expert_flag_values(config),
        **lora_flag_values(config),
        **implied_flags(run.settings.model, config),
    }
    balanced = balanced_layers(config, run.seq_length, len(layout.pipeline_layers))
    implied = {
        "dp": layout.dp == 1,
        "pipeline_chunks": layout.pipeline_chunks == 1,
        "pipeline_layers": layout.pipeline_layers == balanced,
        "train_samples": bool(flag_values(run.settings).get("train_tokens")),
        "zero_stage": layout.zero_stage == 0 and run.layout.dp * layout.cp == 1,
    }
    unset = {name: None for name, applies in implied.items() if applies}
    if _is_first_rank():
        print(as_yaml(flag_values(run.settings) | model | unset | {"print_config": None}), end="")
    return 0


def print_lines(lines: list[str]) -> int:
    if _is_first_rank():
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def start(run: Run, task: str, demo: bool = False) -> int:
    """Starts training. `task` is `module:Class`, which only the ranks import: the launcher never loads torch."""
    fail_together(check_publishing, run.settings.reports, run.settings.export.folder is not None)
    run, devices = fail_together(_choose_devices, run, demo)
    if devices.kind == "cuda":
        run = run.with_flags(micro_batch_size=run.gpu_micro_batch_size)
    run = fail_together(with_additions, run)
    run = run.with_flags(metrics_file=metrics_file_for_caller(run.settings.reports.metrics_file))
    finished = is_finished(run)
    shared = launcher_world() is not None  # A launcher's ranks verify the last checkpoint together.
    if finished and not shared and result_is_intact(run):
        print(finished_message(run.step))
    else:
        entry = "train_unless_intact" if finished and shared else "train"
        if status := _launch(run, devices, flag_values(run.settings), f"megalm.training.trainer:{entry}", task):
            return status
    _push_if_finished(run)
    return 0


def with_additions(run: Run[SettingsT, DataT]) -> Run[SettingsT, DataT]:
    """Adds the benchmarks and the user's callbacks, and checks that the user's code can be found."""
    if function := flag_values(run.settings).get("loss_function"):
        check_exists("--loss-function", function)
    for name in run.settings.training.callbacks:
        check_exists("--callbacks", name)
    if run.settings.training.callbacks:
        run = replace(run, callbacks=(CallbackSpec("megalm.tasks.custom.callbacks:UserCallbacks", ()),))
    if run.settings.benchmarks.given:
        from megalm.tasks.evaluate.data import with_benchmarks

        run = with_benchmarks(run)
    return run


def launch_run(run: Run, entry: str, demo: bool = False, flags: Mapping[str, Any] = {}) -> int:
    """Calls `entry(device, run)` on every rank. `entry` is `module:function`, which only the ranks import.

    `flags` are the command's own, among which a message about running out of memory chooses.
    """
    fail_together(check_backend, run.settings)
    run, devices = fail_together(_choose_devices, run, demo)
    return _launch(run, devices, flags, entry)


def _launch(run: Run, devices: Devices, flags: Mapping[str, Any], *names: str) -> int:
    world, minutes = run.layout.world, run.settings.layout.distributed_timeout_minutes
    advice = memory_advice(run, flags, devices.kind)
    if devices.kind == "cpu":
        size = _least_bytes(run, trains=flags.get("skip_train") is False)
        ranks = launcher_ranks()
        fail_together(check_host_memory, size * ranks.local_world // world if ranks else size, advice)
    modules = [__name__, *(name.partition(":")[0] for name in names)]
    speed = run.settings.speed
    if speed.compile or run.settings.layout.deepspeed or speed.recompute == "full" or speed.mlp_tiles > 1:
        modules.append("torch._dynamo")  # It takes as long to import as torch. `torch.utils.checkpoint` uses it too.
    options: dict[str, Any] = dict(tp=run.layout.tp, memory_advice=advice, modules=modules, interactive=run.interactive)
    return launch(world, devices, minutes, _call, run, *names, **options)


def _least_bytes(run: Run, trains: bool) -> int:
    """Training holds weights, gradients and optimizer state in fp32. Inference may hold 16-bit weights alone."""
    if not trains:
        return 2 * parameter_count(run.config)
    state = state_elements(model_spec(run.config).unsharded(), run.settings.optimizer)
    trained = trained_parameter_count(run.config)
    frozen_bytes = 2 if run.settings.training.bf16 or run.settings.training.fp16 else 4
    return 4 * (2 * trained + state) + frozen_bytes * (parameter_count(run.config) - trained)


def _choose_devices(run: Run, demo: bool) -> tuple[Run, Devices]:
    """The devices also decide the default precision."""
    ranks, flags = launcher_ranks(), run.settings.training
    local_ranks = ranks.local_world if ranks else run.layout.world
    devices = choose_device(flags.cpu, local_ranks, demo, run.settings.layout.distributed_backend)
    run = run.with_flags(bf16=flags.uses_bf16(devices.kind == "cuda", devices.bf16))
    return run.with_notices(*devices.notices), devices


def _call(device: "torch.device", run: Run, entry: str, *arguments: str) -> None:
    """Imports `entry` and `arguments` by their `module:name`, on the rank."""
    resolve_name(entry)(device, run, *map(resolve_name, arguments))


def _is_first_rank() -> bool:
    ranks = launcher_ranks()
    return ranks is None or ranks.rank == 0


def _push_if_finished(run: Run) -> None:
    """Uploads each export once. A failure is only a warning, and running the command again tries again."""
    flags = run.settings.reports
    save, folder = run.settings.saving.save, run.settings.export.folder
    if not (flags.push_to_hub and save and folder and _is_first_rank()):
        return
    newest = peek(Path(save))
    if newest is None or not is_finished(replace(run, resume=save, step=newest.step or 0)):
        return
    note = {"version": UPLOAD_VERSION, "repo": flags.push_to_hub, "source": exported_from(folder)}
    if read_json_or_empty(Path(save, UPLOAD_NOTE)) == note:
        return
    try:
        print(f"uploaded {folder} to {upload(folder, flags.push_to_hub, flags.hub_public)}")
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        print(warning_for(error, folder, flags.push_to_hub))
        return
    with suppress(OSError), atomic_write(Path(save, UPLOAD_NOTE)) as temporary:
        temporary.write_text(json.dumps(note))
