"""Saves checkpoints in the background: atomic, durable, and never at the cost of an earlier checkpoint."""

import errno
import json
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megalm.checkpoint.format import INDEX, MODEL, Json, build_index
from megalm.checkpoint.lock import Lease
from megalm.checkpoint.run_folder import partial_folder, prune, step_folder
from megalm.checkpoint.tensor_files import Shape, bytes_of, header, plain_name, write_file
from megalm.distributed.collectives import on_all_ranks, on_rank_zero
from megalm.distributed.mesh import Group
from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.errors import UserError
from megalm.files import fsync
from megalm.models.config import ModelConfig

# torch rounds each pinned allocation up to a power of two, so pieces are cut into bands that share slabs of that size.
SLAB, BAND, ALIGNMENT = 1 << 28, 1 << 24, 64


@dataclass(frozen=True)
class Copy:
    """A piece as it was, in consecutive bands of rows."""

    kind: str
    name: str
    global_shape: Shape
    global_offset: Shape
    shape: Shape
    dtype: str
    bands: list[Tensor]


class Buffers:
    def __init__(self) -> None:
        self.slabs: list[Tensor] = []

    def snapshot(self, pieces: Iterable[TensorShard]) -> list[Copy]:
        """Copies of the owned pieces, valid until the next call."""
        owned = [piece for piece in pieces if piece.owned and piece.view.numel()]
        owned.sort(key=lambda piece: -piece.view.element_size())  # Keeps every tensor in the file aligned.
        sources = [_bands(piece.view.detach()) for piece in owned]
        devices = {piece.view.device for piece in owned if piece.view.is_cuda}
        spaces = iter(self._carve([band.nbytes for bands in sources for band in bands], pinned=bool(devices)))
        copies = []
        for piece, bands in zip(owned, sources, strict=True):
            held = [next(spaces).view(band.dtype).view(band.shape).copy_(band, non_blocking=True) for band in bands]
            dtype = str(piece.view.dtype).removeprefix("torch.")
            copies.append(
                Copy(
                    piece.kind,
                    piece.name,
                    piece.global_shape,
                    piece.global_offset,
                    tuple(piece.view.shape),
                    dtype,
                    held,
                )
            )
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return copies

    def _carve(self, sizes: list[int], pinned: bool) -> list[Tensor]:
        padded = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
        spaces, slab, at, left = [], 0, 0, sum(padded)
        for size, room in zip(sizes, padded, strict=True):
            while slab < len(self.slabs) and at + room > len(self.slabs[slab]):
                slab, at = slab + 1, 0
            if slab == len(self.slabs):
                self.slabs.append(_allocate(max(room, min(left, SLAB)), pinned))
            spaces.append(self.slabs[slab][at : at + size])
            at, left = at + room, left - room
        return spaces


def _bands(view: Tensor) -> tuple[Tensor, ...]:
    return view.split(max(1, BAND // (math.prod(view.shape[1:]) * view.element_size())))


def _allocate(size: int, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    # numpy asks for huge pages, which makes the first touch several times cheaper.
    return torch.from_numpy(np.empty(size, dtype=np.uint8))


PATIENCE = timedelta(hours=2)  # For the slowest rank's disk. A rank that dies is noticed at once.
Configs = Mapping[str, ModelConfig]


class Checkpointer:
    """The writer of a run's folder. All ranks construct it together, and make the same calls.

    `notices` says which interrupted saves were cleared away. `protect` may be added to at any time.
    """

    def __init__(
        self,
        folder: Path,
        host: Group,
        *,
        keep_last: int | None,
        keep_every: int | None,
        protect: Iterable[Path] = (),
    ) -> None:
        self.folder, self.protect = Path(folder), set(protect)
        self._keep = keep_last, keep_every
        self._buffers = Buffers()
        self._lease: Lease | None = None
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._token, self.notices = on_rank_zero(host, self._take_lease)
        # The writer's own group: its collectives would otherwise interleave with the training loop's.
        handle = dist.new_group(list(host.ranks), timeout=PATIENCE, backend="gloo") if host.size > 1 else None
        self._group = replace(host, handle=handle)

    def prepare(self, pieces: Iterable[TensorShard]) -> None:
        """Allocates and touches the buffers now, so that the first save is as quick as the rest."""
        self.wait()
        self._buffers.snapshot(pieces)

    def save(
        self,
        step: int,
        pieces: Iterable[TensorShard],
        config: ModelConfig,
        state: Json,
        files: Mapping[str, bytes],
        others: Mapping[str, tuple[Iterable[TensorShard], ModelConfig]] = {},
    ) -> None:
        """Waits for the save in flight, copies the owned pieces, and returns. The first rank's `state` is stored.

        `others` are further models, by name, which become part of the same save.
        """
        self.wait()
        if not all(plain_name(name) and name != INDEX and not name.startswith("rank-") for name in files):
            raise ValueError(f"these cannot all be names of files in a checkpoint: {list(files)}")
        models = {MODEL: (pieces, config), **others}
        named = (replace(piece, name=f"{model}/{piece.name}") for model, (own, _) in models.items() for piece in own)
        configs = {model: own for model, (_, own) in models.items()}
        frozen = self._buffers.snapshot(named), configs, json.loads(json.dumps(state)), dict(files)
        # Not a daemon, so that the interpreter's exit waits for it.
        self._writer = threading.Thread(target=self._write, args=(step, *frozen), name="megalm-save", daemon=False)
        self._writer.start()

    def poll(self) -> bool:
        """Whether a save has failed, which `wait` will then raise. Never blocks."""
        return self._failure is not None

    def wait(self) -> None:
        """Returns once the last save is durable, or raises its failure: the same one on all ranks, and once."""
        if self._writer:
            self._writer.join()
        self._writer, failure, self._failure = None, self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        """Waits as `wait` does, and gives up the folder."""
        try:
            self.wait()
        finally:
            if self._writer is None:  # Otherwise the wait was interrupted, and the writer still needs both.
                if self._lease:
                    self._lease.release()
                if self._group.handle and dist.is_initialized():
                    dist.destroy_process_group(self._group.handle)
                self._lease, self._group, self._buffers = None, replace(self._group, handle=None), Buffers()

    def _take_lease(self) -> tuple[str, list[str]]:
        self._lease = Lease(self.folder)
        return self._lease.token, self._lease.notices

    def _write(self, step: int, copies: list[Copy], configs: Configs, state: Json, files: dict[str, bytes]) -> None:
        """Each stage ends when all ranks have reported on it, so a failure anywhere is every rank's."""
        group, partial = self._group, partial_folder(self.folder, step, self._token)
        unsaved = f"step {step} was not saved in {self.folder} (earlier saves are as they were)"
        unpruned = f"step {step} was saved, but older saves in {self.folder} could not be deleted"
        try:
            on_all_ranks(group, _saying(unsaved, lambda: self._check(step, copies)))
            shards = on_all_ranks(
                group, _saying(unsaved, lambda: _write_shard(partial, group.rank, copies)), first_only=True
            )
            on_rank_zero(group, _saying(unsaved, lambda: self._commit(step, partial, shards, configs, state, files)))
            on_rank_zero(group, _saying(unpruned, lambda: self._prune(step)))
        except Exception as error:
            # If a peer died, nothing was agreed, and the first rank may be committing these very files.
            if isinstance(error, UserError) or group.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            self._failure = error

    def _check(self, step: int, copies: list[Copy]) -> None:
        if self._lease:
            self._lease.check()
            if os.path.lexists(step_folder(self.folder, step)):
                raise UserError(f"{step_folder(self.folder, step)} already exists. Use another --save.")
        for copy in copies:
            # The extremes carry any NaN or infinity, and finding them allocates nothing.
            if copy.kind == WEIGHT and not all(math.isfinite(end) for band in copy.bands for end in band.aminmax()):
                name = copy.name.removeprefix(f"{MODEL}/")
                raise UserError(f"{name} is no longer finite. Resume from an earlier step with a lower --lr.")

    def _commit(
        self, step: int, partial: Path, shards: list[Json], configs: Configs, state: Json, files: dict[str, bytes]
    ) -> None:
        assert self._lease
        shards = [shard for shard in shards if shard["pieces"]]
        for shard in shards:
            if not (partial / shard["name"]).exists():
                self._lease.check()
                raise UserError(f"{shard['name']} did not arrive. --save must be a folder that all nodes share.")
        attachments = {name: write_file(partial / name, [data]) for name, data in files.items()}
        write_file(partial / INDEX, [build_index(step, configs, state, shards, attachments)])
        fsync(partial)
        self._lease.check()
        partial.rename(step_folder(self.folder, step))
        fsync(self.folder)

    def _prune(self, step: int) -> None:
        prune(self.folder, step, *self._keep, {Path(path).resolve() for path in list(self.protect)})


def _write_shard(partial: Path, rank: int, copies: list[Copy]) -> Json:
    """Writes this rank's file, if it owns anything, and describes it for the index."""
    partial.mkdir(parents=True, exist_ok=True)
    names = [copy.name.replace("/", f"/{copy.kind}/") for copy in copies]  # From MODEL/NAME.
    keys = [f"{name}@{','.join(map(str, copy.global_offset))}" for name, copy in zip(names, copies, strict=True)]
    start, offsets = header({key: (copy.dtype, copy.shape) for key, copy in zip(keys, copies, strict=True)})
    if len(offsets) != len(copies):
        raise UserError(f"rank {rank} gave the same piece twice.")
    path = partial / f"rank-{rank:05d}.safetensors"
    file = write_file(path, [start, *(bytes_of(band) for copy in copies for band in copy.bands)]) if copies else None
    pieces = [
        [name, copy.global_shape, offsets[key], copy.dtype, copy.global_offset, copy.shape]
        for name, key, copy in zip(names, keys, copies, strict=True)
    ]
    return {"name": path.name, "file": file, "pieces": pieces}


def _saying(outcome: str, work: Callable[[], Any]) -> Callable[[], Any]:
    """Turns any failure into a UserError: a rank that left its stage silently would hang the others."""

    def reported() -> Any:
        try:
            return work()
        except UserError as error:
            raise UserError(f"{outcome}: {error}") from error
        except OSError as error:
            advice = " Free some space, or lower --keep-last." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
            raise UserError(f"{outcome}: {error.strerror or error}.{advice}") from error
        except Exception as error:
            raise UserError(f"{outcome}: {error!r}.") from error

    return reported
