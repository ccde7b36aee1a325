"""The flag with which any training command publishes its model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.config.flags import flag, values_of


@dataclass(frozen=True)
class ExportFlags:
    """Saving."""

    export_to: str | None = flag(None, "once the run has finished, write its model here as a Hugging Face folder")


def export_folder(settings: Any) -> Path | None:
    name = values_of(settings).get("export_to")
    return Path(name).expanduser() if name else None
