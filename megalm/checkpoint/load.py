"""Opens what --init-from, --model-config or --load names. Needs no torch, except for pytorch_model.bin."""

from functools import partial
from pathlib import Path

from megalm.checkpoint.format import INDEX
from megalm.checkpoint.hf.load import ADAPTER_CONFIG, find_config, open_huggingface
from megalm.checkpoint.hf.peft import open_adapter
from megalm.checkpoint.run_folder import check_not_superseded, peek
from megalm.checkpoint.source import ModelSource
from megalm.errors import UserError


def open_model(name: str, weights: bool = True, lora_base: str | None = None) -> ModelSource:
    """Opens a megalm run's folder or one checkpoint's, or a Hugging Face folder, config.json or hub name.

    If `weights` is false, only the config of a Hugging Face model is read, and no weights are downloaded.
    LoRA's adapters come without their base's weights. `lora_base` outranks the base that PEFT's adapters name.
    """
    found = _find(name, weights)
    if isinstance(found, ModelSource):
        return found
    name, path = found
    if path.name == ADAPTER_CONFIG:
        return open_adapter(name, path.parent, partial(_open_base, weights=weights), lora_base)
    return open_huggingface(name, path, weights)


def _open_base(name: str, weights: bool) -> ModelSource:
    found = _find(name, weights)
    if found.config.lora if isinstance(found, ModelSource) else found[1].name == ADAPTER_CONFIG:
        raise UserError(f"{name} holds adapters itself. Merge them with `megalm export`.")
    return found if isinstance(found, ModelSource) else open_huggingface(*found, weights)


def _find(name: str, weights: bool) -> ModelSource | tuple[str, Path]:
    """A megalm checkpoint, or else what `find_config` gives."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".json":
        raise UserError(f"{name} is one file of a model. Give its folder, {path.parent}.")
    folder = path.parent if path.name == INDEX else path
    source = peek(folder) if name and folder.is_dir() else None
    if source and weights:
        check_not_superseded(folder, source)
    return source or find_config(name)
