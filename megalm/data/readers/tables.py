"""Parquet, Arrow (which saved Hugging Face data sets are made of), and data sets on the hub."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from megalm.config.data import ReadFlags
from megalm.data.readers.row import BadRow, Row, missing_keys
from megalm.data.readers.streams import BAD_ENCODING
from megalm.errors import UserError

PARQUET = (b"PAR1\x15", b"PAR1\x19")  # With the first byte of a page or footer, since text may start with PAR1.
ARROW_FILE, ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
BATCH_ROWS = 128


def is_table(head: bytes) -> bool:
    return head.startswith((*PARQUET, ARROW_FILE, ARROW_STREAM))


def table_rows(file: BinaryIO, name: str, keys: Sequence[str], only_keys: bool) -> Iterator[Row | BadRow]:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"{name} is Parquet or Arrow, which needs `pip install pyarrow`.") from None
    numbers = itertools.count(1)
    try:
        for batch in _batches(file, name, keys, only_keys):
            for start in range(0, len(batch), BATCH_ROWS):
                for fields in _as_python(batch.slice(start, BATCH_ROWS)):
                    row = Row(fields or {}, name, next(numbers), "row")
                    yield row if fields is not None else BadRow(row.where, BAD_ENCODING.partition(".")[0])
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{name} is a damaged or incomplete Parquet or Arrow file ({cause}).") from None


def _batches(file: BinaryIO, name: str, keys: Sequence[str], only_keys: bool) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    head, columns = file.read(8), list(keys) if only_keys else None
    file.seek(0)
    if head.startswith(PARQUET):
        # With a buffer, a row group of gigabytes is read a page at a time.
        reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names, batches = reader.schema_arrow.names, reader.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
    elif head == ARROW_FILE:
        reader = pyarrow.ipc.open_file(file)
        names, batches = reader.schema.names, map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
        names = batches.schema.names
    if not set(keys) <= set(names):
        raise UserError(f"{name}: {missing_keys(keys, names)}.")
    for batch in batches:
        batch.validate()
        yield batch.select(columns) if columns else batch


def _as_python(batch: Any) -> list[dict[str, Any] | None]:
    """None for each row with a string that is not UTF-8."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        return [None] if len(batch) == 1 else [_as_python(batch.slice(row, 1))[0] for row in range(len(batch))]


def hub_rows(name: str, flags: ReadFlags) -> Iterator[Row]:
    """Streamed, so nothing is kept on disk."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"{name} does not exist here, and a hub data set needs `pip install datasets`.") from None
    try:
        rows = datasets.load_dataset(name, flags.dataset_config, split=flags.dataset_split or "train", streaming=True)
        for number, fields in enumerate(rows, 1):
            yield Row(fields, name, number, "row")
    except Exception as error:  # It raises its own errors, its HTTP library's and pyarrow's.
        raise UserError(
            f"{name} does not exist here, and could not be read as a data set on the Hugging Face hub "
            f"({' '.join(str(error).split())[:500]}). Check the name, --dataset-config and --dataset-split."
        ) from None
