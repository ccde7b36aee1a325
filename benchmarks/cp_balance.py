"""`python -m benchmarks.cp_balance [MDS_FOLDER...]`: how evenly a ring's ranks share attention's work.

The work is the scores under the masks of the kernel calls that each rank makes. Nothing is timed. The default folders
are those in `../shared/data/mds`, if that exists.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.compare import table
from megalm.config.data import DataFlags, MaskFlags
from megalm.data.pretraining.corpus import Corpus
from megalm.data.pretraining.sources import open_sources
from megalm.distributed.context_parallel.stripes import Stripe, calls_between
from megalm_kernels import Segments

RANKS = (2, 4, 8)
MOST_ROWS = 256


def scores(offsets: np.ndarray, ranks: int) -> np.ndarray:
    """[ranks, steps]: the scores of a row of causal documents, which is padded as a micro-batch is."""
    segments = Segments.build(np.append(offsets, offsets[-1] + -offsets[-1] % ranks))
    found = np.zeros((ranks, ranks))
    for rank, step in np.ndindex(ranks, ranks):
        for call in calls_between(segments, Stripe(rank, ranks), Stripe((rank - step) % ranks, ranks), None, 0):
            lengths = np.diff(call.offsets)
            found[rank, step] += (lengths * (lengths + 1)).sum() / 2
    return found


def excess(offsets: np.ndarray, ranks: int) -> tuple[float, float, float]:
    """Work above the mean: of the busiest rank, of each step's busiest, and of the busiest under a contiguous split."""
    work = scores(offsets, ranks)
    keys_seen = np.arange(1, offsets[-1] + 1) - np.repeat(offsets[:-1], np.diff(offsets))
    contiguous = np.array([part.sum() for part in np.array_split(keys_seen, ranks)])
    mean = work.sum(1).mean()
    return work.sum(1).max() / mean - 1, work.max(0).sum() / mean - 1, contiguous.max() / contiguous.mean() - 1


def packed_rows(folder: Path) -> list[np.ndarray]:
    """The document offsets of the folder's first rows."""
    data = DataFlags(data_path=(str(folder),), split="1")
    sources, masks = open_sources(data), MaskFlags(reset_attention_mask=True)
    corpus = Corpus(sources, data, masks, seq_length=2**24, seed=0, vocab_size=2**31, eod=None)
    return [example.offsets for example in corpus.train(range(MOST_ROWS))]


def run(folders: Sequence[Path]) -> str:
    inputs = {f"One document of {length:,} tokens": [np.array([0, length])] for length in (2047, 1 << 20)}
    inputs |= {f"`{folder.name}`, the worst row": packed_rows(folder) for folder in folders}
    rows = [
        [name, ranks, *(f"{share:.1%}" for share in np.max([excess(row, ranks) for row in offsets], 0))]
        for name, offsets in inputs.items()
        for ranks in RANKS
    ]
    return table(["Rows", "CP", "Busiest rank", "Each step's busiest", "Busiest with a contiguous split"], rows)


if __name__ == "__main__":
    beside_checkout = sorted((Path(__file__).resolve().parents[2] / "shared/data/mds").glob("*"))
    print(run([Path(folder) for folder in sys.argv[1:]] or beside_checkout))
