"""What every place that a model can come from has in common."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalm.checkpoint.files import File
from megalm.checkpoint.slices import WEIGHT, StoredTensor, fill
from megalm.config.model import ModelConfig
from megalm.errors import UserError

if TYPE_CHECKING:
    pass

Moments = tuple[int, Mapping[str, Mapping[str, StoredTensor]]]  # Adam's count, and tensors by kind and name.


@dataclass(eq=False)
class ModelSource:
    """A megalm checkpoint or a Hugging Face model. Opening one reads metadata; `read_into` reads the tensors."""

    config: ModelConfig
    folder: Path
    identity: str  # The same for a copy in another place.
    dtype: str  # What an export uses by default.
    weights: Mapping[str, StoredTensor] = field(repr=False)
    find_moments: Callable[[], Moments] = field(repr=False)
    attachments: list[File] = field(repr=False)  # Tokenizer files and the like.
    shards: list[File] = field(default_factory=list, repr=False)  # The tensor files that have checksums.
    state: dict[str, Any] | None = None  # What the trainer gave when it saved; None for Hugging Face.
    step: int = 0
    notices: list[str] = field(default_factory=list)

    @cached_property
    def _moments(self) -> Moments:
        return self.find_moments()

    @property
    def optimizer_step(self) -> int:
        """Adam's count. Refuses if the moments are absent or cannot be matched to the weights."""
        return self._moments[0]

    def files(self) -> dict[str, bytes]:
        """The tokenizer's files, by name."""
        return {file.path.name: bytes(file.read(0, file.size)) for file in self.attachments}

    def read_into(self, pieces: Iterable["TensorShard"]) -> None:
        """Fills each piece's view, on any device and in its dtype, reading only the rows that it touches."""
        for piece in pieces:
            whole = (self.weights if piece.kind == WEIGHT else self._moments[1][piece.kind]).get(piece.name)
            if whole is None or whole.shape != tuple(piece.global_shape):
                held = f"has it as {list(whole.shape)}" if whole else "does not have it"
                raise UserError(
                    f"the model needs {piece.name} as {list(piece.global_shape)}, but {self.folder} {held}. "
                    "Drop the flags that change the architecture, or use --model-config for fresh weights."
                )
            fill(piece, whole)
