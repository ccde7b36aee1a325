"""A whole GRPO step with LoRA, beside TRL's GRPOTrainer with PEFT.

Both sides start from the same adapters. In the first step TRL is given megalm's completions, and must get the same
gradient norm. Later each samples its own. Nearly no completion ends early, so TRL pads none.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.finetuning import trl_steps
from benchmarks.workloads import LLAMA, LLAMA_1B, LR, Workload, saved, set_up_as_a_rank, transformers_model
from megalm.cli.parser import parse
from megalm.tasks.rl.grpo.config import GrpoSettings
from megalm.tasks.rl.grpo.data import RECIPE
from megalm.tasks.rl.grpo.task import GRPO
from megalm.training.model import Model, warm_start
from megalm.training.start import find_start
from megalm.training.trainer import mesh_for

GENERATIONS, NEW, RANK = 8, 53, 16
END = 2  # Llama's default end token.
Rows = list[dict[str, Any]]


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """No group is tied, so megalm skips nothing."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def half_tied(completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
    return [score * (row % 2) for score, row in zip(checksum(completion_ids), number, strict=True)]


def ours(folder: str, rows: Rows, reward: str) -> Iterator[float]:
    data, size = Path(folder, "rows.jsonl"), len(rows)
    data.write_text("\n".join(map(json.dumps, rows)))
    paths = ["--init-from", f"{folder}/adapter", "--train-data", str(data), "--data-cache-path", folder]
    flags = f"--reward-function benchmarks.grpo:{reward} --global-batch-size {size} --num-generations {GENERATIONS} "
    flags += f"--max-new-tokens {NEW} --rollout-batch-size {size * GENERATIONS} --weight-decay 0{set_up_as_a_rank()}"
    run = RECIPE.prepare(parse(GrpoSettings, [*paths, *flags.split()], "grpo", ""), None)
    model, task = Model(run.config, run.settings, mesh_for(run, this_device())), GRPO(run, None)
    warm_start(model, find_start(run.settings).source)
    task.setup(model, None)
    for step in itertools.count():
        experience = task.experience(range(step * size, (step + 1) * size), step + 1)
        if step == 0:
            sampled = [experience.held[row][:, 0].astype(int).tolist() for row in range(size * GENERATIONS)]
            numbers = np.repeat([prompt.columns["number"] for prompt in experience.prompts], GENERATIONS)
            in_order = [sampled[row] for row in np.argsort(numbers, kind="stable")]
            Path(folder, f"{reward}.json").write_text(json.dumps(in_order))
        yield float(task.learn(experience, step + 1, LR, 1.0).outcome.grad_norm)


def theirs(folder: str, rows: Rows, options: dict[str, Any]) -> Iterator[float]:
    import peft
    import transformers
    import trl

    class Trainer(trl.GRPOTrainer):
        def __init__(self, model: Any, arguments: Any, **more: Any) -> None:
            more["processing_class"] = transformers.AutoTokenizer.from_pretrained(folder)
            super().__init__(model, checksum, arguments, **more)

        def _generate_single_turn(self, *inputs: Any) -> Any:
            if self.state.global_step:
                return super()._generate_single_turn(*inputs)
            return json.loads(Path(folder, "checksum.json").read_text()), None, None

    def load(folder: str) -> Any:
        model = transformers_model(folder)
        model.generation_config.use_cache = True
        return peft.PeftModel.from_pretrained(model, f"{folder}/adapter", is_trainable=True)

    sizes = dict(num_generations=GENERATIONS, max_completion_length=NEW, shuffle_dataset=False)
    return trl_steps("GRPO", load, folder, rows, sizes | options, subclass=Trainer, metric="grad_norm")


def add_tokenizer_and_adapters(folder: str, vocabulary: int) -> None:
    import peft
    import tokenizers
    import transformers

    ids = {"<end>" if n == END else f"w{n}": n for n in range(vocabulary)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(transformers_model(folder).cpu(), config).save_pretrained(f"{folder}/adapter")


def run(workload: Workload | None = None, repeats: int = 3, shortest: int = 32, longest: int = 96) -> str:
    on_gpu, rng = torch.cuda.is_available(), np.random.default_rng(0)
    workload = workload or (replace(LLAMA_1B, batch=8) if on_gpu else replace(LLAMA, batch=4))
    vocabulary, count = workload.sizes["vocab_size"], workload.batch
    lengths = np.linspace(shortest, longest, count).round().astype(int)
    prompts = [" ".join(f"w{n}" for n in rng.integers(END + 1, vocabulary, length)) for length in lengths]
    rows = [{"prompt": prompt, "number": number} for number, prompt in enumerate(prompts)]
    in_groups = dict(per_device_train_batch_size=GENERATIONS, gradient_accumulation_steps=count)
    batching = dict(max_batch_tokens=1024, page_size=32, num_blocks=8 * count * GENERATIONS)
    continuous = dict(use_transformers_continuous_batching=True, transformers_continuous_batching_config=batching)
    peers = {
        "TRL, one micro-batch": dict(per_device_train_batch_size=count * GENERATIONS),
        f"TRL, micro-batches of {GENERATIONS} (its default)": in_groups,
        f"TRL, micro-batches of {GENERATIONS} and continuous batching": in_groups | continuous,
    }
    with saved(workload) as folder:
        add_tokenizer_and_adapters(folder, vocabulary)
        sides = [
            Side("megalm", ours, (folder, rows, "checksum")),
            *(Side(name, theirs, (folder, rows, options)) for name, options in peers.items()),
            Side("megalm, with half of the groups tied", ours, (folder, rows, "half_tied"), compared=False),
        ]
        first, *_ = race(sides, repeats, 5e-2 if on_gpu else 1e-4)
    lines = [
        [
            side.name,
            f"{side.first:.6f}",
            f"{side.median:.2f}",
            f"{side.peak_bytes / 1e6:,.0f}",
            "" if side.name.startswith("megalm") else speedup(first, side),
        ]
        for side in sides
    ]
    about = (
        f"{workload.name} with LoRA of rank {RANK}: {count} prompts of {shortest} to {longest} tokens, each with "
        f"{GENERATIONS} completions of {NEW} tokens."
    )
    return f"{about}\n\n" + table(["GRPO", "First norm", "Seconds per step", "Peak MB", "megalm's speed-up"], lines)


if __name__ == "__main__":
    print(run())
