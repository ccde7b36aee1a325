"""The one packer, from any task's examples to a micro-batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from megalm.data.example import Example
from megalm.distributed.mesh import Group, Mesh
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
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # See Example. Empty in a batch of padding alone.


def pack(examples: Sequence[Example], mesh: Mesh) -> Batch:
    """No examples give a batch of padding alone, with which a rank still joins every collective."""
    real, multiple = examples, mesh.tp.size * mesh.cp.size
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
        **{name: to_device(array, mesh.device) for name, array in mine.items()},
        segments=segments.to(mesh.device),
        extras={name: to_device(array, mesh.device) for name, array in _extras(real, starts, mesh.cp)},
    )


def _extras(examples: Sequence[Example], starts: np.ndarray, cp: Group) -> Iterator[tuple[str, np.ndarray]]:
    if not examples:
        return
    for name in examples[0].extras:
        joined = np.concatenate([example.extras[name] for example in examples])
        padding = np.zeros((starts[-1] - len(joined), *joined.shape[1:]), joined.dtype)
        yield name, np.split(np.concatenate([joined, padding]), cp.size)[cp.rank]
    for name in examples[0].labels:
        yield name, np.concatenate([example.labels[name] for example in examples])
    for name in examples[0].marks:
        yield name, np.concatenate([example.marks[name] + starts[number] for number, example in enumerate(examples)])


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
