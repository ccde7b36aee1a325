"""`megalm data inspect`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from megalm.cli.parser import parse
from megalm.config.data import DataFlags, MaskFlags, check_data
from megalm.config.flags import flag
from megalm.config.settings import TokenizerFlags
from megalm.data.example import Example
from megalm.data.pretraining.corpus import Corpus
from megalm.data.pretraining.mds import Mds
from megalm.data.pretraining.sources import DataSource, open_sources
from megalm.data.pretraining.statistics import Census, take_census
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import resolve_tokenizer

ABOUT = "Counts and checks tokenized data, and shows a sample as training would see it."
SHOWN_LENGTH = 256
BAR = 40


@dataclass(frozen=True)
class InspectFlags:
    """Inspect."""

    masks: MaskFlags
    tokenizer: TokenizerFlags
    path: tuple[str, ...] = flag(help="data sets, as for --data-path; each is reported apart", positional=True)
    sample: int = flag(0, "number of the sample to show, in shuffled order", least=0)
    seq_length: int | None = flag(None, f"tokens in the shown sample (default: up to {SHOWN_LENGTH})", least=1)
    seed: int = flag(1234, "seed of the sample order and of the prefix length")
    data_cache_path: str | None = flag(None, "folder for cached indices and decompressed shards")


def main(words: Sequence[str]) -> None:
    flags = parse(InspectFlags, words, "data inspect", ABOUT)
    check_data(DataFlags(), flags.masks)
    for path in flags.path:
        data = DataFlags(train_data_path=(path,), data_cache_path=flags.data_cache_path)
        sources = open_sources(data)
        source, record = sources.parts["train"][0].source, sources.record
        tokenizer, vocabulary = resolve_tokenizer(flags.tokenizer, record, None, "text")
        census = take_census(source, flags.seq_length)
        print(path, *(f"  {line}" for line in (*_counts(source, census, flags), *_histogram(census))), sep="\n")
        if census.tokens < 2:
            continue
        length = flags.seq_length or min(SHOWN_LENGTH, census.tokens - 1)
        vocab_size = vocabulary.size or 2**63  # Without a tokenizer, any id is accepted.
        corpus = Corpus(
            sources, data, flags.masks, seq_length=length, seed=flags.seed, vocab_size=vocab_size, eod=vocabulary.eod
        )
        (example,) = corpus.train([flags.sample])
        print(
            f"  sample {flags.sample}: {len(example.tokens):,} positions, {np.count_nonzero(example.weights):,} scored"
            + ("" if tokenizer else "; name a tokenizer to see text in place of ids")
        )
        print(*(f"    {line}" for line in _sample(example, tokenizer)), sep="\n")


def _counts(source: DataSource, census: Census, flags: InspectFlags) -> Iterator[str]:
    if isinstance(source, Mds):
        yield f"MDS: {source.count:,} rows in {len(source.shards):,} shards, of up to {census.longest_row:,} tokens"
    else:
        types = ", ".join(sorted({file.dtype.name for file in source.files}))
        yield f".bin/.idx: {len(source.files):,} pair{'s' * (len(source.files) > 1)} of {types}"
    mean = census.tokens / max(census.documents, 1)
    yield f"{census.documents:,} documents, {census.tokens:,} tokens; mean {mean:,.1f}, longest {census.longest:,}"
    if isinstance(source, Mds) and flags.seq_length:
        yield f"{census.cut:,} tokens are cut from rows by --seq-length {flags.seq_length}"
    if census.masked:
        yield f"{census.masked:,} tokens have mask 0"
    if record := source.record:
        ending = f"documents end with {record.eod}" if record.appended_eod else "no end token was appended"
        yield f"tokenizer: {record.vocab_size:,} tokens; {ending}"


def _histogram(census: Census) -> Iterator[str]:
    used = np.flatnonzero(census.histogram).tolist()
    if used:
        yield "documents by length:"
        for digits in range(used[0], used[-1] + 1):
            count = int(census.histogram[digits])
            bar = "#" * -(-BAR * count // int(census.histogram.max()))
            yield f"  {2**digits // 2:>9,} to {2**digits - 1:<9,} {count:>13,} {bar}".rstrip()


def _sample(example: Example, tokenizer: Tokenizer | None) -> Iterator[str]:
    """A line for each span of tokens with the same mask. A scored position is scored on the token after it."""
    segments = zip(example.offsets[:-1].tolist(), example.offsets[1:].tolist(), example.prefixes.tolist(), strict=True)
    for start, stop, prefix in segments:
        yield f"attention within {start} to {stop - 1}, from position id {example.positions[start]}"
        kinds = [(place < start + prefix, bool(example.weights[place])) for place in range(start, stop)]
        for (both_ways, scored), run in groupby(kinds):
            ids = example.tokens[start : start + len(list(run))].tolist()
            start += len(ids)
            shown = repr(tokenizer.decode(ids)) if tokenizer else " ".join(map(str, ids))
            yield f"  {'prefix' if both_ways else 'causal'}, {'scored' if scored else 'unscored':8}  {shown}"
