"""A run's settings as its folder keeps them: in config.yaml, and in each checkpoint. Needs no torch."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megalm.checkpoint.source import ModelSource
from megalm.config.data import DEFAULT_SPLIT
from megalm.config.flags import as_yaml, flag_values
from megalm.config.micro_batch import DEFAULT_TOKENS
from megalm.config.settings import RunFlags
from megalm.config.validation import resolve_micro_batch_size
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.models.spec import balanced_layers
from megalm.training.run import Run

CONFIG_FILE = "config.yaml"
VERSION = 1
HEADER = "# megalm run config, version "
Values = dict[str, Any]


def write_config(run: Run, folder: Path) -> list[str]:
    """Writes config.yaml, unless the folder has a file of that name that megalm did not write. Returns notices."""
    path = folder / CONFIG_FILE
    if path.exists() and not is_run_config(path):
        return [f"note: {path} is not megalm's, and is left alone. The checkpoints hold the run's settings."]
    values = flag_values(run.settings)
    given = _as_given(values, run.automatic)
    chosen = {name: values[name] for name in values if name not in given}
    chosen |= {name: getattr(run.config, name, None) for name in flag_values(run.settings.model) if given[name] is None}
    if values.get("data_path") and values["split"] is None:
        chosen["split"] = DEFAULT_SPLIT
    plain = {name: value for name, value in chosen.items() if value and isinstance(value, int | float | str | tuple)}
    comments = as_yaml({name: plain[name] for name in plain if run.config.num_experts or not name.startswith("moe_")})
    lines = [
        f"{HEADER}{VERSION}. `megalm {run.task} --config FOLDER` takes these settings.",
        as_yaml(
            given | {"overwrite": None}
        ),  # It would let another run that takes this file replace this one's outputs.
        "# These followed from the settings above, the data and the hardware:",
        *(f"# {line}" for line in comments.splitlines()),
    ]
    with atomic_write(path) as temporary:
        temporary.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return []


def is_run_config(path: Path) -> bool:
    """Whether megalm wrote this file. Refuses one of a later version."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(200)
    if line.startswith(HEADER) and not line.startswith(f"{HEADER}{VERSION}."):
        raise UserError(f"{path} has a later format than this megalm reads. Upgrade megalm.")
    return line.startswith(HEADER)


def checkpoint_settings(source: ModelSource) -> Values:
    """The flags of the run that wrote a checkpoint, without the values that megalm chose for it."""
    assert source.state
    stored = source.state["settings"]
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    return _as_given(values, source.state["automatic"] if "automatic" in source.state else _guessed(values, source))


def _as_given(values: Mapping[str, Any], automatic: Collection[str]) -> Values:
    left_out = {*automatic, "train_samples"} if values.get("train_tokens") else automatic
    return {name: value for name, value in values.items() if name not in left_out}


def _guessed(values: Values, source: ModelSource) -> list[str]:
    """The first release did not record which values it chose. These are the ones that it would have chosen."""
    layers, dp = values["pipeline_layers"], values["dp"]
    batch = RunFlags(global_batch_size=values["global_batch_size"], rampup_batch_size=values["rampup_batch_size"])
    micro_batch_size = resolve_micro_batch_size(batch, dp, values["pp"], values["seq_length"], DEFAULT_TOKENS)
    is_automatic = {
        "dp": dp == 1,
        "pipeline_chunks": values["pipeline_chunks"] == 1,
        "pipeline_layers": layers == balanced_layers(source.config, values["seq_length"], len(layers)),
        "zero_stage": values["zero_stage"] == int(dp * values["cp"] > 1),
        "micro_batch_size": values["micro_batch_size"] == micro_batch_size,
        "bf16": not values["bf16"],
        "train_iters": bool(values.get("epochs")),
    }
    return [name for name, applies in is_automatic.items() if applies]
