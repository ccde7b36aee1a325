"""Saves checkpoints in the background: atomic, durable, and never at the cost of an earlier checkpoint."""

import json
import math
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megalm.checkpoint.format import INDEX, MODEL, Json, build_index
from megalm.checkpoint.lock import Lease
from megalm.checkpoint.run_folder import DISK_FULL, how_to_go_on, partial_folder, prune, step_folder
from megalm.checkpoint.tensor_files import bytes_of, dtype_name, header, plain_name, write_file
from megalm.distributed.host import host_barrier, on_all_ranks, on_rank_zero
from megalm.distributed.mesh import Group, host_group
from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.errors import UserError
from megalm.files import fsync
from megalm.models.config import ModelConfig

# torch rounds each pinned allocation up to a power of two. Shards are therefore copied in bands of rows, of about BAND
# bytes, which share slabs of SLAB bytes.
SLAB = 1 << 28
BAND = 1 << 24
ALIGNMENT = 64
WRITE_TIMEOUT = timedelta(hours=2)  # How long ranks wait for the slowest disk. A rank that dies is noticed at once.
Configs = Mapping[str, ModelConfig]


class HostCopy(NamedTuple):
    shard: TensorShard  # The shard's view is on the meta device: only its shape and dtype are kept.
    bands: list[Tensor]  # The shard's values, in consecutive bands of rows.


class StagingBuffers:
    """Host memory that holds a rank's shards while they are written. It is reused from checkpoint to checkpoint."""

    def __init__(self) -> None:
        self.slabs: list[Tensor] = []

    def snapshot(self, shards: Iterable[TensorShard]) -> list[HostCopy]:
        """Copies the shards that this rank owns. The copies are valid until the next call."""
        owned = [shard for shard in shards if shard.owned and shard.view.numel()]
        owned.sort(key=lambda shard: -shard.view.element_size())  # Keeps every tensor in the file aligned.
        views = [shard.view.detach() for shard in owned]
        sources = [view.split(max(1, BAND // view[0].nbytes)) for view in views]
        devices = {shard.view.device for shard in owned if shard.view.is_cuda}
        spaces = iter(self._reserve([band.nbytes for bands in sources for band in bands], pinned=bool(devices)))
        copies = []
        for shard, bands in zip(owned, sources, strict=True):
            staged = [next(spaces).view(band.dtype).view(band.shape).copy_(band, non_blocking=True) for band in bands]
            copies.append(HostCopy(replace(shard, view=shard.view.new_empty(shard.view.shape, device="meta")), staged))
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return copies

    def _reserve(self, sizes: list[int], pinned: bool) -> list[Tensor]:
        padded = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
        spaces = []
        slab = offset = 0
        remaining = sum(padded)
        for size, room in zip(sizes, padded, strict=True):
            while slab < len(self.slabs) and offset + room > len(self.slabs[slab]):
                slab, offset = slab + 1, 0
            if slab == len(self.slabs):
                self.slabs.append(_allocate(max(room, min(remaining, SLAB)), pinned))
            spaces.append(self.slabs[slab][offset : offset + size])
            offset += room
            remaining -= room
        return spaces


def _allocate(size: int, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    # numpy asks for huge pages, which makes the first touch several times cheaper.
    return torch.from_numpy(np.empty(size, dtype=np.uint8))


class Checkpointer:
    """Writes a run's checkpoints. All ranks must construct it together, and make the same calls.

    `notices` reports unfinished checkpoints that were removed. Checkpoints in `protect`, which callers may add to at
    any time, are never pruned.
    """

    def __init__(
        self, folder: Path, host: Group, *, keep_last: int | None, keep_every: int | None, protect: Iterable[Path] = ()
    ) -> None:
        self.folder = Path(folder)
        self.protect = set(protect)
        self._keep = keep_last, keep_every
        self._buffers = StagingBuffers()
        self._lease: Lease | None = None
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._token, self.notices = on_rank_zero(host, self._take_lease)
        # The writer thread has its own process group, so that its collectives cannot interleave with training's.
        self._group = host_group(host.size, WRITE_TIMEOUT)
        host_barrier(self._group)  # Connects it now: connecting reads the store, which the main thread may hold later.

    def prepare(self, shards: Iterable[TensorShard]) -> None:
        """Allocates and touches the staging buffers, so that the first checkpoint stalls no longer than later ones."""
        self.wait()
        self._buffers.snapshot(shards)

    def save(
        self,
        step: int,
        shards: Iterable[TensorShard],
        config: ModelConfig,
        state: Json,
        files: Mapping[str, bytes],
        others: Mapping[str, tuple[Iterable[TensorShard], ModelConfig]] = {},
    ) -> None:
        """Waits for the previous checkpoint, copies this rank's shards to the host, and writes them in the background.

        Rank 0's `state` and `files` are stored. `others` are further models, by name, for the same checkpoint.
        """
        self.wait()
        if not all(plain_name(name) and name != INDEX and not name.startswith("rank-") for name in files):
            raise ValueError(f"these cannot all be names of files in a checkpoint: {list(files)}")
        models = {MODEL: (shards, config), **others}
        copies = self._buffers.snapshot(
            replace(shard, name=f"{model}/{shard.kind}/{shard.name}") for model in models for shard in models[model][0]
        )
        configs = {model: model_config for model, (_, model_config) in models.items()}
        arguments = (step, copies, configs, json.loads(json.dumps(state)), dict(files))
        # The writer is not a daemon thread, so the interpreter waits for the checkpoint before it exits.
        self._writer = threading.Thread(target=self._write, args=arguments, name="megalm-save", daemon=False)
        self._writer.start()

    def poll(self) -> bool:
        """Whether writing a checkpoint has failed, in which case `wait` raises the error. Never blocks."""
        return self._failure is not None

    def wait(self) -> None:
        """Returns once the last checkpoint is durable. If it failed, raises the same error on all ranks, once."""
        if self._writer:
            self._writer.join()
        self._writer = None
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        """Waits for the last checkpoint, and releases the folder's lease."""
        try:
            self.wait()
        finally:
            if self._writer is None:  # If the wait was interrupted, the writer still needs the lease and group.
                if self._lease:
                    self._lease.release()
                if self._group.handle and dist.is_initialized():
                    dist.destroy_process_group(self._group.handle)
                self._lease = None
                self._group = replace(self._group, handle=None)
                self._buffers = StagingBuffers()

    def _take_lease(self) -> tuple[str, list[str]]:
        self._lease = Lease(self.folder)
        return self._lease.token, self._lease.notices

    def _write(self, step: int, copies: list[HostCopy], configs: Configs, state: Json, files: dict[str, bytes]) -> None:
        """Each phase ends with a collective, so that a failure on any rank is raised on all of them."""
        group = self._group
        partial = partial_folder(self.folder, step, self._token)
        folder = self.folder
        unsaved = _as_user_error(folder, f"step {step} was not saved in {folder} (earlier checkpoints are unchanged)")
        unpruned = _as_user_error(folder, f"step {step} was saved, but older ones in {folder} could not be deleted")
        try:
            on_all_ranks(group, unsaved(lambda: self._check(step, copies)))
            written = on_all_ranks(group, unsaved(lambda: _write_shards(partial, group.rank, copies)), first_only=True)
            on_rank_zero(group, unsaved(lambda: self._commit(step, partial, written, configs, state, files)))
            on_rank_zero(group, unpruned(lambda: prune(self.folder, step, *self._keep, list(self.protect))))
        except Exception as error:
            # Any other error means that a rank died, and rank 0 may still be committing these files.
            if isinstance(error, UserError) or group.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            self._failure = error

    def _check(self, step: int, copies: list[HostCopy]) -> None:
        if self._lease:
            self._lease.check()
            if os.path.lexists(step_folder(self.folder, step)):
                raise UserError(f"{step_folder(self.folder, step)} already exists. Use another --save.")
        for shard, bands in copies:
            # aminmax propagates any NaN or infinity and, unlike isfinite, allocates no mask.
            if shard.kind == WEIGHT and not all(math.isfinite(extreme) for band in bands for extreme in band.aminmax()):
                name = shard.name.replace(f"/{WEIGHT}/", "/").removeprefix(f"{MODEL}/")
                raise UserError(f"{name} is no longer finite. Resume from an earlier step with a lower --lr.")

    def _commit(
        self, step: int, partial: Path, rank_files: list[Json], configs: Configs, state: Json, files: dict[str, bytes]
    ) -> None:
        assert self._lease
        rank_files = [file for file in rank_files if file["shards"]]
        for file in rank_files:
            if not (partial / file["name"]).exists():
                self._lease.check()
                raise UserError(f"{file['name']} did not arrive. --save must be a folder that all nodes share.")
        attachments = {name: write_file(partial / name, [data]) for name, data in files.items()}
        write_file(partial / INDEX, [build_index(step, configs, state, rank_files, attachments)])
        fsync(partial)
        self._lease.check()
        partial.rename(step_folder(self.folder, step))
        fsync(self.folder)


def _write_shards(partial: Path, rank: int, copies: list[HostCopy]) -> Json:
    """Writes this rank's file, if the rank owns any shard, and describes the file for `build_index`."""
    partial.mkdir(parents=True, exist_ok=True)
    shards = {f"{shard.name}@{','.join(map(str, shard.global_offset))}": shard for shard, _ in copies}
    if len(shards) != len(copies):
        raise UserError(f"rank {rank} gave the same shard twice.")
    start, offsets = header({key: (dtype_name(shard.view), tuple(shard.view.shape)) for key, shard in shards.items()})
    path = partial / f"rank-{rank:05d}.safetensors"
    file = write_file(path, [start, *(bytes_of(band) for copy in copies for band in copy.bands)]) if copies else None
    entries = [
        [shard.name, shard.global_shape, offsets[key], dtype_name(shard.view), shard.global_offset, shard.view.shape]
        for key, shard in shards.items()
    ]
    return {"name": path.name, "file": file, "shards": entries}


@contextmanager
def _as_user_error(run: Path, outcome: str) -> Iterator[None]:
    """A decorator that turns any failure into a UserError, the only kind that `on_all_ranks` passes to other ranks."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{outcome}: {error}") from error
    except OSError as error:
        fewer = " A lower --keep-last needs less space." if error.errno in DISK_FULL else ""
        raise UserError(f"{outcome}: {error.strerror or error}. {how_to_go_on(run, error)}{fewer}") from error
    except Exception as error:
        raise UserError(f"{outcome}: {error!r}.") from error
