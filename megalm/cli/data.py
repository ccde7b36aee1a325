"""The commands that prepare data: `megalm preprocess`, `train-tokenizer` and `data`."""

import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from tqdm import tqdm

from megalm.config.data import DataFlags, MaskFlags, check_data
from megalm.config.flags import flag, flag_name, flag_values, non_default
from megalm.config.settings import TokenizerFlags
from megalm.data.example import Example
from megalm.data.preprocess import merge, pipeline
from megalm.data.preprocess.config import PreprocessConfig, TrainTokenizerConfig
from megalm.data.pretraining.corpus import Corpus
from megalm.data.pretraining.mds import Mds
from megalm.data.pretraining.sources import DataSource, find_prefixes, open_sources
from megalm.data.pretraining.statistics import Census, take_census
from megalm.data.select import SelectConfig, select
from megalm.errors import UserError
from megalm.tokenizer import train
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import resolve_tokenizer

SHOWN_LENGTH = 256
BAR = 40
# For each command, flags of other projects' scripts, and what to do instead.
KIND_FLAGS = ("tokenizer_type", "model_type", "type")
REPLACED = {"train-tokenizer": dict.fromkeys(KIND_FLAGS, "use --kind bpe or --kind sentencepiece.")}
REPLACED["preprocess"] = {
    "partitions": "use --workers on one machine, and --shard I/N on several.",
    "keep_sequential_samples": "documents always keep their order. Leave it out.",
    **dict.fromkeys(("split_sentences", "lang"), "documents are stored whole, as GPT training needs. Leave it out."),
    "keep_newlines": "line breaks are always kept. Leave it out.",
    "chunk_size": "jobs are sized automatically, by their amount of text. Leave it out.",
    "find_optimal_num_workers": "--workers is one for each core by default.",
    "num_docs": "progress is measured in bytes. Leave it out.",
    "ftfy": "text is tokenized as it is. Clean it beforehand.",
    "vocab_size": "the tokenizer gives the size. Leave it out.",
    **dict.fromkeys(("make_vocab_size_divisible_by", "pad_vocab_size_to"), "training pads the vocabulary. Drop it."),
    "append_bos": "use --prepend-bos.",
    "content_key": "use --json-keys.",
}


def preprocess(config: PreprocessConfig) -> None:
    """Tokenizes text into Megatron's .bin/.idx. After a kill or an error, the same command keeps finished inputs."""
    pipeline.preprocess(config)
    if not config.append_eod:
        print("note: without --append-eod, nothing in the tokens marks where a document ends")


def train_tokenizer(config: TrainTokenizerConfig) -> None:
    """Trains a tokenizer on text, and writes a folder that works as --tokenizer-model and in transformers."""
    trained = train.train_tokenizer(config)
    size = trained.tokenizer.vocab_size
    skips = f"; {trained.bad:,} bad records skipped" if trained.bad else ""
    print(f"{size:,} tokens learned from {trained.documents:,} documents, {trained.characters:,} characters{skips}")
    if size < config.vocab_size:
        print(f"note: the text is too short to fill --vocab-size {config.vocab_size}")
    print(f"use it with --tokenizer-model {shlex.quote(config.output)}")


def select_documents(config: SelectConfig) -> None:
    """Samples documents by a score, up to a token budget, into a file that `megalm preprocess` takes."""
    chosen, corpus, candidates = select(config)
    for example in candidates.reader.examples:
        print(f"skipped {example}", file=sys.stderr)
    print(
        f"{config.output}: {chosen.documents:,} of {corpus.documents:,} documents, "
        f"{chosen.tokens:,} of {corpus.tokens:,} tokens; mean score {chosen.mean:.4g}, against {corpus.mean:.4g}"
    )
    if candidates.unscored or candidates.reader.skipped:
        print(f"left out: {candidates.unscored:,} rows without a score and {candidates.reader.skipped:,} bad records")


@dataclass(frozen=True)
class MergeFlags:
    """Merge."""

    input: tuple[str, ...] = flag(help=".bin/.idx prefixes to merge, in order; folders and globs are sorted by name")
    output_prefix: str = flag(help="path of the merged data set, without .bin or .idx")
    overwrite: bool = flag(False, "replace an existing data set at --output-prefix")


def merge_datasets(flags: MergeFlags) -> None:
    """Joins .bin/.idx data sets into PREFIX.bin and PREFIX.idx."""
    output = os.path.expanduser(flags.output_prefix)
    if os.path.basename(output) in ("", ".", ".."):
        raise UserError(f"--output-prefix needs a file name, as in {os.path.join(output, 'all')}.")
    # Drop duplicates: a shell expands `part*` to both the .bin and the .idx of each prefix.
    prefixes = {os.path.abspath(prefix): prefix for path in flags.input for prefix in find_prefixes(path)}
    files, record = merge.open_inputs(list(prefixes.values()), output, flags.overwrite)
    tokens = sum(file.token_count for file in files)
    with tqdm(total=tokens, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
        merge.merge(files, record, output, bar.update)
    print(f"{sum(file.count for file in files):,} documents, {tokens:,} tokens from {len(files):,} data sets")
    if record is None:
        print("Not every input records its tokenizer, so training on the result needs the tokenizer flags.")
    print(f"--data-path {output}")


@dataclass(frozen=True)
class InspectFlags:
    """Inspect."""

    masks: MaskFlags
    tokenizer: TokenizerFlags
    path: tuple[str, ...] = flag((), "data sets, as for --data-path; each is reported apart", positional=True)
    load: str | None = flag(None, "in place of PATH: a run's folder, whose --step to show", path=True, checkpoint=True)
    step: int | None = flag(None, "with --load, show every sample of this step, counted from 1", least=1)
    sample: int = flag(0, "number of the sample to show, in shuffled order", least=0)
    seq_length: int | None = flag(None, f"tokens in the shown sample (default: up to {SHOWN_LENGTH})", least=1)
    seed: int = flag(1234, "seed of the sample order and of the prefix length")
    data_cache_path: str | None = flag(None, "folder for cached indices and decompressed shards")


def inspect(flags: InspectFlags) -> None:
    """Counts and checks tokenized data, and shows a sample as training would see it, or all those of a run's step."""
    if flags.load or flags.step:
        return _inspect_step(flags)
    if not flags.path:
        raise UserError("PATH is required, or else --load RUN with --step N.")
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
        hint = "" if tokenizer else "; name a tokenizer to see text in place of ids"
        scored = np.count_nonzero(example.weights)
        print(f"  sample {flags.sample}: {len(example.tokens):,} positions, {scored:,} scored{hint}")
        print(*(f"    {line}" for line in _sample(example, tokenizer)), sep="\n")


def _inspect_step(flags: InspectFlags) -> None:
    if not (flags.load and flags.step):
        raise UserError("--load and --step go together: a run's folder, and the step to show.")
    overrides = {name: flag_values(flags)[name] for name in non_default(flags) if name not in ("load", "step")}
    if unused := [name for name in overrides if name != "data_cache_path" and name not in vars(flags.tokenizer)]:
        shown = "PATH" if unused[0] == "path" else flag_name(unused[0])
        raise UserError(f"with --load, the run's settings decide the samples. Drop {shown}.")
    from megalm.cli.inspect_step import inspect_step

    inspect_step(flags.load, flags.step, overrides)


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
