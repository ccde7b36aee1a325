"""PREFIX.record.json, which says which tokenizer made the .bin/.idx pair beside it."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.tokenizer.files import read_files
from megalm.tokenizer.load import Tokenizer, tokenizer_in

VERSION = 1
SUFFIX = ".record.json"
TOKENIZER_FOLDER = re.compile(r"tokenizer-[0-9a-f]{16}")
FIELDS = {"fingerprint": (str,), "vocab_size": (int,), "eod": (int, type(None)), "appended_eod": (bool,)}
STAMP_BLOCKS = 16
STAMP_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Record:
    fingerprint: str
    vocab_size: int
    eod: int | None
    appended_eod: bool
    tokenizer_folder: Path | None = field(default=None, compare=False)

    def tokenizer_files(self) -> dict[str, bytes] | None:
        """The tokenizer's files from the copy beside the data, or None if that copy is missing or was modified."""
        return _intact_files(self.tokenizer_folder) if self.tokenizer_folder else None

    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_in(self.tokenizer_folder) if self.tokenizer_folder and self.tokenizer_files() else None


def record_path(prefix: str | Path) -> Path:
    return Path(f"{prefix}{SUFFIX}")


def read_record(prefix: str | Path) -> Record | None:
    """None if there is no record, or if the .bin/.idx files were replaced after it was written."""
    path = record_path(prefix)
    try:
        entries = json.loads(path.read_bytes())
        if entries["version"] != VERSION:
            raise UserError(f"{path} has version {entries['version']}, and only {VERSION} is known. Upgrade megalm.")
        if entries["data"] != _stamp(Path(f"{prefix}.bin"), Path(f"{prefix}.idx")):
            return None
        if any(type(entries[name]) not in kinds for name, kinds in FIELDS.items()):
            raise TypeError
        copy = entries["tokenizer"]
        folder = path.resolve().parent / copy if TOKENIZER_FOLDER.fullmatch(copy or "") else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Delete it and name the tokenizer with --tokenizer-model.") from None
    return Record(**{name: entries[name] for name in FIELDS}, tokenizer_folder=folder)


def write_record(prefix: str | Path, record: Record) -> None:
    """Writes the record for the pair at `prefix`."""
    with atomic_write(record_path(prefix)) as temporary:
        temporary.write_text(record_text(record, temporary.parent, Path(f"{prefix}.bin"), Path(f"{prefix}.idx")))


def record_text(record: Record, folder: Path, tokens: Path, index: Path) -> str:
    """The record for a .bin and an .idx that are in `folder` or will be moved there. Copies the tokenizer there."""
    files = record.tokenizer_files()
    entries = {
        "version": VERSION,
        **{name: getattr(record, name) for name in FIELDS},
        "tokenizer": keep_tokenizer(files, folder).name if files else None,
        "data": _stamp(tokens, index),
    }
    return json.dumps(entries, indent=2) + "\n"


def keep_tokenizer(files: Mapping[str, bytes], parent: Path) -> Path:
    """Copies a tokenizer's files to a folder named by their hash, so the data sets in `parent` share one copy."""
    folder = parent / folder_name(files)
    if folder.is_dir() and not _intact_files(folder):
        shutil.rmtree(folder)
    if not folder.is_dir():
        try:
            with atomic_write(folder) as temporary:
                temporary.mkdir()
                for name, content in files.items():
                    (temporary / name).write_bytes(content)
        except OSError:
            if not _intact_files(folder):  # If the files are there, another shard's job has just stored them.
                raise
    return folder


def folder_name(files: Mapping[str, bytes]) -> str:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return "tokenizer-" + hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]


def _intact_files(folder: Path) -> dict[str, bytes] | None:
    files = read_files(folder)
    return files if folder_name(files) == folder.name else None


def _stamp(*paths: Path) -> str:
    """A hash of the files' sizes and evenly spaced blocks. It survives copying, and takes constant time."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for block in range(STAMP_BLOCKS):
                file.seek(max(size - STAMP_BLOCK_BYTES, 0) * block // (STAMP_BLOCKS - 1))
                digest.update(file.read(STAMP_BLOCK_BYTES))
    return digest.hexdigest()[:32]
