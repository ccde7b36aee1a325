"""Text to .bin/.idx. The main process reads and writes in order, and worker processes tokenize."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from megalm.data.draft import DraftFolder
from megalm.data.preprocess.config import PreprocessConfig
from megalm.data.preprocess.word_cache import WordCache
from megalm.data.pretraining.indexed import token_dtype, write_index
from megalm.data.pretraining.record import SUFFIX, Record, folder_name, keep_tokenizer, record_path, record_text
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.reader import Reader
from megalm.data.workers import process_map
from megalm.errors import UserError
from megalm.files import explaining_full_disk, fsync
from megalm.tokenizer.load import load_tokenizer

JOB_CHARACTERS = 1 << 17
JOB_ROWS = 4096
LENGTH_DTYPE = np.dtype("<i4")


@dataclass
class Chunk:
    """Consecutive rows of one input. A worker's job is a list of chunks, so that small inputs share a job."""

    texts: list[list[str]] = field(default_factory=list)  # By row and JSON key. The worker empties the list.
    encoded: dict[str, bytes] = field(default_factory=dict)  # From the worker: bytes to append to each draft file.
    rows: int = 0
    bad_rows: int = 0
    ends_input: int | None = None  # In an input's last chunk, the input's index.


class DocumentEncoder:
    """Tokenizes a job in a worker, and adds the BOS and end-of-document tokens. Empty documents are dropped."""

    def __init__(self, config: PreprocessConfig) -> None:
        tokenizer = load_tokenizer(config.tokenizer)
        assert tokenizer is not None  # PreprocessConfig refuses flags that name no tokenizer.
        if config.starts_with_bos and tokenizer.bos is None:
            raise UserError("the tokenizer names no BOS token. Give --no-prepend-bos, or set its bos_token.")
        if config.append_eod and tokenizer.eod is None:
            raise UserError(f"--append-eod needs an end token, and the tokenizer names none. {tokenizer.eod_advice()}")
        self.tokenizer = tokenizer
        self.keys = range(len(config.json_keys))
        self.bos = [tokenizer.bos] if config.starts_with_bos else []
        self.eod = [tokenizer.eod] if config.append_eod else []
        self.dtype = token_dtype(tokenizer.vocab_size)
        self.word_cache = WordCache(tokenizer, self.dtype.char)

    def __call__(self, job: list[Chunk]) -> list[Chunk]:
        texts = [row[key] for chunk in job for key in self.keys for row in chunk.texts]
        try:
            encoded = iter(self.word_cache.encode(texts))
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise UserError(f"the tokenizer failed on the input ({error!r}).") from None
        bos, eod = (np.array(ids, self.dtype).tobytes() for ids in (self.bos, self.eod))
        for chunk in job:
            chunk.rows = len(chunk.texts)
            chunk.texts = []
            for key in self.keys:
                documents = [bos + tokens + eod for tokens in islice(encoded, chunk.rows) if tokens]
                lengths = [len(document) // self.dtype.itemsize for document in documents]
                chunk.encoded[f"{key}.tokens"] = b"".join(documents)
                chunk.encoded[f"{key}.lengths"] = np.array(lengths, LENGTH_DTYPE).tobytes()
        return job


class Output:
    """The .bin/.idx files being written: a draft with a commit for each finished input, and the totals so far."""

    def __init__(self, config: PreprocessConfig, stem: Path, inputs: Sequence[Input], encoder: DocumentEncoder) -> None:
        self.dtype = encoder.dtype
        self.keys = encoder.keys
        self.stamps = [_stamp(source) for source in inputs]
        self.rows = self.bad_rows = 0
        read_flags = asdict(config.reading)
        # These flags decide only which rows are bad, so a change in them matters only from the first bad row on.
        self.skip_flags = [read_flags.pop("skip_bad_lines"), read_flags.pop("max_record_mb")]
        settings = [folder_name(encoder.tokenizer.files()), encoder.bos, encoder.eod, config.json_keys, read_flags]
        names = [f"{key}.{kind}" for key in self.keys for kind in ("tokens", "lengths")]
        locked = f"another run is writing {stem}. Wait for it, or share work by --shard."
        self.draft = DraftFolder(_draft_path(stem), names, settings, locked)
        self.close = self.draft.close

    def resume(self) -> int:
        """Keeps the leading inputs that an earlier run finished and that are unchanged, and returns their number."""
        if self.draft.commits and self.draft.earlier_settings != self.draft.settings:
            print("starting afresh: the unfinished run had another tokenizer or other settings", file=sys.stderr)
            self.draft.rewind(0)
        resumed = 0
        for stamp, commit in zip(self.stamps, self.draft.commits, strict=False):
            if not stamp or commit["input"] != stamp or (commit["bad_rows"] and commit["skipping"] != self.skip_flags):
                break
            self.rows, self.bad_rows = commit["rows"], commit["bad_rows"]
            resumed += 1
        self.draft.rewind(resumed)
        return resumed

    def append(self, job: list[Chunk]) -> None:
        finished = []
        for chunk in job:
            for name, content in chunk.encoded.items():
                self.draft.files[name].write(content)
            self.rows += chunk.rows
            self.bad_rows += chunk.bad_rows
            if chunk.ends_input is not None:
                state = {"input": self.stamps[chunk.ends_input], "rows": self.rows, "bad_rows": self.bad_rows}
                finished.append(self.draft.snapshot(**state, skipping=self.skip_flags))
        if finished:
            self.draft.commit(*finished)

    def documents(self) -> list[int]:
        return [self.draft.files[f"{key}.lengths"].tell() // LENGTH_DTYPE.itemsize for key in self.keys]

    def tokens(self) -> list[int]:
        return [self.draft.files[f"{key}.tokens"].tell() // self.dtype.itemsize for key in self.keys]

    def publish(self, prefixes: Sequence[Path], record: Record) -> None:
        """A data set cannot be opened without its .idx, so an old .idx goes first and the new one appears last."""
        folder = self.draft.folder
        for key in self.keys:  # Everything that needs space comes before an old data set is touched.
            tokens, index = folder / f"{key}.tokens", folder / f"{key}.index"
            write_index(index, self.dtype, np.memmap(folder / f"{key}.lengths", LENGTH_DTYPE, "r"))
            (folder / f"{key}.record").write_text(record_text(record, folder.parent, tokens, index))
            fsync(index)
            fsync(folder / f"{key}.record")
        for prefix in prefixes:
            Path(f"{prefix}.idx").unlink(missing_ok=True)
        suffixes = {"record": SUFFIX, "tokens": ".bin", "index": ".idx"}
        self.draft.publish(
            {f"{key}.{kind}": Path(f"{prefixes[key]}{suffixes[kind]}") for kind in suffixes for key in self.keys}
        )


class Progress:
    """A progress bar on a terminal, and otherwise a line every `interval` documents."""

    def __init__(self, inputs: Sequence[Input], resumed: int, interval: int) -> None:
        sizes = [source.size() for source in inputs]
        size = None if None in sizes else sum(filter(None, sizes))
        self.bytes_read = done = sum(filter(None, sizes[:resumed]))
        self.interval = interval
        self.intervals_logged = 0
        self.bar = tqdm(total=size, initial=done, unit="B", unit_scale=True, dynamic_ncols=True, disable=None)

    def advance(self, count: int) -> None:
        self.bytes_read += count

    def show(self, documents: int, tokens: int) -> None:
        counts = f"{documents:,} documents, {tokens:,} tokens"
        if not self.bar.disable:
            self.bar.set_postfix_str(counts, refresh=False)
            self.bar.update(self.bytes_read - self.bar.n)
        elif documents // self.interval > self.intervals_logged:
            self.intervals_logged = documents // self.interval
            share = f", {self.bytes_read / self.bar.total:.0%} of the input read" if self.bar.total else ""
            print(counts + share, file=sys.stderr)


def default_workers() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def preprocess(config: PreprocessConfig, summarize: bool = True) -> None:
    start = time.monotonic()
    stem = Path(config.stem).expanduser()
    prefixes = [Path(f"{stem}_{key}_document") for key in config.json_keys]
    inputs = _inputs_of_shard(list_inputs(config.input, config.reading), *config.shard_of())
    _check_outputs(prefixes, inputs, config.overwrite)
    encoder = DocumentEncoder(config)
    tokenizer = encoder.tokenizer
    reader = Reader(config.reading, config.json_keys)
    kept = (
        f"Any earlier output is unchanged, and the inputs that were finished are kept in {_draft_path(stem)}. "
        "Free some space and run the same command again"
    )
    with (
        explaining_full_disk(f"{prefixes[0]}.bin and .idx", kept),
        process_map(encoder, config.workers or default_workers()) as tokenize,
        closing(Output(config, stem, inputs, encoder)) as output,
    ):
        if resumed := output.resume():
            print(f"keeping {resumed:,} of {len(inputs):,} inputs from an earlier run", file=sys.stderr)
        progress = Progress(inputs, resumed, config.log_interval)
        reader.on_bytes = progress.advance
        with progress.bar:
            for job in tokenize(_jobs(reader, inputs, resumed)):
                output.append(job)
                progress.show(max(output.documents()), sum(output.tokens()))
        for key, documents in zip(config.json_keys, output.documents(), strict=True):
            if not documents:
                output.draft.rewind(0)
                counts = f"{output.rows:,} records are empty and {output.bad_rows:,} are bad"
                first = f" The first: {reader.examples[0]}." if reader.examples else ""
                raise UserError(f"the input has no text under {key!r}: {counts}.{first}")
        copy = keep_tokenizer(tokenizer.files(), stem.parent)
        record = Record(tokenizer.fingerprint, tokenizer.vocab_size, tokenizer.eod, config.append_eod, copy)
        output.publish(prefixes, record)
        if summarize:
            for example in reader.examples:
                print(f"skipped {example}", file=sys.stderr)
            for prefix, documents, tokens in zip(prefixes, output.documents(), output.tokens(), strict=True):
                skips = f"{output.rows - documents:,} empty and {output.bad_rows:,} bad records skipped"
                print(f"{prefix}: {documents:,} documents, {tokens:,} tokens; {skips}")
            print(f"{len(inputs):,} {'inputs' if len(inputs) > 1 else 'input'} in {time.monotonic() - start:.1f} s")


def _draft_path(stem: Path) -> Path:
    return stem.with_name(f".{stem.name}.preprocessing")


def _inputs_of_shard(inputs: list[Input], shard: int, shards: int) -> list[Input]:
    """Each shard takes consecutive inputs, so that merging the shards in order equals one run over all inputs."""
    if shards > len(inputs):
        raise UserError(f"--shard shares out whole inputs, and there are {len(inputs)}. Use an N of at most that.")
    return inputs[len(inputs) * shard // shards : len(inputs) * (shard + 1) // shards]


def _check_outputs(prefixes: Sequence[Path], inputs: Sequence[Input], overwrite: bool) -> None:
    data = [Path(f"{prefix}{suffix}") for prefix in prefixes for suffix in (".bin", ".idx")]
    for path in filter(Path.exists, [*data, *map(record_path, prefixes)]):
        if path.is_dir() or any(not source.on_hub and path.samefile(source.name) for source in inputs):
            what = "a folder" if path.is_dir() else "an input"
            raise UserError(f"the output {path} is {what}. Change --output-prefix.")
        if path in data and not overwrite:
            raise UserError(f"{path} exists. Replace it with --overwrite, or change --output-prefix.")


def _stamp(source: Input) -> list[Any] | None:
    """What must be unchanged for a rerun to reuse an input's tokens. Pipes and hub data sets are never reused."""
    if source.size() is None:
        return None
    status = os.stat(source.name)
    return [os.path.abspath(source.name), status.st_size, status.st_mtime_ns]


def _jobs(reader: Reader, inputs: Sequence[Input], first: int) -> Iterator[list[Chunk]]:
    job: list[Chunk] = []
    size = 0
    for index in range(first, len(inputs)):
        job.append(Chunk())
        skipped_before = reader.skipped
        try:
            for texts in reader.texts(inputs[index]):
                if size >= JOB_CHARACTERS:
                    yield job
                    job = [Chunk()]
                    size = 0
                job[-1].texts.append(texts)
                size += sum(map(len, texts)) + JOB_CHARACTERS // JOB_ROWS
        except UserError:
            yield job  # The job may finish earlier inputs, which a rerun then keeps.
            raise
        job[-1].bad_rows = reader.skipped - skipped_before
        job[-1].ends_input = index
    yield job
