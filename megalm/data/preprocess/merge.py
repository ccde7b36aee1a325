"""Merges .bin/.idx data sets into one, in bounded memory."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from megalm.data.datafile import recent_files
from megalm.data.pretraining.indexed import CODES, Indexed, chunks, open_indexed, write_index
from megalm.data.pretraining.record import Record, read_record, record_path, record_text
from megalm.data.pretraining.sources import common_record
from megalm.errors import UserError
from megalm.files import atomic_write, explaining_full_disk, fsync

KEPT = "The inputs and any earlier output are unchanged. Free some space, or choose another --output-prefix"


def open_inputs(prefixes: Sequence[str], output: str, overwrite: bool) -> tuple[list[Indexed], Record | None]:
    """Opens the inputs and finds their common tokenizer record. Refuses a merge that would lose data."""
    opener = recent_files()
    files = [open_indexed(prefix, opener) for prefix in prefixes]
    for suffix in (".bin", ".idx"):
        target = Path(output + suffix)
        if target.exists() and any(target.samefile(prefix + suffix) for prefix in prefixes):
            raise UserError(f"{target} is one of the inputs. Choose another --output-prefix.")
        if target.exists() and not overwrite:
            raise UserError(f"{target} exists. Choose another --output-prefix, or add --overwrite.")
    if multimodal := [file.prefix for file in files if file.has_modes]:
        raise UserError(f"{multimodal[0]} is multimodal, and a merge would lose its modes. Leave it out.")
    records = [read_record(prefix) for prefix in prefixes]
    record = common_record(zip(prefixes, records, strict=True))
    if record is None or None in records:
        return files, None
    if len({other.eod for other in records if other}) > 1:
        raise UserError("the inputs end their documents with different tokens. Preprocess them with one --eod-token.")
    return files, replace(record, appended_eod=all(other and other.appended_eod for other in records))


def merge(files: Sequence[Indexed], record: Record | None, output: str, progress: Callable[[int], object]) -> None:
    """Writes the narrowest dtype that holds every input's. `progress` gets the token count of each copied block."""
    dtype = np.result_type(*(file.dtype for file in files))
    dtype = dtype if dtype in CODES else np.dtype("<i8")
    index_path = Path(output + ".idx")
    # The contexts exit in reverse, so the .idx is renamed last and a partial merge cannot be opened.
    with (
        explaining_full_disk(f"{output}.bin and .idx", KEPT),
        atomic_write(index_path) as index,
        atomic_write(Path(output + ".bin")) as tokens,
    ):
        for file in files:
            file.verify()
        lengths = _spooled(index.parent, "<i4", (file.lengths[part] for file in files for part in chunks(file.count)))
        write_index(index, dtype, lengths, _spooled(index.parent, "<i8", _document_indices(files)))
        with tokens.open("wb") as target:
            for file in files:
                for part in chunks(file.token_count, 1 << 22):
                    target.write(file.tokens[part].astype(dtype, copy=False).data)
                    progress(part.stop - part.start)
        fsync(tokens)  # Everything that needs space comes before an old data set is touched.
        fsync(index)
        if record:
            with atomic_write(record_path(output)) as temporary:
                temporary.write_text(record_text(record, index.parent, tokens, index))
        else:
            record_path(output).unlink(missing_ok=True)
        index_path.unlink(missing_ok=True)


def _document_indices(files: Sequence[Indexed]) -> Iterator[np.ndarray]:
    yield np.zeros(1, np.int64)
    offset = 0
    for file in files:
        starts = file.documents
        ascending = all((np.diff(starts[part.start : part.stop + 1]) >= 0).all() for part in chunks(len(starts)))
        if not (len(starts) and starts[:1] == 0 and starts[-1:] == file.count and ascending):
            raise UserError(f"{file.prefix}.idx has a damaged list of documents. Copy or preprocess it again.")
        yield from (offset + starts[part.start + 1 : part.stop + 1] for part in chunks(len(starts) - 1))
        offset += file.count


def _spooled(folder: Path, dtype: str, parts: Iterable[np.ndarray]) -> np.ndarray:
    with tempfile.TemporaryFile(dir=folder) as file:  # The memory map keeps the file's content after it is closed.
        file.writelines(part.astype(dtype).tobytes() for part in parts)
        file.flush()
        return np.memmap(file, dtype, "r") if file.tell() else np.zeros(0, dtype)
