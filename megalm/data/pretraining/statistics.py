"""Document and token counts of a tokenized data set, and a check that its document boundaries can be found."""

from dataclasses import dataclass, field

import numpy as np

from megalm.config.data import MaskFlags
from megalm.data.pretraining.mds import Mds
from megalm.data.pretraining.samples import RowSamples, Samples
from megalm.data.pretraining.sources import DataSource
from megalm.errors import UserError

EDGES = 2 ** np.arange(33, dtype=np.int64)
PROBES = 32
PROBED_PARTS = (slice(1), slice(-(1 << 20), None))  # A document's first token, and its end.
COUNTED_ROWS = 4096


@dataclass
class Census:
    # Entry k counts the documents whose length has k binary digits.
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(len(EDGES) + 1, np.int64))
    tokens: int = 0
    longest: int = 0
    longest_row: int = 0
    cut: int = 0  # The tokens of MDS rows that lie beyond the sequence length.
    masked: int = 0  # The tokens that an MDS mask excludes from the loss.

    @property
    def documents(self) -> int:
        return int(self.histogram.sum())

    def add(self, lengths: np.ndarray) -> None:
        self.histogram += np.bincount(EDGES.searchsorted(lengths, "right"), minlength=len(self.histogram))
        self.tokens += int(lengths.sum(dtype=np.int64))
        self.longest = max(self.longest, int(lengths.max(initial=0)))


def take_census(source: DataSource, seq_length: int | None) -> Census:
    census = Census()
    if not isinstance(source, Mds):
        for lengths in source.length_chunks():
            census.add(lengths)
        return census
    for row in source.scan():
        census.add(np.array([len(row.tokens)]) if row.ends is None else np.diff(row.ends, prepend=0))
        census.longest_row = max(census.longest_row, len(row.tokens))
        census.cut += max(len(row.tokens) - seq_length - 1, 0) if seq_length else 0
        census.masked += 0 if row.mask is None else int((row.mask == 0).sum())
    return census


def check_boundaries(source: DataSource, masks: MaskFlags, eod: int | None) -> None:
    """Refuses document masks on a source that does not show where its documents end."""
    if not masks.document_flags or not source.count or (isinstance(source, Mds) and source.has_boundaries):
        return
    flags = " ".join(masks.document_flags)
    if eod is None:
        remedy = "Give --eod-token, or a tokenizer that has an end token"
        raise UserError(f"for {flags}, the token that ends the documents of {source.name} must be known. {remedy}.")
    if isinstance(source, Mds):
        probed = (source[number].tokens for number in _probed_rows(range(source.count)))
    else:
        evenly_spaced = ((source.count - 1) * probe // PROBES for probe in range(PROBES + 1))
        numbers = sorted({*range(min(source.count, PROBES)), *evenly_spaced})
        probed = (np.concatenate(source.read([(number, part) for part in PROBED_PARTS])) for number in numbers)
    # Without --append-eod, the token marks boundaries only if every document has it, for example as its BOS.
    record = source.record
    enough = all if record and record.eod == eod and not record.appended_eod else any
    if not enough((tokens == eod).any() for tokens in probed if len(tokens)):
        raise UserError(
            f"the documents of {source.name} do not end with token {eod}, so {flags} cannot find them. "
            "Preprocess with --append-eod, or give the right --eod-token."
        )


def describe_size(samples: Samples, seq_length: int) -> str:
    """The token count for the start-up log. For a large MDS folder it is estimated from a few rows."""
    if not isinstance(samples, RowSamples):
        return f"{samples.source.token_count(samples.numbers):,} tokens in {len(samples.numbers):,} documents"
    source, numbers = samples.source, samples.numbers
    probed = numbers if source.small and len(numbers) <= COUNTED_ROWS else _probed_rows(numbers)
    lengths = np.array([len(source[number].tokens) for number in probed])
    tokens = int(lengths.sum()) * len(numbers) // len(probed)
    cut = int(np.maximum(lengths - seq_length - 1, 0).sum()) * len(numbers) // len(probed)
    about = "" if len(probed) == len(numbers) else "about "
    return f"{about}{tokens:,} tokens in {len(numbers):,} rows, {about}{cut:,} of them cut by --seq-length"


def _probed_rows(numbers: range) -> list[int]:
    """Rows to probe, in two consecutive runs, because each shard that is touched may have to be decompressed."""
    return sorted({*numbers[:PROBES], *numbers[len(numbers) // 2 :][:PROBES]})
