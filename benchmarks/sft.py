"""Supervised fine-tuning on uneven lengths, beside TRL's SFTTrainer. Every token is scored on both sides."""

import itertools
import json
import os
import queue
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import LLAMA, LR, Workload, saved

BATCH = 8


def rows_for(workload: Workload, shortest: int, longest: int) -> list[dict[str, list[int]]]:
    """One batch, which every step reads. Most texts are short and a few are long, as in real data."""
    rng, vocabulary = np.random.default_rng(0), workload.sizes["vocab_size"]
    lengths = np.geomspace(shortest, longest, BATCH).round().astype(int)
    return [{"input_ids": rng.integers(1, vocabulary, length).tolist()} for length in rng.permutation(lengths)]


def megalm_steps(folder: str, rows: list[dict[str, list[int]]]) -> Iterator[float]:
    import torch

    from megalm.cli.arguments import parse
    from megalm.config.finetune import SftSettings
    from megalm.engine.loader import Loader
    from megalm.engine.model import Model
    from megalm.engine.origin import find_start
    from megalm.engine.step import read_sums, train_step
    from megalm.engine.train import mesh_for
    from megalm.engine.weights import warm_start
    from megalm.launch import malloc
    from megalm.tasks.finetune_job import prepare
    from megalm.tasks.sft import Sft
    from megalm.tasks.sft_rows import RECIPE

    device, data = this_device(), Path(folder, "rows.jsonl")
    if device.type == "cpu":  # As the command sets up its ranks.
        malloc.keep_freed_memory()
        torch.set_flush_denormal(True)
    data.write_text("\n".join(map(json.dumps, rows)))
    paths = ["--init-from", folder, "--train-data", str(data), "--data-cache-path", folder]
    flags = f"--global-batch-size {BATCH} --weight-decay 0" + " --bf16" * (device.type == "cuda")
    job = prepare(RECIPE, parse(SftSettings, [*paths, *shlex.split(flags)], "sft", ""), None)
    model, task = Model(job.config, job.settings, mesh_for(job, device)), Sft(job, None)
    warm_start(model, find_start(job.settings).source)
    loader = Loader(model, task, task.step)
    for step in itertools.count():
        load = loader.load(range(step * BATCH, (step + 1) * BATCH))
        outcome = train_step(model, task, load.batches, load.totals, step + 1, LR)
        yield task.metrics(read_sums([outcome.sums], task, model.mesh)[0])["loss"]


def trl_steps(folder: str, rows: list[dict[str, list[int]]], options: dict[str, Any]) -> Iterator[float]:
    """The trainer's own loop, in a thread that waits after each step."""
    import datasets
    import tokenizers
    import torch.distributed as dist
    import transformers
    import trl

    from benchmarks.workloads import transformers_model

    # One process, as its users start it: under a launcher it would wrap the model in DistributedDataParallel.
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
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
    transformers.logging.set_verbosity_error()
    on_gpu = this_device().type == "cuda"
    common = dict(use_cpu=not on_gpu, bf16=on_gpu, gradient_checkpointing=False, learning_rate=LR, max_steps=10**6)
    quiet = dict(logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    trainer = trl.SFTTrainer(
        transformers_model(folder),
        trl.SFTConfig(output_dir=f"{folder}/trl", **common, **quiet, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
        callbacks=[Pause()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    threading.Thread(target=train, daemon=True).start()
    while (loss := losses.get()) is not None:
        yield loss
        turn.release()


def run(workload: Workload = LLAMA, repeats: int = 3, shortest: int = 30, longest: int = 500) -> str:
    rows = rows_for(workload, shortest, longest)
    tokens = sum(len(row["input_ids"]) for row in rows)
    settings: dict[str, dict[str, Any]] = {
        "TRL, padded (its default)": dict(per_device_train_batch_size=BATCH),
        "TRL, packing": dict(per_device_train_batch_size=1, packing=True, max_length=tokens),
        "TRL, one example at a time": dict(per_device_train_batch_size=1, gradient_accumulation_steps=BATCH),
    }
    with saved(workload) as folder:
        peers = [Side(name, trl_steps, (folder, rows, options)) for name, options in settings.items()]
        tolerance = 1e-2 if this_device().type == "cuda" else 1e-4
        ours, *_ = sides = race([Side("megalm", megalm_steps, (folder, rows)), *peers], repeats, tolerance)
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
    about = (
        f"{BATCH} examples of {shortest} to {longest} tokens; padding them wastes {1 - tokens / BATCH / longest:.0%}."
    )
    return f"{about}\n\n" + table(["Trainer", "First loss", "Examples/s", "Peak MB", "megalm's speed-up"], lines)


if __name__ == "__main__":
    print(run())
