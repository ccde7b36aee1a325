"""The MFU of `megalm pretrain` for a 1B Llama on one GPU, with every speed flag at its default."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.gpu_check import llama_1b
from megalm.cli.main import main as run_command
from megalm.data.pretraining.indexed import write_index

# A step has 131,072 tokens, so that the optimizer's share of it is as small as in real training.
RUN = "--global-batch-size 32 --train-iters 8 --log-interval 2 --lr-warmup-iters 0 --eval-iters 0 --split 100,0,0"
DOCUMENTS, DOCUMENT_TOKENS = 1100, 1000


def main() -> int:
    model, vocabulary = llama_1b()
    tokens = np.random.default_rng(0).integers(0, vocabulary, DOCUMENTS * DOCUMENT_TOKENS, np.int32)
    with tempfile.TemporaryDirectory() as folder:
        tokens.tofile(f"{folder}/data.bin")
        write_index(f"{folder}/data.idx", tokens.dtype, [DOCUMENT_TOKENS] * DOCUMENTS)
        files = ["--data-path", f"{folder}/data", "--data-cache-path", folder, "--metrics-file", f"{folder}/metrics"]
        if status := run_command(["pretrain", *model.split(), *RUN.split(), *files]):
            return status
        # The first interval compiles the kernels.
        _, *lines = map(json.loads, Path(folder, "metrics").read_text().splitlines())
    median = {name: statistics.median(line[name] for line in lines) for name in ("tflops", "tokens_per_s", "step_time")}
    mfu = f"{statistics.median(line['mfu'] for line in lines):.1%}" if "mfu" in lines[0] else "unknown for this GPU"
    print(
        f"MFU {mfu}: {median['tflops']:.3g} TFLOP/s, {median['tokens_per_s']:,.0f} tokens/s, "
        f"{median['step_time']:.2f} s a step, peak {lines[-1]['peak_memory_bytes'] / 2**30:.1f} GiB."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
