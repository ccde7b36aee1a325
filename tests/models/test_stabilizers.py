"""The soft cap on the logits and the z-loss, through whole training steps, against plain autograd."""

import functools

import pytest
import torch
import torch.nn.functional as F

from megalm.cli.main import main
from support.corpora import write_pair
from support.models import tiny_model
from support.oracle import logits_of, reference_steps
from support.training import assert_same, pretrain, random_examples, run_steps
from support.verify import SMALL, verdict

SOFTCAP, COEFF = 0.5, 0.05
FLAGS = f"--final-logit-softcapping {SOFTCAP} --z-loss-coeff {COEFF} "
TINY = "--arch llama --num-layers 1 --hidden-size 16 --num-attention-heads 2 --vocab-size 211 --seq-length 4"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def stabilized_loss(model, examples):
    """Has the cross entropy's value, as megalm's `loss` does, and the gradient of both terms."""
    logits = SOFTCAP * torch.tanh(torch.cat([logits_of(model, example) for example in examples]) / SOFTCAP)
    targets = torch.cat([torch.from_numpy(example.targets) for example in examples])
    weights = torch.cat([torch.from_numpy(example.weights) for example in examples])
    z_loss = COEFF * logits.logsumexp(1).square()
    return (
        (F.cross_entropy(logits, targets, reduction="none") + (z_loss - z_loss.detach())) * weights
    ).sum() / weights.sum()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ""),
        ("gpt2", "--tp 2"),
        slow("llama", "--tp 2 --pp 2 --cp 2 --sequence-parallel --pipeline-schedule zero-bubble"),
        slow("gpt2", "--dp 2 --zero-stage 3 --logit-block-size 5"),
    ],
)
def test_training_follows_plain_autograd(family, layout, tmp_path):
    theirs, examples = tiny_model(family, tmp_path), random_examples(16)
    ours = run_steps(f"--init-from {tmp_path} {FLAGS} {layout}", examples)
    assert_same(ours, reference_steps(theirs, examples, loss=stabilized_loss))


@pytest.mark.parametrize("precision", [slow("--fp32"), slow("--bf16"), slow("--fp16")])
def test_verify_covers_both(precision):
    assert verdict(f"{SMALL} {FLAGS} --arch llama --tp 2 {precision}") == 0


def test_the_z_loss_is_logged_apart_from_the_loss(tmp_path):
    data = write_pair(tmp_path / "data", [list(range(1, 200))])

    def first_step(flags):
        metrics = tmp_path / f"{len(flags)}.jsonl"
        return pretrain(f"{TINY} --data-path {data} --split 1 --train-iters 1 --metrics-file {metrics} {flags}")[0]

    without, with_z_loss = first_step(""), first_step("--z-loss-coeff 0.5")
    assert "z_loss" not in without
    assert with_z_loss["loss"] == without["loss"]
    # A randomly initialised model's logits are near zero, so its log-sum-exp is near its loss.
    assert with_z_loss["z_loss"] == pytest.approx(without["loss"] ** 2, rel=0.05)
    assert with_z_loss["grad_norm"] != without["grad_norm"]


def test_a_cap_that_an_export_would_lose_is_refused_before_training(tmp_path, capsys):
    flags = f"pretrain {TINY} --print-config --train-iters 1 --final-logit-softcapping 30"
    flags += f" --save {tmp_path}/run --export-to {tmp_path}/model"
    assert main(flags.split()) != 0
    assert "final_logit_softcapping" in capsys.readouterr().err
