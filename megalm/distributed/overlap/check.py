"""Compares the chunked passes with the plain ones when a run starts, on its own devices and process groups."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megalm.distributed.host import host_all_reduce
from megalm.distributed.mesh import Mesh
from megalm.distributed.overlap.chunks import Overlap, overlap_for
from megalm.distributed.overlap.passes import ColumnPasses, RowPasses

CHUNKS = 3
TOKENS, HIDDEN_SIZE, WIDTH = 10, 24, 16  # The tokens are one rank's, and do not divide into equal chunks.


def checked_overlap(mesh: Mesh, dtype: torch.dtype, chunks: int | None) -> tuple[Overlap | None, list[str]]:
    """The rule for `chunks`, or None and a notice if any rank fails the comparison. All ranks must call this."""
    overlap = overlap_for(mesh.device.type != "cpu", chunks)
    if mesh.device.type == "meta":  # There are no values to compare.
        return overlap, []
    failure = _failure(mesh, dtype)
    if not host_all_reduce(failure is not None, mesh.host):
        return overlap, []
    return None, [f"Running without --tp-comm-overlap: its check failed ({failure or 'on another rank'})."]


def _failure(mesh: Mesh, dtype: torch.dtype) -> str | None:
    expected = list(_results(mesh, dtype, None))
    try:
        results = list(_results(mesh, dtype, overlap_for(True, CHUNKS)))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
    return None if all(map(torch.equal, results, expected)) else "chunks give another result than whole tensors"


@torch.no_grad()
def _results(mesh: Mesh, dtype: torch.dtype, overlap: Overlap | None) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(mesh.tp.rank)

    def draw(*shape: int) -> Tensor:
        """Values of -1, 0 and 1, whose sums here are exact in any order, even in bf16."""
        return torch.randint(-1, 2, shape, generator=generator, device="cpu").to(mesh.device, dtype)

    sequence_parallel = mesh.layout.sequence_parallel
    hidden = draw(TOKENS, HIDDEN_SIZE)
    inner = draw(TOKENS * mesh.tp.size if sequence_parallel else TOKENS, WIDTH)
    for kind, inputs, grad in ((ColumnPasses, hidden, inner), (RowPasses, inner, hidden)):
        passes = kind(group=mesh.tp, sequence_parallel=sequence_parallel, overlap=overlap)
        weight = draw(grad.shape[1], inputs.shape[1])
        for bias in (None, draw(len(weight))):
            yield passes.forward(inputs, weight, bias)
        for trained in (False, True):
            yield from (each for each in passes.backward(grad, inputs, weight, trained) if each is not None)
