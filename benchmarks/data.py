"""Indexing, blending and loading, on sparse stand-ins for a large corpus. Run `python -m benchmarks.data`."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from megalm.config.data import DataFlags, MaskFlags
from megalm.data.pretraining.corpus import Corpus
from megalm.data.pretraining.indexed import write_index
from megalm.data.pretraining.sources import open_sources

SEQ_LENGTH, BATCH, VOCABULARY, EOD = 2048, 16, 50_257, 0
SOURCES = 12
LOADED_DOCUMENTS, LOADED_SAMPLES = 200_000, 16_000
ALL_MASKS = MaskFlags(*[True] * 6)


def write_source(prefix: Path, documents: int, seed: int, filled: bool = False) -> None:
    """Documents of 1 to 1,000 tokens. Unless `filled`, the .bin is a hole, which reads as zeros and takes no disk."""
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, 1001, documents, dtype=np.int32)
    write_index(f"{prefix}.idx", np.uint16, lengths)
    total = int(lengths.sum(dtype=np.int64))
    with open(f"{prefix}.bin", "wb") as file:
        if filled:
            tokens = generator.integers(1, VOCABULARY, total, dtype=np.uint16)
            tokens[lengths.cumsum() - 1] = EOD
            tokens.tofile(file)
        file.truncate(2 * total)


def corpus_of(folder: Path, words: list[str], masks: MaskFlags) -> Corpus:
    data = DataFlags(data_path=tuple(words), data_cache_path=str(folder / "cache"))
    return Corpus(open_sources(data), data, masks, seq_length=SEQ_LENGTH, seed=1, vocab_size=VOCABULARY, eod=EOD)


def start_up(folder: Path, words: list[str], first: int, count: int) -> str:
    """From opening the files to having `count` samples from number `first` on."""
    began = time.perf_counter()
    corpus = corpus_of(folder, words, MaskFlags())
    corpus.describe(first + count)
    corpus.train(range(first, first + count))
    return f"{time.perf_counter() - began:.2f} s | {peak_bytes() / 1e9:.2f} GB"


def load(folder: Path, words: list[str], masks: MaskFlags) -> str:
    corpus = corpus_of(folder, words, masks)
    corpus.train([0])
    began = time.perf_counter()
    batches = (corpus.train(range(first, first + BATCH)) for first in range(0, LOADED_SAMPLES, BATCH))
    tokens = sum(len(example.tokens) for batch in batches for example in batch)
    return f"{tokens / (time.perf_counter() - began) / 1e6:.1f} million tokens/s | {peak_bytes() / 1e9:.2f} GB"


def peak_bytes() -> int:
    """The peak resident size, mapped files included. On Linux, getrusage would count the parent's as well."""
    if sys.platform == "linux":
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fresh process, so that the peak memory is its own and only the disk carries anything over."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(size: int = 100_000_000) -> str:
    """Needs 21 bytes of temporary disk for each of `size` documents, on a file system with sparse files."""
    rows = ["| Work | Result | Peak memory |", "|---|---|---|"]

    def cold_and_cached(work: str, *arguments: Any) -> None:
        rows.extend(f"| {work}{state} | {alone(start_up, *arguments)} |" for state in ("", ", cached"))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        alone(write_source, folder / "large", size, 0)
        cold_and_cached(f"Index {size:,} documents and read a batch", folder, [str(folder / "large")], 0, BATCH)
    with tempfile.TemporaryDirectory() as name:
        folder, words = Path(name), []
        for number in range(SOURCES):
            alone(write_source, folder / f"part{number}", size // SOURCES, number)
            words += [str(number + 1), str(folder / f"part{number}")]
        # 96 samples reach every source, so each one's index is built.
        work = f"Blend {SOURCES} sources of {size // SOURCES:,} documents and read from sample {size:,}"
        cold_and_cached(work, folder, words, size, 96)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        alone(write_source, folder / "text", LOADED_DOCUMENTS, 0, True)
        for work, masks in ("causal", MaskFlags()), ("every mask", ALL_MASKS):
            rate = alone(load, folder, [str(folder / "text")], masks)
            rows.append(f"| Load samples of {SEQ_LENGTH:,} tokens on one core, {work} | {rate} |")
    return "\n".join(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000_000, help="documents to index, and samples to blend")
    print(run(parser.parse_args().size))
