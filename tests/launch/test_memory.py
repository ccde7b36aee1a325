"""Running out of memory gets one line, with the flags that would help the command."""

import os
import re
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megalm.cli import train
from megalm.cli.main import main
from megalm.config.flags import flag_values
from megalm.launch.memory import describe_out_of_memory, memory_advice
from megalm.tasks.pretrain.task import Pretrain
from support.corpora import write_pair
from support.finetuning import byte_tokenizer, write_rows
from support.models import tiny_model
from support.training import run_of

MODEL = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size 64"
DATA = "--data-path data --seq-length 8 --global-batch-size 4 --train-iters 2 --eval-iters 0"
PRETRAIN = f"pretrain --cpu {MODEL} {DATA}"


def on_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")


FAILURES = {
    "torch": (lambda: torch.empty(1 << 58), "CPU"),
    "numpy": (lambda: np.empty(1 << 58), "CPU"),
    "gpu": (on_the_gpu, "GPU"),
}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_pair(tmp_path / "data", np.random.default_rng(0).integers(0, 64, (20, 12)).tolist())


def only_line(capfd):
    (line,) = capfd.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("failure", FAILURES)
def test_training_names_its_flags(monkeypatch, capfd, failure):
    allocate, device = FAILURES[failure]
    monkeypatch.setattr(Pretrain, "loss", lambda *_: allocate())
    assert main(PRETRAIN.split()) == 1
    assert only_line(capfd) == (
        f"error: rank 0 ran out of memory on the {device}. Try a smaller --micro-batch-size than 4, "
        "--checkpoint-activations, a shorter --seq-length, or a larger --tp or --pp on more machines. "
        "`megalm plan` lists the layouts that fit."
    )


class Exhausted(Pretrain):
    def loss(self, *arguments):
        return on_the_gpu() if dist.get_rank() == 1 else super().loss(*arguments)


class Killed(Pretrain):
    def loss(self, *arguments):
        return os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() == 1 else super().loss(*arguments)


@pytest.mark.parametrize(("task", "status"), [("Exhausted", 1), pytest.param("Killed", 137, marks=pytest.mark.slow)])
def test_one_of_several_ranks(monkeypatch, capfd, task, status):
    monkeypatch.setattr("megalm.tasks.pretrain.data.PretrainRecipe.name", "pretrain")
    monkeypatch.setattr("megalm.tasks.pretrain.data.PretrainRecipe.task", f"{__name__}:{task}")
    assert main(f"{PRETRAIN} --dp 2".split()) == status
    assert re.match(r"error: rank 1 .*memory.*--micro-batch-size than 2.*--zero-stage 2", only_line(capfd))


@pytest.mark.parametrize(("optimizer", "gib"), [("adam", "38,401"), ("muon", "28,801")])  # 16 and 12 bytes a parameter.
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(monkeypatch, capfd, optimizer, gib):
    monkeypatch.setattr(train, "launch", lambda *_, **__: pytest.fail("the ranks were started"))
    model = "--hidden-size 32768 --num-attention-heads 256 --num-layers 200"
    assert main(f"{PRETRAIN} {model} --optimizer {optimizer}".split()) == 2
    assert re.match(rf"error: the run would run out of memory: .* {gib}\.\d GiB.*megalm plan", only_line(capfd))


@pytest.mark.parametrize(
    ("command", "flag"),
    [("generate --prompt the", "--batch-size"), ("score --input rows.jsonl --output out", "--micro-batch-tokens")],
)
def test_inference_names_only_flags_that_it_takes(tmp_path, monkeypatch, capfd, command, flag):
    model = tiny_model("gpt2", tmp_path / "lm")
    if command.startswith("score"):
        import transformers

        model.config.num_labels = 1
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    model.resize_token_embeddings(320, mean_resizing=False)
    model.save_pretrained("model")
    byte_tokenizer(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", [{"text": "the one"}])
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda *_, **__: on_the_gpu())
    capfd.readouterr()
    assert main(f"{command} --cpu --init-from model".split()) == 1
    line = capfd.readouterr().err.splitlines()[-1]
    assert line.startswith("error: rank 0 ran out of memory") and f"a smaller {flag} than" in line
    with pytest.raises(SystemExit):
        main([command.split()[0], "--help"])
    assert set(re.findall(r"--[\w-]+", line)) <= set(re.findall(r"--[\w-]+", capfd.readouterr().out))


def test_flags_that_can_help_no_further_are_left_out():
    run = run_of(f"{MODEL} --micro-batch-size 1 --checkpoint-activations --tp 2 --dp 2 --zero-stage 3")
    assert memory_advice(run, flag_values(run.settings), "cuda").startswith(
        "Try --sequence-parallel, --offload-optimizer, a shorter --seq-length, or a larger --tp or --pp on more GPUs."
    )


def test_a_wrapped_failure_is_recognised_and_another_error_is_not():
    error = RuntimeError("the compiler failed")
    assert describe_out_of_memory(error, 3, "") is None
    error.__cause__ = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert describe_out_of_memory(error, 3, "") == "error: rank 3 ran out of memory on the GPU."
