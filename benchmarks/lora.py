"""The SFT benchmark with LoRA on every linear layer, beside TRL with PEFT; and what LoRA holds of a model's state."""

import gc
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import sft
from benchmarks.compare import Side, race, table
from benchmarks.workloads import LR, Workload, examples_of, megalm_model, transformers_model
from megalm.training.loader import load_examples
from megalm.training.objective import NextToken
from megalm.training.step import train_step

RANK, ALPHA = 16, 32
FLAGS = f"--lora-rank {RANK} --lora-alpha {ALPHA}"
SMOLLM2_135M = (
    "--arch llama --num-layers 30 --hidden-size 576 --ffn-hidden-size 1536 --num-attention-heads 9 "
    "--num-query-groups 3 --vocab-size 49152 --no-untie-embeddings-and-output-weights"
)


def peft_model(folder: str) -> Any:
    import peft

    settings = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers_model(folder), settings)


def held_bytes(flags: str) -> Iterator[float]:
    """The bytes of all the process's tensors after a training step."""
    run, model = megalm_model(f"{flags} --seq-length 8 --global-batch-size 1 --train-iters 1")
    objective, text = NextToken(run.seq_length), Workload("", "", {"vocab_size": run.config.vocab_size}, 1, 8)
    load = load_examples(model, objective, examples_of(text, run.settings.masks, [0]))
    train_step(model, objective, load.batches, load.totals, 1, LR)
    storages = [item.untyped_storage() for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    yield sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def state(shape: str = SMOLLM2_135M) -> str:
    rows = {"Full fine-tuning": shape, f"LoRA, rank {RANK}": f"{shape} {FLAGS}"}
    held = {name: race([Side("megalm", held_bytes, (flags,))], 0)[0].first for name, flags in rows.items()}
    lines = [[name, f"{size / 1e6:,.0f}", f"{size / max(held.values()):.1%}"] for name, size in held.items()]
    title = f"SmolLM2-135M in {'bf16' if torch.cuda.is_available() else 'fp32'}"
    return table([title, "Weights, gradients and optimizer state, MB", "Share"], lines)


if __name__ == "__main__":
    print(sft.run(flags=FLAGS, load=peft_model), state(), sep="\n\n")
