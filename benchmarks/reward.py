"""Reward-model training on uneven lengths, beside TRL's RewardTrainer, from the same weights and head."""

from typing import Any

import numpy as np
import torch

from benchmarks.compare import Side
from benchmarks.finetuning import BATCH, PAD, in_micro_batches, megalm_steps, raced, trl_steps
from benchmarks.workloads import LLAMA, Workload, saved
from megalm.tasks.reward.config import RewardSettings
from megalm.tasks.reward.data import RANKED


def classifier(folder: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, pad_token_id=PAD)


def run(workload: Workload = LLAMA, repeats: int = 3, shortest: int = 30, longest: int = 500) -> str:
    """Every step reads one batch. Most of its texts are short and a few are long; a pair's two are alike in length."""
    rng, vocabulary = np.random.default_rng(0), workload.sizes["vocab_size"]
    lengths = rng.permuted(np.geomspace(shortest, longest, 2 * BATCH).round().astype(int).reshape(BATCH, 2), axis=1)
    pairs = [[rng.integers(PAD + 1, vocabulary, length).tolist() for length in pair] for pair in lengths]
    rows, theirs = (
        [dict(zip(names, pair, strict=True)) for pair in pairs] for names in (RANKED, ("chosen_ids", "rejected_ids"))
    )
    settings = {"TRL, padded (its default)": in_micro_batches(BATCH), "TRL, one pair at a time": in_micro_batches(1)}
    with saved(workload) as base:
        folder = f"{base}/reward"
        torch.manual_seed(0)
        classifier(base).save_pretrained(folder)
        ours = Side("megalm", megalm_steps, ("reward", RewardSettings, folder, rows, f"--pad-token-id {PAD}"))
        peers = [Side(name, trl_steps, ("Reward", classifier, folder, theirs, how)) for name, how in settings.items()]
        results = raced([ours, *peers], repeats, "Pairs")
    waste = 1 - lengths.mean() / longest
    return f"{BATCH} pairs of texts of {shortest} to {longest} tokens; padding them wastes {waste:.0%}.\n\n{results}"


if __name__ == "__main__":
    print(run())
