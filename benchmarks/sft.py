"""Supervised fine-tuning on uneven lengths, beside TRL's SFTTrainer. Every token is scored on both sides."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.compare import Side
from benchmarks.finetuning import BATCH, in_micro_batches, megalm_steps, raced, trl_steps
from benchmarks.workloads import LLAMA, Workload, saved, transformers_model
from megalm.tasks.sft.config import SftSettings


def run(
    workload: Workload = LLAMA,
    repeats: int = 3,
    shortest: int = 30,
    longest: int = 500,
    flags: str = "",
    load: Callable[[str], Any] = transformers_model,
) -> str:
    """Every step reads one batch. Most of its texts are short and a few are long, as in real data.

    `flags` are megalm's, and `load` gives TRL the same model.
    """
    rng, lengths = np.random.default_rng(0), np.geomspace(shortest, longest, BATCH).round().astype(int)
    rows = [{"input_ids": rng.integers(1, workload.sizes["vocab_size"], n).tolist()} for n in rng.permutation(lengths)]
    settings = {
        "TRL, padded (its default)": in_micro_batches(BATCH),
        "TRL, packing": dict(per_device_train_batch_size=1, packing=True, max_length=int(lengths.sum())),
        "TRL, one example at a time": in_micro_batches(1),
    }
    with saved(workload) as folder:
        ours = Side("megalm", megalm_steps, ("sft", SftSettings, folder, rows, flags))
        peers = [Side(name, trl_steps, ("SFT", load, folder, rows, how)) for name, how in settings.items()]
        results = raced([ours, *peers], repeats, "Examples")
    waste = 1 - lengths.mean() / longest
    return f"{BATCH} examples of {shortest} to {longest} tokens; padding them wastes {waste:.0%}.\n\n{results}"


if __name__ == "__main__":
    print(run())
