"""Reads Parquet, Arrow (the format of `save_to_disk`), and data sets on the Hugging Face hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

from megalm.data.readers.inputs import Input
from megalm.data.readers.row import BadRow, Row, Rows, missing_keys
from megalm.data.readers.streams import BAD_ENCODING
from megalm.errors import UserError

PARQUET = (b"PAR1\x15", b"PAR1\x19")  # The fifth byte tells Parquet from text that starts with PAR1.
ARROW_FILE = b"ARROW1\0\0"
ARROW_STREAM = b"\xff\xff\xff\xff"
BATCH_ROWS = 128
BATCH_BYTES = 1 << 20  # A batch has fewer rows if they are so large that it would exceed this.


def is_table(head: bytes) -> bool:
    return head.startswith((*PARQUET, ARROW_FILE, ARROW_STREAM))


def table_rows(file: BinaryIO, name: str, keys: Sequence[str], only_keys: bool) -> Rows:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"{name} is Parquet or Arrow, which needs `pip install pyarrow`.") from None
    try:
        slices = chain.from_iterable(map(_slices, _batches(file, name, keys, only_keys)))
        for number, fields in enumerate(chain.from_iterable(map(_as_python, slices)), 1):
            row = Row(fields or {}, name, number, "table")
            yield row if fields is not None else BadRow(row.where, BAD_ENCODING.partition(".")[0])
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{name} is a damaged or incomplete Parquet or Arrow file ({cause}).") from None


def _batches(file: BinaryIO, name: str, keys: Sequence[str], only_keys: bool) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    columns = list(keys) if only_keys else None
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    if head.startswith(PARQUET):
        # `buffer_size` makes pyarrow read a large row group one page at a time.
        reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = _parquet_batches(reader, columns)
    elif head == ARROW_FILE:
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(file)
    names = (reader.schema_arrow if head.startswith(PARQUET) else reader.schema).names
    if not set(keys) <= set(names):
        raise UserError(f"{name}: {missing_keys(keys, names)}.")
    for batch in batches:
        batch.validate()
        yield batch.select(columns) if columns else batch


def _parquet_batches(reader: Any, columns: list[str] | None) -> Iterator[Any]:
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        size = _batch_rows(group.num_rows, group.total_byte_size)
        yield from reader.iter_batches(size, [index], columns, use_threads=False)


def _slices(batch: Any) -> Iterator[Any]:
    size = _batch_rows(len(batch), batch.nbytes)
    return (batch.slice(start, size) for start in range(0, len(batch), size))


def _batch_rows(rows: int, total_bytes: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(total_bytes, 1)))


def _as_python(batch: Any) -> list[dict[str, Any] | None]:
    """The batch's rows as dicts, with None for a row that has a string that is not UTF-8."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        return [None] if len(batch) == 1 else [_as_python(batch.slice(row, 1))[0] for row in range(len(batch))]


def hub_rows(source: Input) -> Iterator[Row]:
    """Streams a data set from the hub, without storing it on disk."""
    with hub_errors(source.name, "Check the name, --dataset-config and --dataset-split"):
        import datasets

        rows = datasets.load_dataset(source.name, source.config, split=source.split, streaming=True)
        for number, fields in enumerate(rows, 1):
            yield Row(fields, source.name, number, "table")


@contextmanager
def hub_errors(name: str, advice: str) -> Iterator[None]:
    """Turns a failure to import `datasets`, or to read the data set `name` with it, into a UserError."""
    try:
        yield
    except Exception as error:  # `datasets` raises its own errors, its HTTP library's and pyarrow's.
        if isinstance(error, ImportError) and error.name == "datasets":
            raise UserError(f"{name} does not exist here, and a hub data set needs `pip install datasets`.") from None
        raise UserError(
            f"{name} does not exist here, and could not be read as a data set on the Hugging Face hub "
            f"({' '.join(str(error).split())[:500]}). {advice}."
        ) from None
