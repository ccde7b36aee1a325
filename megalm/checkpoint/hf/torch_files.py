"""Other tools' `torch.save` files, read as data only."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalm.checkpoint.source import MOMENTS, TensorReader, no_moments, some_of
from megalm.checkpoint.tensor_files import Shape, bytes_of, unreadable
from megalm.errors import UserError


@dataclass(frozen=True)
class MappedTensor:
    tensor: Tensor

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype).removeprefix("torch.")

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    def rows(self, start: int, stop: int) -> Tensor:
        return self.tensor.detach()[start:stop]

    def raw(self, start: int, stop: int) -> memoryview:
        return bytes_of(self.rows(start, stop).clone(memory_format=torch.contiguous_format))


def read_weights(path: Path) -> dict[str, TensorReader]:
    tensors = _load(path)
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UserError(f"{path} is not a state dict of names and tensors.")
    return {str(name): MappedTensor(tensor) for name, tensor in tensors.items()}


def read_moments(path: Path) -> tuple[int, dict[str, dict[str, TensorReader]]]:
    """Adam's count, and its moments by kind and parameter name."""
    try:
        saved = _load(path)
    except UserError as error:
        raise no_moments(path.parent, str(error).rstrip(".")) from None
    try:
        names = {
            number: name
            for group in saved.get("param_groups", ())
            if "param_names" in group
            for number, name in zip(group["params"], group["param_names"], strict=True)
        }
        state = {names.get(key, key): entry for key, entry in saved["state"].items()}
        counts = {int(entry["step"]) for entry in state.values()}
        if not all(isinstance(entry[kind], Tensor) for entry in state.values() for kind in MOMENTS):
            raise TypeError
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        raise no_moments(path, "it is not the state of an Adam optimizer") from None
    if not all(isinstance(name, str) for name in state):
        raise no_moments(path, "they are keyed by position, so they cannot be matched to the weights")
    if len(counts) != 1:
        raise no_moments(path, f"its parameters do not share one step count ({some_of([*map(str, counts)])})")
    return counts.pop(), {kind: {name: MappedTensor(entry[kind]) for name, entry in state.items()} for kind in MOMENTS}


def _load(path: Path) -> Any:
    try:
        # Mapped, so that only the slices that are used are read. Files from before torch 1.6 cannot be.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged or holds more than tensors, and megalm never runs code from a file."
        ) from None
    except FileNotFoundError as error:
        raise unreadable(path, error) from None
    except Exception as error:  # A cut or foreign file fails in the zip reader or anywhere in the unpickler.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"{path} is not a whole PyTorch file ({cause}). Download or copy it again.") from None
