"""Preprocessing beside the bare tokenizers library on the same cores, and its memory at ten times the input."""

import json
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from megalm.data.preprocess.pipeline import default_workers
from megalm.data.pretraining.indexed import open_indexed

ROOT = Path(__file__).resolve().parents[1]
MEGALM = [sys.executable, "-m", "megalm"]
DOCUMENT_CHARACTERS = 4000
# The library at its best: the text is in memory, no offsets are made, and neither loading nor the ids are timed.
BARE = """
import json, os, sys, time
os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS=sys.argv[3])
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file(sys.argv[1])
texts = [json.loads(line)["text"] for line in open(sys.argv[2], encoding="utf-8")]
start = time.perf_counter()
tokens = sum(sum(map(len, tokenizer.encode_batch_fast(texts[i : i + 1000]))) for i in range(0, len(texts), 1000))
print(tokens, time.perf_counter() - start)
"""
# A child's peak starts from its parent's size, so a small process stands between this one and the one measured.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def documents() -> Iterator[str]:
    """Files in a fixed shuffle. There are enough not to repeat, which would flatter a cache of words."""
    folders = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    paths = sorted({path for folder in folders for path in folder.rglob("*.py")})
    random.Random(0).shuffle(paths)
    for path in paths:
        text = path.read_text("utf-8", errors="replace")
        yield from (text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS))


def write_corpus(path: Path, megabytes: float) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for text in documents():
            file.write(json.dumps({"text": text}) + "\n")
            if file.tell() >= megabytes * 1e6:
                return path
    raise RuntimeError(f"the installed Python sources come to less than {megabytes} MB")


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def run(megabytes: float = 30, repeats: int = 3) -> str:
    cores = default_workers()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = write_corpus(folder / "corpus.jsonl", megabytes)
        small, large = (write_corpus(folder / f"{times}x.jsonl", megabytes * times / 5) for times in (1, 10))
        output_of(*MEGALM, "train-tokenizer", "--input", small, "--vocab-size", 16000, "--output", folder / "bpe")
        command = [*MEGALM, "preprocess", "--tokenizer-model", folder / "bpe", "--output-prefix", folder / "out"]
        command += ["--append-eod", "--overwrite", "--workers", cores, "--input"]
        ours, bare = [], []
        for _ in range(repeats):
            start = time.perf_counter()
            output_of(*command, corpus)
            ours.append(time.perf_counter() - start)
            tokens, seconds = output_of(
                sys.executable, "-c", BARE, folder / "bpe/tokenizer.json", corpus, cores
            ).split()
            bare.append(float(seconds))
        data = open_indexed(folder / "out_text_document")
        if data.token_count - len(data) != int(tokens):
            raise RuntimeError("the two sides made different numbers of tokens")
        peaks = [int(output_of(sys.executable, "-c", PEAK, *command, path)) / 1e6 for path in (small, large)]

    def rate(times: list[float]) -> str:
        slowest, middle, fastest = (megabytes / pick(times) for pick in (max, statistics.median, min))
        return f"{middle:.2f} MB/s ({slowest:.2f} to {fastest:.2f})"

    share = statistics.median(bare) / statistics.median(ours)
    rows = [
        (f"Preprocessing, {cores} cores", "Measured", "Target"),
        ("---", "---", "---"),
        (f"The whole command on {megabytes:g} MB of JSONL, median of {repeats}", rate(ours), ""),
        ("tokenizers' `encode_batch_fast` alone, text in memory", rate(bare), ""),
        ("Share of the bare rate", f"{share:.0%}", "at least 85%"),
        (f"Peak memory of the largest process, {megabytes / 5:g} MB of input", f"{peaks[0]:.0f} MB", ""),
        (f"The same at {megabytes * 2:g} MB", f"{peaks[1]:.0f} MB ({peaks[1] / peaks[0]:.2f}x)", "flat"),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(run())
