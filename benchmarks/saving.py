"""How long a save stops training, beside a blocking torch.save of the same state."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.compare import table
from benchmarks.workloads import megalm_model
from megalm.checkpoint.save import Checkpointer

SMOLLM2_135M = (
    "--arch llama --num-layers 30 --hidden-size 576 --ffn-hidden-size 1536 --num-attention-heads 9 "
    "--num-query-groups 3 --vocab-size 49152 --no-untie-embeddings-and-output-weights"
)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run(repeats: int = 3) -> str:
    prepared, model = megalm_model(SMOLLM2_135M)
    state = [piece.view for piece in model.backend.shards()]
    stalls, blocking, background = [], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Checkpointer(Path(folder, "run"), model.mesh.host, keep_last=1, keep_every=None)) as store,
    ):
        store.prepare(model.backend.shards())  # As a run does when it starts.
        for step in range(1, repeats + 1):
            stored = {"optimizer_step": step, "run": "benchmark"}
            stalls.append(
                _seconds(lambda s=step, j=stored: store.save(s, model.backend.shards(), prepared.config, j, {}))
            )
            background.append(_seconds(store.wait))
            blocking.append(_seconds(lambda: torch.save(state, Path(folder, "state.pt"))))
            Path(folder, "state.pt").unlink()
    shares = [stall / block for stall, block in zip(stalls, blocking, strict=True)]
    row = [
        f"{sum(tensor.nbytes for tensor in state) / 1e9:.2f} GB",
        *(f"{statistics.median(seconds):.2f} s" for seconds in (stalls, background, blocking)),
        f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})",
    ]
    return table(["State", "Stall", "Then, in the background", "torch.save", "Stall over torch.save"], [row])


if __name__ == "__main__":
    print(run())
