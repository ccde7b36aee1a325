"""Reads weights and Adam state from other tools' `torch.save` files, without running code from them."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalm.checkpoint.source import some_of
from megalm.checkpoint.tensor_files import MappedTensor, TensorReader, reading
from megalm.errors import UserError
from megalm.hub import first_line

ADAM_STATE = ("exp_avg", "exp_avg_sq")  # The keys in the state of torch.optim.Adam.


def read_weights(path: Path) -> dict[str, TensorReader]:
    tensors = _load(path)
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UserError(f"{path} is not a state dict of names and tensors.")
    return {str(name): MappedTensor(tensor) for name, tensor in tensors.items()}


def read_adam_state(path: Path) -> tuple[int, dict[str, dict[str, TensorReader]]]:
    """Adam's step count, and its state tensors by key and parameter name."""
    saved = _load(path)
    try:
        names = {
            number: name
            for group in saved.get("param_groups", ())
            if "param_names" in group
            for number, name in zip(group["params"], group["param_names"], strict=True)
        }
        state = {names.get(key, key): entry for key, entry in saved["state"].items()}
        steps = {int(entry["step"]) for entry in state.values()}
        if not all(isinstance(entry[kind], Tensor) for entry in state.values() for kind in ADAM_STATE):
            raise TypeError
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        raise UserError(f"{path.name} is not the state of an Adam optimizer") from None
    if not all(isinstance(name, str) for name in state):
        raise UserError(f"{path.name} is keyed by position, so it cannot be matched to the parameters")
    if len(steps) != 1:
        raise UserError(f"the parameters in {path.name} do not share one step count ({some_of([*map(str, steps)])})")
    return steps.pop(), {key: {name: MappedTensor(entry[key]) for name, entry in state.items()} for key in ADAM_STATE}


def _load(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        zipped = zipfile.is_zipfile(file)
    try:
        # With mmap, only the slices that are used are read. Files from before torch 1.6 cannot be memory-mapped.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        fault = "is damaged or holds more than tensors, and megalm never runs code from a file"
    except Exception as error:  # A truncated or foreign file fails in the zip reader or anywhere in the unpickler.
        fault = f"is not a valid PyTorch file ({first_line(error)}). Download or copy it again"
    raise UserError(f"{path} {fault}.")
