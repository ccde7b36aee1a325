"""Times a decoding step of a 1B Llama at several batch sizes, with and without CUDA graphs."""

import sys
import time

import numpy as np

from benchmarks.compare import table
from benchmarks.gpu_check import llama_1b, on_cpu
from benchmarks.workloads import megalm_model
from megalm.inference.config import SamplingParams
from megalm.inference.generate import generate
from megalm.models.spec import parameter_count
from megalm.training.model import Model

BATCHES = (1, 16, 256)
SHORT = 8  # New tokens: enough to capture the graphs and check them.


def seconds_per_step(model: Model, prompts: list[np.ndarray], steps: int) -> float:
    """The difference between a long and a short completion, which leaves out the prefill and the graphs' capture."""

    def seconds(new_tokens: int) -> float:
        start = time.perf_counter()
        generate(model, prompts, range(len(prompts)), SamplingParams(new_tokens, temperature=0.7))
        return time.perf_counter() - start

    for length in (SHORT, SHORT + steps):  # Compiles the kernels.
        seconds(length)
    return (seconds(SHORT + steps) - seconds(SHORT)) / steps


def main() -> int:
    flags, vocabulary = llama_1b()
    run, model = megalm_model(flags)
    prompt, steps = (4, 16) if on_cpu() else (128, 96)
    weight_bytes = parameter_count(run.config) * model.dtype.itemsize
    print(table(["Batch", "CUDA graphs", "ms a step", "Tokens/s", "GB/s of weights"], []))
    fell_back = False
    for graphs in dict.fromkeys([model.cuda_graphs, False]):
        for batch in BATCHES:
            model.cuda_graphs = graphs
            prompts = list(np.random.default_rng(0).integers(0, vocabulary, (batch, prompt)))
            seconds = seconds_per_step(model, prompts, steps)
            fell_back |= graphs and not model.cuda_graphs
            used = "yes" if model.cuda_graphs else "FAILED" if graphs else "no"
            rates = f"{batch / seconds:,.0f} | {weight_bytes / seconds / 1e9:,.0f}"
            print(f"| {batch} | {used} | {1e3 * seconds:.2f} | {rates} |")
    return int(fell_back or bool(model.decoding_kernels.notices))


if __name__ == "__main__":
    sys.exit(main())
