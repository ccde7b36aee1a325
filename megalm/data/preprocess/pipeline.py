"""Text to .bin/.idx: this process reads and writes in order, and worker processes tokenize."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import numpy as np

from megalm.data.preprocess.config import PreprocessConfig
from megalm.data.preprocess.draft import LENGTH, Draft, Totals
from megalm.data.preprocess.word_cache import WordCache
from megalm.data.pretraining.indexed import token_dtype
from megalm.data.pretraining.record import Record, folder_name, keep_tokenizer, record_path
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.reader import Reader
from megalm.errors import UserError
from megalm.tokenizer.load import Tokenizer, load_tokenizer


class Progress:
    def __init__(self, inputs: Sequence[Input], kept: int, interval: int) -> None:
        sizes = [source.size() for source in inputs]
        self.total = None if None in sizes else sum(filter(None, sizes))
        self.read = sum(filter(None, sizes[:kept]))
        self.interval, self.lines, self.bar = interval, 0, None
        if kept:
            print(f"keeping {kept:,} of {len(inputs):,} inputs from an earlier run", file=sys.stderr)
        if sys.stderr.isatty():
            from tqdm import tqdm

            self.bar = tqdm(total=self.total, initial=self.read, unit="B", unit_scale=True, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def advance(self, count: int) -> None:
        self.read += count

    def show(self, totals: Totals) -> None:
        documents = max(totals.documents)
        counts = f"{documents:,} documents, {sum(totals.tokens):,} tokens"
        if self.bar is not None:
            self.bar.set_postfix_str(counts, refresh=False)
            self.bar.update(self.read - self.bar.n)
        elif documents // self.interval > self.lines:
            self.lines = documents // self.interval
            print(counts + (f", {self.read / self.total:.0%} of the input read" if self.total else ""), file=sys.stderr)


T = TypeVar("T")
JOBS_AHEAD = 4  # For each worker: enough to ride out one long document, and what bounds the memory.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Processes that each run `work`. The standard pools' workers would outlive a killed parent."""

    def __init__(self, work: Callable[[Any], Any], count: int) -> None:
        # A fork shares the loaded tokenizer and starts at once, but is not safe on macOS.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.idle: SimpleQueue[Connection] = SimpleQueue()
        self.processes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(work, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.idle.put(ours)
        self.callers = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        self.callers.shutdown(cancel_futures=True)
        for process in self.processes:
            process.join()

    def map(self, jobs: Iterable[tuple[T, Any]]) -> Iterator[tuple[T, Any]]:
        """For each (label, argument), the label and `work(argument)`. If `jobs` fails, those before it still finish."""
        pending: deque[tuple[T, Future[Any]]] = deque()
        jobs, failure = iter(jobs), None
        while True:
            try:
                label, argument = next(jobs)
            except StopIteration:
                break
            except (UserError, OSError) as error:
                failure = error
                break
            pending.append((label, self.callers.submit(self._call, argument)))
            while pending and (len(pending) >= JOBS_AHEAD * len(self.processes) or pending[0][1].done()):
                label, future = pending.popleft()
                yield label, future.result()
        for label, future in pending:
            yield label, future.result()
        if failure:
            raise failure

    def _call(self, argument: Any) -> Any:
        connection = self.idle.get()
        try:
            connection.send(argument)
            result = connection.recv()
        except (EOFError, OSError):
            raise UserError(
                "a tokenizing process died, most likely for lack of memory. Use fewer --workers, or a lower "
                "--max-record-mb with --skip-bad-lines."
            ) from None
        finally:
            self.idle.put(connection)
        if isinstance(result, UserError):
            raise result
        return result


def _serve(work: Callable[[Any], Any], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        while True:
            argument = connection.recv()
            try:
                result = work(argument)
            except Exception as error:  # tokenizers raises plain Exception.
                result = UserError(f"the tokenizer failed on the input ({error!r}).")
            connection.send(result)
    except (EOFError, OSError):
        return


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


JOB_CHARACTERS, JOB_ROWS = 1 << 17, 4096
Encoded = list[tuple[np.ndarray, np.ndarray]]  # For each key, the tokens and each document's length.


@dataclass(frozen=True)
class Summary:
    prefixes: list[Path]
    totals: Totals
    inputs: int
    kept_inputs: int
    bad_examples: list[str]


@dataclass
class EncodedBatch:
    """Rows of one input. A job has several when inputs are small."""

    rows: int = 0
    bad: int = 0
    ends: int | None = None  # The input's number, in its last part.


@dataclass
class PreprocessPlan:
    parts: list[EncodedBatch] = field(default_factory=list)
    texts: list[list[list[str]]] = field(default_factory=list)  # By part, row and key.
    size: int = 0

    def begin_part(self) -> None:
        self.parts.append(EncodedBatch())
        self.texts.append([])


class Encoder:
    """What a worker does with a job's texts. `before` and `after` go around each document."""

    def __init__(self, tokenizer: Tokenizer, keys: int, before: list[int], after: list[int]) -> None:
        self.tokenizer, self.keys, self.before, self.after = tokenizer, keys, before, after
        self.dtype = token_dtype(tokenizer.vocab_size)
        self.words = WordCache(tokenizer, self.dtype.char)

    def __call__(self, parts: Sequence[Sequence[Sequence[str]]]) -> list[Encoded]:
        texts = [row[key] for rows in parts for key in range(self.keys) for row in rows]
        encoded = iter(self.words.encode(texts))
        return [[self._joined(islice(encoded, len(rows))) for _ in range(self.keys)] for rows in parts]

    def _joined(self, encoded: Iterable[bytes]) -> tuple[np.ndarray, np.ndarray]:
        before, after = (np.array(ids, self.dtype).tobytes() for ids in (self.before, self.after))
        documents = [before + tokens + after for tokens in encoded if tokens]
        lengths = np.array([len(tokens) // self.dtype.itemsize for tokens in documents], LENGTH)
        return np.frombuffer(b"".join(documents), self.dtype), lengths


def preprocess(config: PreprocessConfig) -> Summary:
    stem = Path(config.stem).expanduser()
    prefixes = [Path(f"{stem}_{key}_document") for key in config.json_keys]
    inputs = _share(list_inputs(config.input, config.reading), *config.shard_of())
    _check_outputs(prefixes, inputs, config.overwrite)
    encoder = _encoder(config)
    tokenizer, files = encoder.tokenizer, encoder.tokenizer.files()
    reading = asdict(config.reading)
    skipping = [reading.pop("skip_bad_lines"), reading.pop("max_record_mb")]
    settings = [folder_name(files), encoder.before, encoder.after, config.json_keys, reading]
    identities = [_identity(source) for source in inputs]
    reader = Reader(config.reading, config.json_keys)
    with (
        Workers(encoder, config.workers or usable_cores()) as workers,
        Draft(stem, len(prefixes), encoder.dtype, settings, skipping) as draft,
    ):
        draft.resume(identities)
        kept = draft.finished
        with Progress(inputs, kept, config.log_interval) as progress:
            reader.on_bytes = progress.advance
            for parts, results in workers.map((job.parts, job.texts) for job in _jobs(reader, inputs, kept)):
                finished = []
                for part, encoded in zip(parts, results, strict=True):
                    draft.append(encoded, part.rows, part.bad)
                    if part.ends is not None:
                        finished.append((identities[part.ends], draft.totals))
                if finished:
                    draft.commit(finished)
                progress.show(draft.totals)
        _check_documents(draft, config.json_keys, reader.examples)
        copy = keep_tokenizer(files, stem.parent)
        draft.publish(
            prefixes, Record(tokenizer.fingerprint, tokenizer.vocab_size, tokenizer.eod, config.append_eod, copy)
        )
    return Summary(prefixes, draft.totals, len(inputs), kept, reader.examples)


def _share(inputs: list[Input], shard: int, shards: int) -> list[Input]:
    """A run of neighbours, so that the shards joined in order equal one run over everything."""
    if shards > len(inputs):
        raise UserError(f"--shard shares out whole inputs, and there are {len(inputs)}. Use an N of at most that.")
    return inputs[len(inputs) * shard // shards : len(inputs) * (shard + 1) // shards]


def _check_outputs(prefixes: Sequence[Path], inputs: Sequence[Input], overwrite: bool) -> None:
    data = [Path(f"{prefix}{suffix}") for prefix in prefixes for suffix in (".bin", ".idx")]
    for path in filter(Path.exists, [*data, *map(record_path, prefixes)]):
        if path.is_dir() or any(not source.on_hub and path.samefile(source.name) for source in inputs):
            raise UserError(
                f"the output {path} is {'a folder' if path.is_dir() else 'an input'}. Change --output-prefix."
            )
        if path in data and not overwrite:
            raise UserError(f"{path} exists. Replace it with --overwrite, or change --output-prefix.")


def _encoder(config: PreprocessConfig) -> Encoder:
    tokenizer = load_tokenizer(config.tokenizer)
    assert tokenizer is not None  # The configuration refuses flags that name none.
    before, after = [], []
    if config.starts_with_bos:
        if tokenizer.bos is None:
            raise UserError("the tokenizer names no BOS token. Give --no-prepend-bos, or set its bos_token.")
        before.append(tokenizer.bos)
    if config.append_eod:
        if tokenizer.eod is None:
            raise UserError(f"--append-eod needs an end token, and the tokenizer names none. {tokenizer.eod_advice()}")
        after.append(tokenizer.eod)
    return Encoder(tokenizer, len(config.json_keys), before, after)


def _identity(source: Input) -> list[Any] | None:
    """What must be unchanged for a rerun to keep the input's tokens. Pipes and the hub cannot vouch for that."""
    if source.size() is None:
        return None
    status = os.stat(source.name)
    return [os.path.abspath(source.name), status.st_size, status.st_mtime_ns]


def _jobs(reader: Reader, inputs: Sequence[Input], first: int) -> Iterator[PreprocessPlan]:
    job = PreprocessPlan()
    for number in range(first, len(inputs)):
        job.begin_part()
        skipped = reader.skipped
        try:
            for texts in reader.texts(inputs[number]):
                if job.size >= JOB_CHARACTERS:
                    yield job
                    job = PreprocessPlan()
                    job.begin_part()
                job.parts[-1].rows += 1
                job.texts[-1].append(texts)
                job.size += sum(map(len, texts)) + JOB_CHARACTERS // JOB_ROWS
        except UserError:
            yield job  # It may end earlier inputs, which the rerun then keeps.
            raise
        job.parts[-1].bad, job.parts[-1].ends = reader.skipped - skipped, number
    yield job


def _check_documents(draft: Draft, keys: Sequence[str], bad_examples: Sequence[str]) -> None:
    for key, documents in zip(keys, draft.totals.documents, strict=True):
        if not documents:
            draft.discard()
            counts = f"{draft.totals.rows:,} records are empty and {draft.totals.bad:,} are bad"
            first = f" The first: {bad_examples[0]}." if bad_examples else ""
            raise UserError(f"the input has no text under {key!r}: {counts}.{first}")
