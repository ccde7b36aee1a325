"""Opens what --init-from, --model-config or --load names. Needs no torch, except for pytorch_model.bin."""

from pathlib import Path

from megalm.checkpoint.format import INDEX
from megalm.checkpoint.hf.load import open_huggingface
from megalm.checkpoint.run_folder import check_not_superseded, peek
from megalm.checkpoint.source import ModelSource
from megalm.errors import UserError


def open_model(name: str, weights: bool = True) -> ModelSource:
    """Opens a megalm run's folder or one checkpoint's, or a Hugging Face folder, config.json or hub name.

    If `weights` is false, only the config of a Hugging Face model is read, and no weights are downloaded.
    """
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".json":
        raise UserError(f"{name} is one file of a model. Give its folder, {path.parent}.")
    folder = path.parent if path.name == INDEX else path
    source = peek(folder) if name and folder.is_dir() else None
    if source and weights:
        check_not_superseded(folder, source)
    return source or open_huggingface(name, weights)
