"""Adds CONTRIBUTING.md's model family and kind of layer to a copy of the package, and uses them as a user would."""

import json
import math
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from megalm.data.builtin_corpus import write_bytes
from support.finetuning import byte_tokenizer
from support.manual import ROOT, steps_of

NEW_FILE = re.compile(r"# (megalm/models/\S+\.py)\n")
SIZES = "--num-layers 4 --hidden-size 16 --ffn-hidden-size 24 --num-attention-heads 4 --vocab-size 257 --seq-length 16"
ATTENTION, NORMS, SWIGLU, SQUARED_RELU, TABLE = 4 * 16 * 16, 2 * 16, 3 * 16 * 24, 2 * 16 * 128, 257 * 16


@pytest.fixture(scope="module")
def megalm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "megalm", folder / "megalm")
    files = {match[1]: text for _, text in steps_of(ROOT / "CONTRIBUTING.md") if (match := NEW_FILE.match(text))}
    assert len(files) == 3
    for name, text in files.items():
        (folder / name).write_text(text)
    write_bytes(folder / "text")
    (folder / "rewards.py").write_text("def length(prompts, completions):\n    return list(map(len, completions))\n")
    environment = os.environ | {"PYTHONPATH": f"{folder}:{ROOT / 'kernels'}", "XDG_CACHE_HOME": str(folder)}

    def run(command):
        words = [sys.executable, "-m", "megalm", *command.split()]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_family_in_one_file_is_imported_computed_and_exported_as_transformers_has_it(megalm, tmp_path):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4, vocab_size=257)
    config = transformers.StableLmConfig(**sizes, num_key_value_heads=2, use_qkv_bias=True, initializer_range=0.3)
    model = transformers.StableLmForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "model")
    tokens = torch.randint(257, (1, 16))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": tokens[0].tolist()}))

    megalm(
        f"sft --init-from {tmp_path}/model --train-data {tmp_path}/rows.jsonl --global-batch-size 1 --lr 0 --cpu "
        f"--metrics-file {tmp_path}/metrics --save {tmp_path}/run --export-to {tmp_path}/export"
    )
    loss = json.loads((tmp_path / "metrics").read_text().splitlines()[0])["loss"]
    expected = model(tokens, labels=tokens)
    assert loss == pytest.approx(expected.loss.item(), abs=1e-5)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported(tokens).logits, expected.logits)


def test_a_new_kind_of_layer_is_counted_and_resumes_on_another_layout(megalm, tmp_path):
    train = f"pretrain --arch hybrid {SIZES} --data-path text --global-batch-size 4 --train-iters 4 --lr 1e-2 --cpu "
    train += "--eval-iters 0 --log-interval 1 --metrics-file {0}/metrics --save {0}/run "
    log = megalm(train.format(tmp_path / "whole") + "--save-interval 2")
    megalm(train.format(tmp_path / "branch") + f"--load {tmp_path}/whole/run/step-00000002 --tp 2 --pp 2")
    whole, branch = (
        [json.loads(line) for line in (tmp_path / name / "metrics").read_text().splitlines()]
        for name in ("whole", "branch")
    )
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in branch] == pytest.approx([step[name] for step in whole[2:]], abs=1e-5)

    matrices = 4 * ATTENTION + 2 * SWIGLU + 2 * SQUARED_RELU + TABLE
    assert f"{matrices + TABLE + 4 * NORMS + 16:,} parameters" in log
    flops_per_token = 6 * matrices + 4 * 6 * 16 * 16
    assert whole[0]["tflops"] * 1e12 / whole[0]["tokens_per_s"] == pytest.approx(flops_per_token)


@pytest.mark.slow
def test_a_new_kind_of_layer_generates_what_its_training_pass_predicts(megalm, tmp_path):
    """PPO logs the gap between the sampler's log-probabilities and those of the training forward pass."""
    pretrain = f"pretrain --arch hybrid {SIZES} --data-path text --global-batch-size 4 --train-iters 4 --lr 1e-2 --cpu"
    vocabulary = len(byte_tokenizer(tmp_path).vocabulary)
    megalm(f"{pretrain} --vocab-size {vocabulary} --tokenizer-model {tmp_path} --eval-iters 0 --save {tmp_path}/run")
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": "def f" * (1 + n % 2)}) for n in range(4)))
    megalm(
        f"ppo --init-from {tmp_path}/run --train-data {tmp_path}/rows.jsonl --reward-function rewards:length --cpu "
        f"--global-batch-size 4 --rollout-batch-size 2 --max-new-tokens 5 --tp 2 --metrics-file {tmp_path}/metrics"
    )
    assert json.loads((tmp_path / "metrics").read_text().splitlines()[0])["sampler_gap"] < 1e-5


def test_the_planner_follows_a_new_kind_of_layer(megalm):
    plan = "plan --device h100 --gpus 1 --json --top 1 --num-layers 4 --hidden-size 1024 --ffn-hidden-size 2048 "
    plan += "--vocab-size 1024 --seq-length 1024 --micro-batch-size 1 --no-checkpoint-activations --arch "
    dense, hybrid = (json.loads(megalm(plan + arch))[0] for arch in ("llama", "hybrid"))
    more_parameters = 2 * (2 * 1024 * 8192 - 3 * 1024 * 2048)
    assert math.isclose(hybrid["memory_bytes"]["weights"] - dense["memory_bytes"]["weights"], 2 * more_parameters)
    assert hybrid["memory_bytes"]["activations"] > dense["memory_bytes"]["activations"]
    assert hybrid["step_time"] > dense["step_time"]
