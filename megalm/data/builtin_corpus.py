"""A small corpus that needs no download: the documentation and source that ship with Python."""

import hashlib
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from megalm.data.pretraining.indexed import write_index

PACKAGES = ("asyncio", "collections", "concurrent", "email", "http", "importlib", "json", "logging", "urllib", "xml")
DOCUMENT_CHARACTERS = 4000
END_OF_DOCUMENT = 256


def documents() -> Iterator[str]:
    """A few megabytes of Python's own documentation and source, shuffled the same way for each Python version."""
    pieces = {piece for text in _texts() for piece in _cut(text)}
    yield from sorted(pieces, key=lambda piece: hashlib.sha256(piece.encode()).digest())


def write_bytes(prefix: Path) -> Path:
    """Writes the documents as .bin/.idx with one token for each byte, so that no tokenizer is needed."""
    rows = [np.append(np.frombuffer(text.encode(), np.uint8), np.uint16(END_OF_DOCUMENT)) for text in documents()]
    np.concatenate(rows).astype("<u2").tofile(f"{prefix}.bin")
    write_index(Path(f"{prefix}.idx"), np.dtype("<u2"), np.array([len(row) for row in rows]))
    return prefix


def _texts() -> Iterator[str]:
    yield from topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    # Leaves out _sysconfigdata and the like, which describe the machine that built Python.
    for path in (*library.glob("[a-z]*.py"), *(path for name in PACKAGES for path in (library / name).rglob("*.py"))):
        if path.name != "sitecustomize.py":
            yield path.read_text(encoding="utf-8", errors="replace")


def _cut(text: str) -> Iterator[str]:
    """Splits text at blank lines into documents of about DOCUMENT_CHARACTERS."""
    while text := text.strip("\n"):
        end = text.find("\n\n", DOCUMENT_CHARACTERS)
        piece, text = (text[:end], text[end:]) if end > 0 else (text, "")
        if piece.strip():
            yield piece
