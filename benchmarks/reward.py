"""Reward-model training on uneven lengths, beside TRL's RewardTrainer, from the same weights and head."""

import itertools
import json
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import LLAMA, LR, Workload, saved

BATCH, PAD = 8, 0
Pairs = list[list[list[int]]]


def pairs_for(workload: Workload, shortest: int, longest: int) -> Pairs:
    """One batch, which every step reads. Most texts are short and a few are long; a pair's two are alike in length."""
    rng, vocabulary = np.random.default_rng(0), workload.sizes["vocab_size"]
    lengths = rng.permuted(np.geomspace(shortest, longest, 2 * BATCH).round().astype(int).reshape(BATCH, 2), axis=1)
    return [[rng.integers(PAD + 1, vocabulary, length).tolist() for length in pair] for pair in lengths]


def classifier(folder: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, pad_token_id=PAD)


def megalm_steps(folder: str, pairs: Pairs) -> Iterator[float]:
    import torch

    from megalm.cli.arguments import parse
    from megalm.config.preferences import RewardSettings
    from megalm.engine.loader import Loader
    from megalm.engine.model import Model
    from megalm.engine.origin import find_start
    from megalm.engine.step import read_sums, train_step
    from megalm.engine.train import mesh_for
    from megalm.engine.weights import warm_start
    from megalm.launch import malloc
    from megalm.tasks.finetune_job import prepare
    from megalm.tasks.reward import Reward
    from megalm.tasks.reward_rows import RANKED, RECIPE

    device, data = this_device(), Path(folder, "rows.jsonl")
    if device.type == "cpu":  # As the command sets up its ranks.
        malloc.keep_freed_memory()
        torch.set_flush_denormal(True)
    data.write_text("\n".join(json.dumps(dict(zip(RANKED, pair, strict=True))) for pair in pairs))
    paths = ["--init-from", folder, "--train-data", str(data), "--data-cache-path", folder]
    flags = f"--global-batch-size {BATCH} --pad-token-id {PAD} --weight-decay 0" + " --bf16" * (device.type == "cuda")
    job = prepare(RECIPE, parse(RewardSettings, [*paths, *flags.split()], "reward", ""), None)
    model, task = Model(job.config, job.settings, mesh_for(job, device)), Reward(job, None)
    warm_start(model, find_start(job.settings).source)
    loader = Loader(model, task, task.step)
    for step in itertools.count():
        load = loader.load(range(step * BATCH, (step + 1) * BATCH))
        outcome = train_step(model, task, load.batches, load.totals, step + 1, LR)
        yield task.metrics(read_sums([outcome.sums], task, model.mesh)[0])["loss"]


def trl_steps(folder: str, pairs: Pairs, micro_batch: int) -> Iterator[float]:
    """The trainer's own loop, in a thread that waits after each step."""
    import datasets
    import tokenizers
    import transformers
    import trl

    losses: queue.Queue[float | None] = queue.Queue()
    turn = threading.Semaphore(0)

    class Pause(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            losses.put(logs["loss"])
            turn.acquire()

    def train() -> None:
        try:
            trainer.train()
        finally:
            losses.put(None)

    datasets.disable_progress_bars()
    on_gpu = this_device().type == "cuda"
    common = dict(use_cpu=not on_gpu, bf16=on_gpu, gradient_checkpointing=False, learning_rate=LR, max_steps=10**6)
    quiet = dict(logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True)
    sizes = dict(per_device_train_batch_size=micro_batch, gradient_accumulation_steps=BATCH // micro_batch)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": PAD}, "<end>"))
    trainer = trl.RewardTrainer(
        classifier(folder),
        trl.RewardConfig(output_dir=f"{folder}/trl", **common, **quiet, **sizes),
        train_dataset=datasets.Dataset.from_list([{"chosen_ids": a, "rejected_ids": b} for a, b in pairs]),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
        callbacks=[Pause()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    threading.Thread(target=train, daemon=True).start()
    while (loss := losses.get()) is not None:
        yield loss
        turn.release()


def run(workload: Workload = LLAMA, repeats: int = 3, shortest: int = 30, longest: int = 500) -> str:
    import torch

    pairs = pairs_for(workload, shortest, longest)
    settings = {"TRL, padded (its default)": BATCH, "TRL, one pair at a time": 1}  # It has no packing.
    with saved(workload) as base:
        folder = f"{base}/reward"
        torch.manual_seed(0)
        classifier(base).save_pretrained(folder)
        peers = [Side(name, trl_steps, (folder, pairs, size)) for name, size in settings.items()]
        tolerance = 1e-2 if this_device().type == "cuda" else 1e-4
        ours, *_ = sides = race([Side("megalm", megalm_steps, (folder, pairs)), *peers], repeats, tolerance)
    lines = [
        [
            side.name,
            f"{side.first:.4f}",
            f"{BATCH / side.median:.2f} ({BATCH / max(side.seconds):.2f} to {BATCH / min(side.seconds):.2f})",
            f"{side.peak_bytes / 1e6:,.0f}",
            "" if side is ours else speedup(ours, side),
        ]
        for side in sides
    ]
    waste = 1 - sum(len(text) for pair in pairs for text in pair) / (2 * BATCH * longest)
    about = f"{BATCH} pairs of texts of {shortest} to {longest} tokens; padding them wastes {waste:.0%}."
    return f"{about}\n\n" + table(["Trainer", "First loss", "Pairs/s", "Peak MB", "megalm's speed-up"], lines)


if __name__ == "__main__":
    print(run())
