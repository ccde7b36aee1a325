"""Finds the newest checkpoint whose checksums all hold. The ranks share the reading, and all get the same answer."""

from functools import partial
from pathlib import Path

from megalm.checkpoint.format import open_step
from megalm.checkpoint.run_folder import candidates, none_whole, set_aside
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.tensor_files import BLOCK, Damaged
from megalm.distributed.collectives import on_all_ranks, on_rank_zero
from megalm.distributed.mesh import Group
from megalm.errors import UserError

STRETCH = 16 * BLOCK  # What one rank checks at a time.


def newest_intact(folder: Path, host: Group, repair: bool) -> tuple[ModelSource | None, list[str]]:
    """In a run's folder or one step's, with a notice for each newer save that is damaged.

    `repair` renames those aside, and is for the holder of the folder's lease. If no save is whole, nothing is renamed:
    the next start must fail too, not begin afresh.
    """
    faults: dict[Path, str] = {}
    for name in on_rank_zero(host, lambda: [str(path) for path in candidates(folder)]):
        found = _examine(Path(name), host)
        if isinstance(found, ModelSource):
            return found, on_rank_zero(host, partial(_report, faults, found.step, repair))
        faults[Path(name)] = found
    if faults:
        raise none_whole(folder, list(faults.values()))
    return None, []


def verify_checksums(source: ModelSource, host: Group) -> None:
    """Refuses a damaged save before any rank reads from it. Hugging Face files have no checksums to check."""
    if source.shards and isinstance(fault := _examine(source.folder, host), str):
        raise UserError(f"{fault} Use an earlier step's folder, or restore a copy.")


def _examine(path: Path, host: Group) -> ModelSource | str:
    """The save, or what is wrong with it."""
    opened: list[ModelSource] = []

    def my_share() -> str | None:
        try:
            opened.append(open_step(path))
            stretches = [(file, start) for file in opened[0].shards for start in range(0, file.size, STRETCH)]
            for file, start in stretches[host.rank :: host.size]:
                file.read(start, min(start + STRETCH, file.size))
        except Damaged as error:
            return str(error)
        return None

    return next(filter(None, on_all_ranks(host, my_share)), None) or opened[0]


def _report(faults: dict[Path, str], step: int, repair: bool) -> list[str]:
    notices = []
    for path, fault in faults.items():
        try:
            moved = f" It is now {set_aside(path).name}." if repair else ""
        except OSError as error:
            raise UserError(f"{fault} It could not be renamed ({error.strerror}): move it away.") from None
        notices.append(f"{fault}{moved} Using step {step} instead.")
    return notices
