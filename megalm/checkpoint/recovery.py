"""Finds the newest checkpoint whose checksums are all right. Ranks share the reading, and agree on the answer."""

import itertools
import os
from pathlib import Path

from megalm.checkpoint.format import open_step
from megalm.checkpoint.run_folder import candidates, first_intact
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.tensor_files import Damaged
from megalm.distributed.host import on_all_ranks, on_rank_zero
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from megalm.files import fsync


def newest_intact(folder: Path, host: Group, repair: bool) -> tuple[ModelSource | None, list[str]]:
    """Searches a run's folder or one checkpoint's. Also returns a notice for each newer checkpoint that is damaged.

    With `repair`, which only the holder of the folder's lease may use, damaged checkpoints are renamed. If none is
    intact, none is renamed, so that the next start fails too and does not begin again at step 0.
    """
    names = on_rank_zero(host, lambda: [str(path) for path in candidates(folder)])
    source, faults = first_intact(folder, map(Path, names), lambda path: _open_verified(path, host))
    if source is None:
        return None, []

    def notice(path: Path) -> str:
        renamed = f" It is now {_rename_damaged(path, faults[path]).name}." if repair else ""
        return f"{faults[path]}{renamed} Using step {source.step} instead."

    return source, on_rank_zero(host, lambda: [notice(path) for path in faults])


def verify_checksums(source: ModelSource, host: Group) -> None:
    """Refuses a damaged checkpoint before any rank loads it. Hugging Face files have no checksums to verify."""
    try:
        if source.shard_files:
            _open_verified(source.folder, host)
    except Damaged as error:
        raise UserError(f"{error} Use an earlier step's folder, or restore a copy.") from None


def _open_verified(path: Path, host: Group) -> ModelSource:
    """If any rank finds damage, all ranks raise `Damaged`."""
    opened: list[ModelSource] = []

    def verify_own_chunks() -> str | None:
        try:
            opened.append(open_step(path))
            opened[0].verify(host.rank, host.size)
        except Damaged as error:
            return str(error)
        return None

    if fault := next(filter(None, on_all_ranks(host, verify_own_chunks)), None):
        raise Damaged(fault)
    return opened[0]


def _rename_damaged(path: Path, fault: str) -> Path:
    """Renames a checkpoint, so that it is no longer found and its step can be saved again."""
    names = (path.with_name(f"{path.name}.damaged{f'-{count}' if count else ''}") for count in itertools.count())
    try:
        renamed = path.rename(next(name for name in names if not os.path.lexists(name)))
        fsync(path.parent)
    except OSError as error:
        raise UserError(f"{fault} It could not be renamed ({error.strerror}): move it away.") from None
    return renamed
