"""A stored model, and resharding: a shard of any layout is read from the stored shards that overlap it."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megalm.checkpoint.tensor_files import BLOCK, File, Shape, TensorReader
from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.errors import UserError
from megalm.models.config import LoRABase, ModelConfig
from megalm.tokenizer.files import VOCABULARY_FILES

if TYPE_CHECKING:
    from torch import Tensor

BAND = 1 << 22  # How many elements are read at a time, which bounds the memory that loading needs.
CHUNK = 16 * BLOCK  # The bytes that one rank verifies at a time.


class ComputedRows(NamedTuple):
    """A tensor that no file holds. `rows(start, stop)` computes a part of it."""

    shape: Shape
    rows: Callable[[int, int], "Tensor"]


@dataclass(frozen=True)
class StoredShard:
    """A rectangle of an unsharded tensor: the rows of `stored` from `first_row` on, or its columns if `transposed`."""

    stored: TensorReader | ComputedRows
    global_offset: Shape
    shape: Shape
    first_row: int = 0
    transposed: bool = False


@dataclass(frozen=True)
class StoredTensor:
    """An unsharded tensor, as the stored shards that cover it exactly once."""

    shape: Shape
    shards: list[StoredShard]

    @classmethod
    def computed(cls, shape: Shape, rows: Callable[[int, int], "Tensor"]) -> "StoredTensor":
        return cls(shape, [StoredShard(ComputedRows(shape, rows), (0,) * len(shape), shape)])

    def rows(self, start: int, stop: int) -> "Tensor":
        """Some rows of a matrix, or elements of a vector, in fp32."""
        import torch

        band = torch.empty((stop - start, *self.shape[1:]), dtype=torch.float32, device="cpu")
        self.read_into(TensorShard(WEIGHT, "", self.shape, (start, 0)[: band.ndim], band, False))
        return band

    def mean_row(self, rows: int) -> "Tensor":
        """The mean of a table's first rows. A new token that starts from it barely changes the model's predictions."""
        import torch

        step = max(1, BAND // self.shape[1])
        sums = [self.rows(start, min(start + step, rows)).double().sum(0) for start in range(0, rows, step)]
        return (torch.stack(sums).sum(0) / rows).float()

    def read_into(self, shard: TensorShard) -> None:
        view = shard.view.detach()
        filled = 0
        for source in self.shards:
            offset, origin = shard.global_offset, source.global_offset
            low = [max(offset[dim], origin[dim]) for dim in range(view.ndim)]
            high = [min(offset[dim] + view.shape[dim], origin[dim] + source.shape[dim]) for dim in range(view.ndim)]
            if all(start < stop for start, stop in zip(low, high, strict=True)):
                target = view[_window(low, high, offset)]
                window = _window(low, high, (origin[0] - source.first_row, *origin[1:]))
                _copy(source.stored, *((window[::-1], target.T) if source.transposed else (window, target)))
                filled += target.numel()
        if filled != view.numel():
            raise ValueError(f"{shard.name}: {filled} of {view.numel()} elements at {shard.global_offset} are stored.")


def _window(low: list[int], high: list[int], origin: Shape) -> tuple[slice, ...]:
    return tuple(slice(start - zero, stop - zero) for start, stop, zero in zip(low, high, origin, strict=True))


def _copy(stored: TensorReader | ComputedRows, window: tuple[slice, ...], target: "Tensor") -> None:
    start = window[0].start
    for band in target.split(max(1, BAND // math.prod(stored.shape[1:]))):
        band.copy_(stored.rows(start, start + len(band))[:, *window[1:]])
        start += len(band)


def mismatch(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> str | None:
    """Describes the tensors that are missing, unused or of the wrong shape. None if there are none."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unused": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} {list(found[name])} in place of {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    return "; ".join(f"{fault}: {some_of(names)}" for fault, names in faults.items() if names) or None


def some_of(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class OptimizerState(NamedTuple):
    step: int
    # The tensors, by the optimizer's name for the state and then by parameter.
    tensors: Mapping[str, Mapping[str, StoredTensor]]


@dataclass(eq=False)
class ModelSource:
    """A megalm checkpoint or a Hugging Face model. Opening one reads metadata; `read_into` reads the tensors."""

    config: ModelConfig
    folder: Path
    identity: str  # A digest of the contents, which a copy in another folder shares.
    dtype: str  # The default dtype of an export.
    weights: Mapping[str, StoredTensor] = field(repr=False)
    open_optimizer_state: Callable[[], OptimizerState] = field(repr=False)
    attachments: list[File] = field(repr=False)  # The stored files other than tensors, such as the tokenizer's.
    # The ranks' tensor files. A Hugging Face model has none.
    shard_files: list[File] = field(default_factory=list, repr=False)
    state: dict[str, Any] | None = None  # The trainer's state. None for a Hugging Face model.
    step: int = 0
    notices: list[str] = field(default_factory=list)
    base_folder: Path | None = None  # For PEFT's adapters, the folder of their base model.

    @property
    def tokenizer_folder(self) -> Path:
        """PEFT's adapters use their base model's tokenizer, unless they have one of their own."""
        inherits = self.base_folder and not any((self.folder / name).is_file() for name in VOCABULARY_FILES)
        return self.base_folder if self.base_folder and inherits else self.folder

    def as_base(self, name: str) -> LoRABase:
        """What adapters record of this model, which `name` opened."""
        folder = os.path.abspath(self.folder)
        return LoRABase(folder if os.path.exists(os.path.expanduser(name)) else name, folder, self.identity)

    @cached_property
    def optimizer_state(self) -> OptimizerState:
        """Raises a UserError if there is no optimizer state, or if it cannot be matched to the parameters."""
        try:
            return self.open_optimizer_state()
        except UserError as error:
            cause = f"cannot load the optimizer state from {self.folder}: {str(error).rstrip('.')}"
            raise UserError(f"{cause}. Drop --init-optimizer to load the weights alone.") from None

    @property
    def optimizer_step(self) -> int:
        return self.optimizer_state.step

    def files(self) -> dict[str, bytes]:
        """The tokenizer's files, by name."""
        return {file.path.name: bytes(file.read(0, file.size)) for file in self.attachments}

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Reads one rank's share of the shard files, and raises `Damaged` at a wrong checksum."""
        chunks = [(file, start) for file in self.shard_files for start in range(0, file.size, CHUNK)]
        for file, start in chunks[rank::ranks]:
            file.read(start, min(start + CHUNK, file.size))

    def read_into(self, shards: Iterable[TensorShard]) -> None:
        """Fills each shard's view, on any device and in any dtype, reading only the rows that the shard covers."""
        for shard in shards:
            tensor = self.weights.get(shard.name) if shard.kind == WEIGHT else self._optimizer_tensor(shard)
            if tensor is None or tensor.shape != tuple(shard.global_shape):
                found = f"has it as {list(tensor.shape)}" if tensor else "does not have it"
                raise UserError(
                    f"the model needs {shard.name} as {list(shard.global_shape)}, but {self.folder} {found}. Drop "
                    "the flags that change the architecture, or use --model-config for randomly initialised weights."
                )
            tensor.read_into(shard)

    def _optimizer_tensor(self, shard: TensorShard) -> StoredTensor:
        kinds = {kind: named[shard.name] for kind, named in self.optimizer_state.tensors.items() if shard.name in named}
        if shard.kind not in kinds:
            raise UserError(
                f"the optimizer needs {shard.kind} for {shard.name}, but {self.folder} has "
                f"{' and '.join(kinds) or 'no optimizer state'} for that parameter. Use the optimizer that wrote it, "
                "or load the weights alone, with --init-from and without --init-optimizer."
            )
        return kinds[shard.kind]
