"""An output that is still being written, which a later run can resume."""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.errors import UserError
from megalm.files import atomic_write, fsync

DRAFT_VERSION = 1


class Draft:
    def __init__(self, output: Path, recipe: dict[str, Any]) -> None:
        """`recipe` is everything but the rows that the scores depend on."""
        self.output, self.recipe = output, json.loads(json.dumps(recipe))
        self.path, self.note = (output.with_name(f".{output.name}.{end}") for end in ("scoring", "scoring.json"))
        output.parent.mkdir(parents=True, exist_ok=True)
        self.file = self.path.open("ab")
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.file.close()
            raise UserError(f"another job is writing {output}. Wait for it, or name another --output.") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def earlier(self) -> dict[str, Any] | None:
        """The note of a run that was cut short: `rows`, their `digest`, and the names of what has `changed`."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(self.note.read_bytes())
            if note["version"] == DRAFT_VERSION and note["bytes"] <= self.path.stat().st_size:
                changed = [name for name, value in self.recipe.items() if note["recipe"].get(name) != value]
                return {name: note[name] for name in ("rows", "bytes", "digest")} | {"changed": changed}
        return None

    def keep(self, size: int) -> None:
        """Drops what was written after the note."""
        if not size:
            self.note.unlink(missing_ok=True)
        self.file.truncate(size)

    def add(self, lines: bytes, rows: int, digest: str) -> None:
        """`rows` and `digest` are of all the input so far."""
        self.file.write(lines)
        self.file.flush()
        os.fsync(self.file.fileno())
        note = {"version": DRAFT_VERSION, "recipe": self.recipe, "rows": rows, "digest": digest}
        with atomic_write(self.note) as aside:
            aside.write_text(json.dumps(note | {"bytes": self.path.stat().st_size}))

    def publish(self) -> None:
        self.path.replace(self.output)
        self.note.unlink(missing_ok=True)
        fsync(self.output.parent)

    def close(self) -> None:
        if not self.note.exists():
            self.path.unlink(missing_ok=True)
        self.file.close()
