"""From the planner's flags to its inputs: the model, read from its config alone, and the machine."""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megalm.checkpoint.load import open_model
from megalm.checkpoint.run_folder import peek
from megalm.config.deepspeed import apply_deepspeed_config, read_entries
from megalm.config.flags import flag_values, with_flags_set
from megalm.config.settings import LayoutFlags, RunFlags, Settings, SpeedFlags
from megalm.data.pretraining.sources import open_sources
from megalm.errors import UserError
from megalm.launch.cpu import usable_cores
from megalm.launch.devices import Devices, choose_device, find_gpus
from megalm.launch.start import launch
from megalm.metrics.devices import recognise
from megalm.models.config import ModelConfig
from megalm.plan.config import PlanFlags
from megalm.plan.machine import Machine, find_gpu, machine_of, with_bandwidths
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import RECIPE
from megalm.tokenizer.resolve import resolve_tokenizer
from megalm.training.run import Recipe, SettingsT
from megalm.training.start import Start

USUAL_VOCABULARY = 50257
MOST_RANKS = 8  # Measuring starts at most this many ranks, and scales their figures to more.
LOCAL = ("local", "cpu")


def with_deepspeed_file(settings: SettingsT) -> tuple[SettingsT, set[str]]:
    """Applies --deepspeed-config. Also returns the flags that the file sets, which the search must leave alone."""
    path, dp = settings.layout.deepspeed_config, settings.layout.dp
    if path and dp is None and "gradient_accumulation_steps" in read_entries(path):
        raise UserError(
            f'gradient_accumulation_steps in {path} ties the batch to the number of replicas. Use "auto", or give --dp.'
        )
    filled, before = apply_deepspeed_config(settings, dp or 1), flag_values(settings)
    return filled, {name for name, value in flag_values(filled).items() if value != before[name]}


def find_model(settings: SettingsT, recipe: Recipe[Any, Any] = RECIPE) -> tuple[ModelConfig, int, list[str]]:
    """The model, the sequence length, and what had to be assumed."""
    saving, start, notices = settings.saving, settings.start, []
    saved = next((source for folder in (saving.save, saving.load) if folder and (source := peek(Path(folder)))), None)
    name = start.model_config or start.init_from
    source = saved or (open_model(name, weights=False, lora_base=start.lora_base) if name else None)
    # The search chooses the layout later, so resolve the model on a single rank.
    neutral = with_flags_set(replace(settings, layout=LayoutFlags(), speed=SpeedFlags()), micro_batch_size=None)
    if source is None and settings.model.vocab_size is None:
        size = _vocabulary_size(settings)
        if size is None:
            notices.append(f"note: nothing gives the vocabulary's size, so this assumes {USUAL_VOCABULARY}.")
        neutral = with_flags_set(neutral, vocab_size=size or USUAL_VOCABULARY)
    resume = str(saved.folder) if saved else None
    run = recipe.outline(neutral, Start(saved, source.config if source else None, resume, "", None), None)
    return run.config, run.seq_length, notices


def find_machine(flags: PlanFlags, run: RunFlags) -> tuple[Machine, int]:
    """The machine that --device and the bandwidth flags describe, and its number of ranks."""
    machine, ranks = _named_machine(flags, run)
    return with_bandwidths(machine, flags.intra_node_bandwidth, flags.inter_node_bandwidth, flags.gpus_per_node), ranks


def _named_machine(flags: PlanFlags, run: RunFlags) -> tuple[Machine, int]:
    if flags.device.lower() in LOCAL:
        cpu = run.cpu or flags.device.lower() == "cpu"
        ranks = flags.gpus or (not cpu and len(find_gpus())) or usable_cores()
        devices = choose_device(cpu, ranks, False, None)
        return local_machine(devices, ranks, _precision(run, devices.bf16, devices.kind == "cuda")), ranks
    gpu = find_gpu(flags.device)
    if run.cpu:
        raise UserError(f"--cpu would leave the {gpu.name}s idle. Drop it, or use --device cpu.")
    if flags.gpus is None:
        raise UserError(f"--device {flags.device} needs --gpus, such as 8.")
    return machine_of(gpu, 4 if _precision(run, gpu.bf16, True) == "float32" else 2, flags.gpus_per_node), flags.gpus


def _precision(run: RunFlags, has_bf16: bool, gpu: bool) -> str:
    return "bfloat16" if run.uses_bf16(gpu, has_bf16) else "float16" if run.fp16 else "float32"


def _vocabulary_size(settings: Settings) -> int | None:
    record = None
    if isinstance(settings, PretrainSettings) and (settings.data.data_path or settings.data.train_data_path):
        with suppress(UserError, OSError):  # The data may exist only on the cluster.
            record = open_sources(settings.data).record
    return resolve_tokenizer(settings.tokenizer, record, None, "ids")[1].size


def local_machine(devices: Devices, ranks: int, precision: str) -> Machine:
    """Measures this machine on all ranks at once, so that each sees only its share of the cores and bandwidth."""
    started, gpu = min(ranks, MOST_RANKS), devices.kind == "cuda"
    with tempfile.TemporaryDirectory(prefix="megalm-plan-") as folder:
        path = Path(folder, "rates.json")
        if launch(started, devices, 5.0, _measure, precision, path):
            raise UserError("this machine could not be measured. Name a GPU in --device.")
        found = json.loads(path.read_text())
    name, memory, itemsize = found.pop("name"), found.pop("memory"), 4 if precision == "float32" else 2
    if gpu:
        listed = recognise(name)
        peak = machine_of(listed, itemsize, ranks).peak if listed else found["matmul"]
        return Machine(name, True, itemsize, memory, peak, **found)
    machine, share = Machine(name, False, itemsize, _memory() / ranks, found["matmul"], **found), started / ranks
    rates = {rate: getattr(machine, rate) * share for rate in ("peak", "matmul", "attention", "bandwidth")}
    links = {collective: rate * share for collective, rate in machine.links.items()}
    return replace(machine, **rates, links=links, crowding=max(1.0, ranks / usable_cores()))


def _measure(device: Any, precision: str, path: Path) -> None:
    from megalm.plan.measure import measure

    measure(device, precision, path)


def _memory() -> int:
    installed, limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else ""
    return min(installed, int(allowed)) if allowed.isdecimal() else installed
