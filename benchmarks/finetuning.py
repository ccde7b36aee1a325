"""What the races against TRL share: a step on each side, and the table."""

import importlib
import itertools
import json
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import LR, set_up_as_a_rank
from megalm.cli.parser import parse
from megalm.training.model import Model, warm_start
from megalm.training.start import find_start
from megalm.training.step import read_sums
from megalm.training.trainer import mesh_for

BATCH, PAD = 8, 0
Rows = list[dict[str, list[int]]]


def megalm_steps(
    name: str, settings: type, folder: str, rows: Rows, flags: str = "", metric: str = "loss"
) -> Iterator[float]:
    recipe, data = importlib.import_module(f"megalm.tasks.{name}.data").RECIPE, Path(folder, "rows.jsonl")
    data.write_text("\n".join(map(json.dumps, rows)))
    paths = ["--init-from", folder, "--train-data", str(data), "--data-cache-path", folder]
    flags += f" --global-batch-size {BATCH} --weight-decay 0{set_up_as_a_rank()}"
    run = recipe.prepare(parse(settings, [*paths, *flags.split()], "", ""), None)
    task = resolve_name(recipe.task)(run, None)
    model = Model(run.config, run.settings, mesh_for(run, this_device()))
    warm_start(model, find_start(run.settings).source)
    task.setup(model, None)
    for step in itertools.count():
        output = task.train_step(range(step * BATCH, (step + 1) * BATCH), range(0), step + 1, LR, 1.0)
        yield task.metrics(read_sums([output.outcome.sums], task, model.mesh)[0])[metric]


def trl_steps(
    kind: str, load: Any, folder: str, rows: Rows, options: dict[str, Any], subclass: Any = None, metric: str = "loss"
) -> Iterator[float]:
    """The own loop of one of TRL's trainers, such as `SFT`, in a thread that waits after each step."""
    import datasets
    import tokenizers
    import torch.distributed as dist
    import transformers
    import trl

    # One process, as its users start it: under a launcher it would wrap the model in DistributedDataParallel.
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    losses: queue.Queue[float | None] = queue.Queue()
    turn = threading.Semaphore(0)

    class Pause(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            losses.put(logs[metric])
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
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": PAD}, "<end>"))
    trainer = (subclass or getattr(trl, f"{kind}Trainer"))(
        load(folder),
        getattr(trl, f"{kind}Config")(output_dir=f"{folder}/trl", **common, **quiet, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
        callbacks=[Pause()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    threading.Thread(target=train, daemon=True).start()
    while (loss := losses.get()) is not None:
        yield loss
        turn.release()


def in_micro_batches(size: int) -> dict[str, Any]:
    return dict(per_device_train_batch_size=size, gradient_accumulation_steps=BATCH // size)


def raced(sides: Sequence[Side], repeats: int, unit: str, metric: str = "loss") -> str:
    """The first side is ours."""
    ours, *_ = race(sides, repeats, 1e-2 if this_device().type == "cuda" else 1e-4)
    lines = [
        [
            side.name,
            f"{side.first:.4f}",
            f"{BATCH / side.median:.2f}",
            f"{side.peak_bytes / 1e6:,.0f}",
            "" if side is ours else speedup(ours, side),
        ]
        for side in sides
    ]
    return table(["Trainer", f"First {metric}", f"{unit}/s", "Peak MB", "megalm's speed"], lines)
