"""DPO on uneven lengths, with LoRA and without, beside TRL's DPOTrainer. Every step also runs the reference model.

TRL gets one pair at a time, which pads least: it has no packing for DPO.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.compare import Side
from benchmarks.finetuning import BATCH, PAD, in_micro_batches, megalm_steps, raced, trl_steps
from benchmarks.lora import ALPHA, FLAGS, RANK
from benchmarks.workloads import LLAMA, Workload, saved, transformers_model
from megalm.tasks.dpo.config import DpoSettings
from megalm.tasks.reward.data import RANKED

COMPARED = "logps/chosen"  # The first loss is ln 2 for any model, so it would show no disagreement.


def trl_trainer(model: Any, config: Any, lora: bool, **options: Any) -> Any:
    import peft
    import trl

    class Pretokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    adapters = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    return Pretokenized(model, args=config, peft_config=adapters if lora else None, **options)


def run(workload: Workload = LLAMA, repeats: int = 3, shortest: int = 30, longest: int = 500) -> str:
    """The texts are as long as in the reward benchmark. A third of each pair's shorter text is its prompt."""
    rng, vocabulary = np.random.default_rng(0), workload.sizes["vocab_size"]
    lengths = rng.permuted(np.geomspace(shortest, longest, 2 * BATCH).round().astype(int).reshape(BATCH, 2), axis=1)
    ours, theirs = [], []
    for pair in lengths:
        shared = min(pair) // 3
        prompt, chosen, rejected = (rng.integers(PAD + 1, vocabulary, n).tolist() for n in (shared, *(pair - shared)))
        ours.append(dict(zip(RANKED, (prompt + chosen, prompt + rejected), strict=True)))
        theirs.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    tables = [f"{BATCH} pairs of texts of {shortest} to {longest} tokens."]
    with saved(workload) as folder:
        for lora, peer in ((True, "TRL with PEFT"), (False, "TRL")):
            flags = f"--pad-token-id {PAD}" + (f" {FLAGS}" if lora else "")
            trl = ("DPO", transformers_model, folder, theirs, in_micro_batches(1), partial(trl_trainer, lora=lora))
            sides = [
                Side(
                    "megalm with LoRA" if lora else "megalm",
                    megalm_steps,
                    ("dpo", DpoSettings, folder, ours, flags, COMPARED),
                ),
                Side(peer, trl_steps, (*trl, COMPARED)),
            ]
            tables.append(raced(sides, repeats, "Pairs", COMPARED))
    return "\n\n".join(tables)


if __name__ == "__main__":
    print(run())
