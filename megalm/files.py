"""Atomic writes and file locks."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TEMPORARY_ADVICE = "No finished work is lost. Free some space there or set TMPDIR, and run the command again"


def fsync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which is synced and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            fsync(written)
        temporary.replace(path)
        fsync(path.parent)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        else:
            temporary.unlink(missing_ok=True)


@contextmanager
def explaining_full_disk(path: Path | str, advice: str) -> Iterator[None]:
    """Adds the path, which a failed write does not name, to a full disk's error. `advice` says what is kept."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise OSError(f"cannot write {path}: {error.strerror}. {advice}.") from None


@contextmanager
def file_lock(target: Path, *, wait: bool) -> Iterator[None]:
    """Locks `target` through a hidden file beside it. Without `wait`, a lock that is held raises TimeoutError.

    The kernel releases a killed holder's lock. On a file system without flock, the block runs unlocked after a
    warning: filelock's own fallback, a marker file, would block forever once its holder is killed on another node.
    """
    from filelock import FileLock, Timeout

    path = target.with_name(f".{target.name.removeprefix('.')}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, blocking=wait, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if isinstance(error, Timeout) or not os.access(path.parent, os.W_OK):
            raise
        print(f"warning: cannot lock {path}: {error.strerror}. Run only one job that writes there.", file=sys.stderr)
    try:
        yield
    finally:
        with suppress(OSError):  # Unlink before releasing: filelock retries if it has locked an unlinked file.
            path.unlink()
        lock.release()
