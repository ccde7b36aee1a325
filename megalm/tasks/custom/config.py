"""The flags of `megalm custom`."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings


@dataclass(frozen=True)
class CustomFlags:
    """Your task."""

    task: str = flag("", "FILE.py:NAME or MODULE:NAME: a subclass of megalm.Task", code=True)


@dataclass(frozen=True)
class CustomSettings(FinetuneSettings):
    custom: CustomFlags = field(default_factory=CustomFlags)

    def __post_init__(self) -> None:
        if not self.custom.task:
            raise UserError("--task is required. It names a subclass of megalm.Task, as FILE.py:NAME.")


SETTINGS = CustomSettings
ABOUT = "Trains on a task from your own Python file, which turns rows into examples and gives an example's loss."
