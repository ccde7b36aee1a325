"""Changes the settings of a model that is already saved."""

import dataclasses
import json
from pathlib import Path

from megalm.checkpoint.index import INDEX, MODEL, _digest, _read_index
from megalm.config.model import ModelConfig
from megalm.errors import UserError
from megalm.outputs import atomic_write


def amend(step: Path, config: ModelConfig) -> None:
    """`config` must have the same tensors. The index is replaced atomically, so the save stays whole."""
    index = _read_index(step / INDEX)
    index["models"][MODEL] = dataclasses.asdict(config)
    index["checksum"] = _digest(index)
    try:
        with atomic_write(step / INDEX) as aside:
            aside.write_text(json.dumps(index) + "\n")
    except OSError as error:
        raise UserError(f"cannot update {step / INDEX}: {error.strerror}. Run the command again.") from None
