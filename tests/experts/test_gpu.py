"""Sparse models on GPUs, with the Triton kernels and NCCL's all-to-all."""

import pytest
import torch

from megalm.inference.config import SamplingParams
from support.experts import balanced_steps
from support.generation import generated, random_prompts, their_greedy
from support.models import tiny_model
from support.training import assert_same, random_examples, run_steps


def gpus(count):
    return [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")]


pytestmark = pytest.mark.parametrize(
    "layout", [pytest.param("--ep 1", marks=gpus(1)), pytest.param("--ep 2", marks=gpus(2))]
)


def test_training_follows_transformers(tmp_path, layout):
    examples = random_examples(16, masks=True)
    expected, _ = balanced_steps(tiny_model("qwen3_moe", tmp_path), examples, balance=0.5)
    flags = f"--init-from {tmp_path} --moe-aux-loss-coeff 0.5 --kernels triton {layout}"
    assert_same(run_steps(flags, examples, device="cuda"), expected)


def test_generation_follows_transformers(tmp_path, layout):
    model, prompts = tiny_model("qwen3_moe", tmp_path), random_prompts()
    flags = f"--init-from {tmp_path} --kernels triton {layout}"
    (completions,) = generated(flags, prompts, SamplingParams(12, greedy=True), device="cuda")
    assert [each.tokens.tolist() for each in completions] == [their_greedy(model, prompt, 12) for prompt in prompts]
