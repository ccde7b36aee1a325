"""Packs any task's examples into a micro-batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from megalm.data.example import Example
from megalm.distributed.context_parallel import local_tokens
from megalm.distributed.mesh import Mesh, to_device
from megalm_kernels import Segments


@dataclass(frozen=True)
class Batch:
    """Concatenated examples. The tensors hold this CP rank's tokens, and `segments` describes the whole sequence."""

    tokens: Tensor
    targets: Tensor
    weights: Tensor
    positions: Tensor
    places: Tensor  # Each token's index within its segment, which may differ from its position id.
    scored: Tensor  # Indices of the tokens with a loss weight. Computed on the host, to avoid a device sync.
    segments: Segments
    # The task's own arrays, as in Example. A batch of padding alone has none.
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    examples: Sequence[Example] = ()  # Whole, and on the host.

    @property
    def lengths(self) -> list[int]:
        """Each example's tokens, on all CP ranks together. Any further tokens are padding."""
        return [len(example.tokens) for example in self.examples]


def pack(examples: Sequence[Example], mesh: Mesh) -> Batch:
    """Pads to a multiple of TP x CP. With no examples the batch is all padding, so the rank still joins collectives."""
    real = examples
    multiple = mesh.tp.size * mesh.cp.size
    length = sum(len(example.tokens) for example in examples)
    if length % multiple or not length:
        zeros = np.zeros(multiple - length % multiple, np.int64)
        padding = Example(zeros, zeros, zeros.astype(np.float32), zeros, np.array([0, len(zeros)]), zeros[:1])
        examples = [*examples, padding]
    starts = np.cumsum([0, *(len(example.tokens) for example in examples)])
    offsets = np.concatenate([[0], *(example.offsets[1:] + starts[index] for index, example in enumerate(examples))])
    continues = np.concatenate([example.contexts > 0 for example in examples])
    segments = Segments.build(offsets, np.concatenate([example.prefixes for example in examples]), continues)

    own = local_tokens(starts[-1], mesh)
    local = {
        name: np.concatenate([getattr(example, name) for example in examples])[own].copy()
        for name in ("tokens", "targets", "weights", "positions")
    }
    indices = np.arange(*own.indices(starts[-1]))
    local["places"] = indices - offsets[np.searchsorted(offsets, indices, "right") - 1]
    local["scored"] = np.flatnonzero(local["weights"])
    extras = _extras(real, starts, own) if real else ()
    return Batch(
        **{name: to_device(array, mesh.device) for name, array in local.items()},
        segments=segments.to(mesh.device),
        extras={name: to_device(array, mesh.device) for name, array in extras},
        examples=real,
    )


def _extras(examples: Sequence[Example], starts: np.ndarray, own: slice) -> Iterator[tuple[str, np.ndarray]]:
    for name in examples[0].extras:
        joined = np.concatenate([example.extras[name] for example in examples])
        padding = np.zeros((starts[-1] - len(joined), *joined.shape[1:]), joined.dtype)
        yield name, np.concatenate([joined, padding])[own]
    for name in examples[0].labels:
        yield name, np.concatenate([example.labels[name] for example in examples])
    for name in examples[0].marks:
        yield name, np.concatenate([example.marks[name] + starts[number] for number, example in enumerate(examples)])
