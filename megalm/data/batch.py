"""The one packer, from any task's examples to a micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megalm.data.example import Example
from megalm.parallel.mesh import Mesh
from megalm_kernels import Segments


@dataclass(frozen=True)
class Batch:
    """Examples end to end. The tensors hold this CP rank's stretch of them; `segments` describes the whole."""

    tokens: Tensor
    targets: Tensor
    weights: Tensor
    positions: Tensor
    places: Tensor  # Where each token is in its segment, whatever its position id.
    scored: Tensor  # The entries with a weight: found on the host, so that the device is never waited for.
    segments: Segments


def pack(examples: Sequence[Example], mesh: Mesh) -> Batch:
    """No examples give a batch of padding alone, with which a rank still joins every collective."""
    multiple = mesh.tp.size * mesh.cp.size
    length = sum(len(example.tokens) for example in examples)
    if length % multiple or not length:
        zeros = np.zeros(multiple - length % multiple, np.int64)
        examples = [
            *examples,
            Example(zeros, zeros, zeros.astype(np.float32), zeros, np.array([0, len(zeros)]), zeros[:1]),
        ]
    starts = np.cumsum([0, *(len(example.tokens) for example in examples)])
    offsets = np.concatenate(
        [[0], *(example.offsets[1:] + start for example, start in zip(examples, starts, strict=False))]
    )
    segments = Segments.build(offsets, np.concatenate([example.prefixes for example in examples]))

    whole = {
        name: np.concatenate([getattr(example, name) for example in examples])
        for name in ("tokens", "targets", "weights", "positions")
    }
    whole["places"] = np.arange(starts[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    mine = {name: np.split(array, mesh.cp.size)[mesh.cp.rank] for name, array in whole.items()}
    mine["scored"] = np.flatnonzero(mine["weights"])
    return Batch(
        **{name: to_device(array, mesh.device) for name, array in mine.items()}, segments=segments.to(mesh.device)
    )


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
