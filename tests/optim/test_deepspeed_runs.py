"""Whole runs: resuming across back ends, loading, and the command itself."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from support.corpora import write_pair
from support.models import tiny_model
from support.oracle import canonical
from support.training import metrics_in, pretrain, random_examples, run_steps

pytest.importorskip("deepspeed")

RUN = (
    "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size 211 --seq-length 16 --global-batch-size 8 "
    "--train-iters 6 --lr 1e-2 --adam-eps 1e-3 --clip-grad 0.25 --log-interval 1 --eval-iters 1 --split 9,1,0"
)
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


@pytest.fixture
def flags(tmp_path):
    data = write_pair(tmp_path / "data", np.random.default_rng(0).integers(0, 20, (40, 30)).tolist())
    return lambda name: f"{RUN} --data-path {data} --save {tmp_path}/{name} --metrics-file {tmp_path}/{name}.jsonl"


def numbers(lines):
    return [line[key] for line in lines for key in ("loss", "grad_norm", "lr", "eval_loss") if key in line]


def test_a_run_moves_through_three_layouts_and_both_back_ends(flags):
    unbroken = pretrain(f"{flags('unbroken')} {NO_DROPOUT}")
    for layout in ("--zero-stage 3 --dp 2 --pp 2", "--tp 2", "--zero-stage 2 --offload-optimizer --cp 2"):
        moved = pretrain(f"{flags('moved')} {NO_DROPOUT} {layout} --exit-interval 2")
    assert len(numbers(unbroken)) == 6 * 3 + 1
    assert numbers(moved) == pytest.approx(numbers(unbroken), abs=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        "--zero-stage 3 --dp 2",
        *(
            pytest.param(f"{stage} --dp 2 --pp 2", marks=pytest.mark.slow)
            for stage in (
                "--deepspeed --zero-stage 0",
                "--deepspeed --bf16",
                "--zero-stage 2 --fp16 --initial-loss-scale 1e7 --hysteresis 1",
                "--zero-stage 2 --offload-optimizer",
                "--offload-optimizer --offload-parameters --bf16",
            )
        ),
    ],
)
def test_resuming_on_the_same_layout_is_bitwise_equal_with_dropout(flags, layout):
    unbroken = pretrain(f"{flags('unbroken')} {layout}")
    for _ in range(2):
        resumed = pretrain(f"{flags('resumed')} {layout} --exit-interval 4")
    assert len(numbers(unbroken)) > 12 and numbers(resumed) == numbers(unbroken)


@pytest.mark.parametrize("stage", ["--zero-stage 2 --offload-optimizer", "--zero-stage 3"])
def test_rate_zero_after_a_load_leaves_the_weights_unchanged(tmp_path, stage):
    expected = canonical(tiny_model("gpt2", tmp_path))
    result = run_steps(f"--init-from {tmp_path} --dp 2 --bf16 --lr 0 {stage}", random_examples(8) * 2)
    assert result.losses[0] == result.losses[1]
    torch.testing.assert_close(result.weights, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_command_is_quiet_and_compiles_nothing(flags, tmp_path, replicas):
    config = {
        "zero_optimization": {"stage": 3, "cpu_offload": True},
        "fp16": {"enabled": True, "initial_scale_power": 8},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    words = f"{flags('run')} --cpu --dp {replicas} --deepspeed_config {tmp_path}/ds.json".split()
    done = subprocess.run(
        [sys.executable, "-m", "megalm", "pretrain", *words],
        env=os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "built")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "fp16, ZeRO-3" in done.stdout and "warn" not in (done.stdout + done.stderr).lower()
    assert metrics_in(tmp_path / "run.jsonl")[0]["loss_scale"] == 256
    assert not (tmp_path / "built").exists()
