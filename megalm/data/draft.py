"""Unfinished outputs that a rerun can resume: a hidden folder of append-only files, and a journal of commits."""

import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from megalm.errors import UserError
from megalm.files import file_lock, fsync

VERSION = 2


class DraftFolder:
    """The journal's first line holds `settings`. Each later line is a commit: the files' sizes and a caller's state.

    A new instance holds an earlier run's `commits` and `earlier_settings`. Call `rewind` before writing to `files`.
    """

    def __init__(self, folder: Path, names: Sequence[str], settings: Any, locked_message: str) -> None:
        self.folder = folder
        self.settings = json.loads(json.dumps(settings))
        self.earlier_settings: Any = None
        self.commits: list[dict[str, Any]] = []
        self._journal_sizes = [0]  # Entry n is the journal's size with n commits.
        with ExitStack() as stack:
            try:
                stack.enter_context(file_lock(folder, wait=False))
            except TimeoutError:
                raise UserError(locked_message) from None
            folder.mkdir(exist_ok=True)
            self._read_journal()
            stack.callback(lambda: None if self.commits else shutil.rmtree(folder, ignore_errors=True))
            self._journal = stack.enter_context((folder / "journal").open("ab"))
            self.files = {name: stack.enter_context((folder / name).open("ab")) for name in names}
            self.close = stack.pop_all().close  # Unlocks, and deletes the folder unless it holds a commit.

    def _read_journal(self) -> None:
        """Stops at the first commit that a kill left incomplete, or whose bytes are no longer in the files."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError), (self.folder / "journal").open("rb") as file:
            header = json.loads(file.readline())
            self.earlier_settings = header["settings"] if header["version"] == VERSION else None
            sizes = {path.name: path.stat().st_size for path in self.folder.iterdir()}
            while self.earlier_settings is not None and (line := file.readline()).endswith(b"\n"):
                commit = json.loads(line)
                if any(sizes[name] < size for name, size in commit["sizes"].items()):
                    break
                self.commits.append(commit)
                self._journal_sizes.append(file.tell())

    def rewind(self, kept: int) -> None:
        """Keeps the earlier run's first `kept` commits, and truncates everything written after them."""
        del self.commits[kept:]
        self._journal.truncate(self._journal_sizes[kept])
        self._append_to_journal([] if kept else [{"version": VERSION, "settings": self.settings}])
        for name, file in self.files.items():
            file.seek(file.truncate(self.commits[-1]["sizes"][name] if kept else 0))

    def snapshot(self, **state: Any) -> dict[str, Any]:
        """A commit of everything written so far, to pass to `commit`."""
        return state | {"sizes": {name: file.tell() for name, file in self.files.items()}}

    def commit(self, *snapshots: dict[str, Any]) -> None:
        for name, file in self.files.items():  # The data must be on the disk before the journal refers to it.
            file.flush()
            fsync(self.folder / name)
        self._append_to_journal(snapshots)
        self.commits += snapshots

    def publish(self, destinations: dict[str, Path]) -> None:
        """Renames files of the folder to their destinations beside it, in order. No data is copied."""
        for name, destination in destinations.items():
            (self.folder / name).replace(destination)
        fsync(self.folder.parent)
        self.commits.clear()

    def _append_to_journal(self, entries: Sequence[dict[str, Any]]) -> None:
        self._journal.writelines(json.dumps(entry).encode() + b"\n" for entry in entries)
        self._journal.flush()
        fsync(self.folder / "journal")


class Draft:
    """The unfinished JSON Lines output of `megalm score`. `settings` is all that the scores depend on, rows aside."""

    def __init__(self, output: Path, settings: dict[str, Any]) -> None:
        self.output = output
        message = f"another job is writing {output}. Wait for it, or name another --output."
        self._draft = DraftFolder(output.with_name(f".{output.name}.draft"), ["rows"], settings, message)
        self.file = self._draft.files["rows"]
        self.close = self._draft.close

    def earlier(self) -> dict[str, Any] | None:
        """An interrupted run's count of `rows`, their `digest` and `bytes`, and the settings that have `changed`."""
        draft = self._draft
        if not draft.commits:
            return None
        changed = [name for name, value in draft.settings.items() if draft.earlier_settings.get(name) != value]
        return draft.commits[-1] | {"bytes": draft.commits[-1]["sizes"]["rows"], "changed": changed}

    def keep(self, size: int) -> None:
        """Resumes the interrupted run if `size` is its `bytes`, and starts again if `size` is 0."""
        self._draft.rewind(len(self._draft.commits) if size else 0)

    def add(self, lines: bytes, rows: int, digest: str) -> None:
        """Appends and commits `lines`. `rows` and `digest` cover all the input so far."""
        self.file.write(lines)
        self._draft.commit(self._draft.snapshot(rows=rows, digest=digest))

    def publish(self) -> None:
        self._draft.publish({"rows": self.output})
