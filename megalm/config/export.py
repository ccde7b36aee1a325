"""The flag with which any training command publishes its model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.config.flags import flag, flag_values
from megalm.errors import UserError


@dataclass(frozen=True)
class ExportFlags:
    """Saving."""

    export_to: str | None = flag(None, "once the run has finished, write its model here as a Hugging Face folder")
    export_links: str | None = flag(
        None, "also link the export's files into this folder, which may hold --save and logs"
    )

    def __post_init__(self) -> None:
        if not self.export_links:
            return
        if not self.export_to:
            raise UserError("--export-links needs --export-to, the folder whose files it links.")
        if Path(self.export_links).expanduser().resolve().is_relative_to(Path(self.export_to).expanduser().resolve()):
            raise UserError("--export-to is written whole, so --export-links cannot be in it. Name another folder.")


def export_folder(settings: Any, key: str = "export_to") -> Path | None:
    name = flag_values(settings).get(key)
    return Path(name).expanduser() if name else None
