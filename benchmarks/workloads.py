"""The models that are raced, and a whole training step on each side: forward, backward, clipping and AdamW."""

import itertools
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.compare import this_device
from megalm.cli.parser import parse
from megalm.config.data import MaskFlags
from megalm.data.example import Example
from megalm.data.pretraining.masks import Row, make_example
from megalm.launch import cpu
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import outline
from megalm.training.loader import Loader
from megalm.training.model import Model
from megalm.training.objective import NextToken
from megalm.training.run import Run
from megalm.training.start import find_start
from megalm.training.step import read_sums, train_step
from megalm.training.trainer import mesh_for

LR, END = 1e-4, 0


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    sizes: dict[str, Any]
    batch: int
    length: int = 1024
    document: int | None = None  # The mean length of a document, or with `even` the exact one.
    even: bool = False

    def rows(self, step: int = 0) -> np.ndarray:
        rng = np.random.default_rng(step)
        rows = rng.integers(1, self.sizes["vocab_size"], (self.batch, self.length + 1))
        if self.document and self.even:
            rows[:, self.document - 1 :: self.document] = END
        elif self.document:
            rows[rng.random(rows.shape) < 1 / self.document] = END
        return rows


def llama_sizes(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (layers, hidden, mlp, heads, kv_heads), strict=True), vocab_size=vocabulary)


NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
GPT2 = Workload("GPT-2", "gpt2", dict(n_layer=3, n_embd=128, n_inner=128, n_head=8, vocab_size=50257) | NO_DROPOUT, 4)
LLAMA = Workload("Llama", "llama", llama_sizes(4, 512, 1408, 8, 4, 32000), 2)
NARROW = Workload("Narrow Llama", "llama", llama_sizes(32, 32, 88, 4, 2, 256), batch=1, length=16)
LLAMA_1B = Workload(
    "Llama 1B", "llama", llama_sizes(16, 2048, 8192, 32, 8, 128256) | dict(tie_word_embeddings=True), 4, 2048
)


@contextmanager
def saved(workload: Workload) -> Iterator[str]:
    """A folder of random weights, from which every side starts."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(workload.family, **workload.sizes)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        yield folder


def run_for(flags: str) -> Run:
    settings = parse(PretrainSettings, shlex.split(flags), "pretrain", "")
    return outline(settings, find_start(settings), None)


def set_up_as_a_rank() -> str:
    """Sets this process up as the commands do their ranks, and gives the flag of the device's default precision."""
    if this_device().type == "cuda":
        return " --bf16"
    cpu.keep_freed_memory()
    torch.set_flush_denormal(True)
    return ""


def megalm_model(flags: str) -> tuple[Run, Model]:
    """As `megalm pretrain FLAGS` builds it."""
    run, device = run_for(flags + set_up_as_a_rank()), this_device()
    model, source = Model(run.config, run.settings, mesh_for(run, device)), find_start(run.settings).source
    if source:
        model.load(source, moments=False)
    else:
        model.initialise()
    return run, model


def examples_of(workload: Workload, masks: MaskFlags, indices: Any) -> list[Example]:
    rows = workload.rows(indices[0] // workload.batch)
    return [make_example(Row(rows[index % workload.batch]), workload.length, masks, END, (index,)) for index in indices]


def megalm_steps(workload: Workload, folder: str, flags: str = "") -> Iterator[float]:
    sizes = f"--seq-length {workload.length} --global-batch-size {workload.batch} --train-iters 1"
    run, model = megalm_model(f"--init-from {shlex.quote(folder)} {sizes} {flags}")
    objective = NextToken(workload.length)
    loader = Loader(model, objective, lambda indices: examples_of(workload, run.settings.masks, indices))
    for step in itertools.count():
        load = loader.load(range(step * workload.batch, (step + 1) * workload.batch))
        outcome = train_step(model, objective, load.batches, load.totals, step + 1, LR)
        yield objective.metrics(read_sums([outcome.sums], objective, model.mesh)[0])["loss"]


def transformers_model(folder: str, **options: Any) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_cache=False, **options)
    return model.to(this_device()).train()


def transformers_loss(model: Any, rows: torch.Tensor) -> torch.Tensor:
    inputs, targets = rows[:, :-1], rows[:, 1:].contiguous()
    with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda):
        return model(input_ids=inputs, labels=inputs, shift_labels=targets).loss


def peer_steps(workload: Workload, model: Any, backward: Callable[[torch.Tensor], Any]) -> Iterator[float]:
    """`backward` takes a step's rows, leaves the gradients, and returns the loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    for step in itertools.count():
        loss = backward(torch.from_numpy(workload.rows(step)).to(this_device()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield float(loss)


def transformers_steps(workload: Workload, folder: str, mode: str = "eager", experts: str = "") -> Iterator[float]:
    model = transformers_model(folder, **({"experts_implementation": experts} if experts else {}))
    if mode == "checkpointed":
        model.gradient_checkpointing_enable()
    forward = torch.compile(model) if mode == "compiled" else model

    def backward(rows: torch.Tensor) -> torch.Tensor:
        loss = transformers_loss(forward, rows)
        loss.backward()
        return loss.detach()

    return peer_steps(workload, model, backward)
