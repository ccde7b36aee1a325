"""Between the ranks' pieces and whole tensors."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from megalm.checkpoint.source import open_model
from megalm.engine.job import Run
from megalm.engine.model import Model
from megalm.layout.shards import TPRank, global_shapes, stage_specs
from megalm.model.initial import initialise
from megalm.parallel.collectives import all_reduce, host_all_reduce
from megalm.parallel.pieces import WEIGHT, TensorShard
from megalm.parallel.seeds import derive_seed

JITTER = 0.05


def load_start(model: Model, weights: str | None) -> None:
    if weights:
        model.load(open_model(weights), moments=False)
        return
    model.initialise()
    _jitter(piece for piece in model.backend.shards() if piece.kind == WEIGHT)
    model.backend.after_load(0)


def whole_start(job: Run, weights: str | None, device: torch.device) -> dict[str, Tensor]:
    """What one process would start from."""
    config = job.config
    pieces = [
        TensorShard(WEIGHT, name, shape, (0,) * len(shape), torch.zeros(shape, device=device), True)
        for name, shape in global_shapes(config).items()
    ]
    if weights:
        open_model(weights).read_into(pieces)
    else:
        specs = stage_specs(config, TPRank(), list(range(config.num_layers)), True, True)
        initialise(pieces, specs, job.settings.run.seed)
        _jitter(pieces)
    return {piece.name: piece.view for piece in pieces}


def assemble(model: Model, kind: str) -> tuple[dict[str, Tensor], list[str]]:
    """The whole tensors, on the first rank; and on every rank, what is wrong with the way they are held."""
    host, mine = model.mesh.host, defaultdict(list)
    for piece in model.backend.shards():
        if piece.kind == kind:
            mine[piece.name].append(piece)
    shapes, wholes, counts = global_shapes(model.config), {}, []
    for name, shape in shapes.items():
        whole = torch.zeros(shape)
        for piece in mine[name]:
            if piece.owned:
                _part(whole, piece).copy_(piece.view)
        whole = all_reduce(whole, host).wait()
        owned = sum(piece.view.numel() for piece in mine[name] if piece.owned)
        unequal = sum(not _part(whole, piece).allclose(piece.view.cpu(), 0, 0, equal_nan=True) for piece in mine[name])
        counts.append((owned - whole.numel() * (host.rank == 0), unequal))
        if host.rank == 0:
            wholes[name] = whole.to(model.mesh.device)
    faults = [
        f"{name} is not held exactly once" if surplus else f"the ranks' copies of {name} differ"
        for name, (surplus, unequal) in zip(shapes, host_all_reduce(counts, host), strict=True)
        if surplus or unequal
    ]
    return wholes, faults


def _part(whole: Tensor, piece: TensorShard) -> Tensor:
    return whole[
        tuple(slice(start, start + size) for start, size in zip(piece.global_offset, piece.view.shape, strict=True))
    ]


def _jitter(pieces: Iterable[TensorShard]) -> None:
    """Biases of zero and norm weights of one would hide a bias that is added twice, or a norm in the wrong place."""
    for piece in pieces:
        if len(piece.global_shape) == 1:
            noise = torch.randn(
                piece.global_shape, generator=torch.Generator().manual_seed(derive_seed("jitter", piece.name))
            )
            piece.view.add_(_part(JITTER * noise, piece).to(piece.view.device))
