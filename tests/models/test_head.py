"""The head's log-probabilities, against a plain log-softmax and against the sampler's."""

import numpy as np
import pytest
import torch
from torch import nn

from megalm.data.batch import pack
from megalm.data.example import Example
from megalm.distributed.main_grad import MainGrad, WeightGradStore
from megalm.distributed.sharding import VOCABULARY_MULTIPLE
from megalm.distributed.tensor_parallel import BuildContext
from megalm.inference.config import SamplingParams
from megalm.inference.generate import generate
from megalm.models.heads import LMHead
from megalm.training.step import run_schedule
from megalm.training.trainer import mesh_for
from megalm_kernels import Kernels
from support.generation import random_prompts
from support.models import VOCAB, tiny_model
from support.training import build_model, on_ranks, run_of

TEMPERATURE = 0.7


class OneWeight:
    def __init__(self, weight, sunk):
        self.weight = nn.Parameter(weight)
        self.parameters = {"weight": self.weight}
        self.into = MainGrad(torch.zeros(weight.shape), WeightGradStore()) if sunk else None

    def main_grad(self, name):
        return self.into


def _check_gradients(run, dtype, tolerance):
    mesh = mesh_for(run, torch.device("cpu"))
    torch.manual_seed(0)
    hidden, weight = torch.randn(20, 16).to(dtype), (torch.randn(VOCAB, 16) / 4).to(dtype)
    targets, advantages, old = torch.randint(VOCAB, (20,)), torch.randn(20), torch.randn(20) - 6
    start, size = mesh.tp_rank.span(VOCAB, VOCABULARY_MULTIPLE)
    shard = torch.zeros(mesh.tp_rank.width(VOCAB, VOCABULARY_MULTIPLE), 16, dtype=dtype)
    shard[:size] = weight[start : start + size]

    def loss(log_probs, rows):
        count = len(scored)
        return -advantages[:count][rows] * (log_probs - old[:count][rows]).exp().clamp(max=3) / 4

    for scored in (torch.arange(20), torch.arange(1, 20, 2), torch.arange(0)):
        x, w = (tensor.float().clone().requires_grad_() for tensor in (hidden, weight))
        expected = (x @ w.T / TEMPERATURE).log_softmax(1)[scored, targets[scored]]
        (total := loss(expected, slice(None)).sum()).backward()
        for fused, sunk in ((False, False), (False, True), (True, False), (True, True)):
            weights, inputs = OneWeight(shard.clone(), sunk), hidden.clone().requires_grad_()
            head = LMHead(VOCAB, BuildContext(mesh, Kernels(), weights), block_rows=4)
            if fused:
                value, log_probs = head.token_loss(inputs, scored, targets, loss, TEMPERATURE)
            else:
                log_probs = head.log_probs(inputs, scored, targets, TEMPERATURE)
                value = loss(log_probs, slice(None)).sum()
            value.backward()
            grad = (weights.into.buffer if sunk else weights.weight.grad).float()
            torch.testing.assert_close(
                (value, log_probs, inputs.grad.float(), grad[:size]),
                (total, expected, x.grad, w.grad[start : start + size]),
                atol=tolerance,
                rtol=tolerance,
            )
            assert not grad[size:].any()


@pytest.mark.parametrize(
    ("tp", "dtype", "tolerance"),
    [(1, torch.float32, 1e-5), (2, torch.float32, 1e-5), (1, torch.bfloat16, 3e-2), (1, torch.float16, 4e-3)],
)
def test_log_probs_and_token_losses_have_the_gradients_of_a_log_softmax(tp, dtype, tolerance):
    run = run_of(f"--arch llama --num-layers 1 --hidden-size 16 --num-attention-heads 2 --vocab-size {VOCAB} --tp {tp}")
    on_ranks(run, _check_gradients, dtype, tolerance)


def _sampled_and_recomputed(run):
    model, prompts, examples, found = build_model(run), random_prompts(), [], []
    completions = generate(model, prompts, range(len(prompts)), SamplingParams(9, temperature=TEMPERATURE))
    for prompt, completion in zip(prompts, completions, strict=True):
        whole = np.concatenate([prompt, completion.tokens])
        places = np.arange(len(whole) - 1)
        weights = (places >= len(prompt) - 1).astype(np.float32)
        examples.append(Example(whole[:-1], whole[1:], weights, places, np.array([0, len(places)]), places[:1]))

    def finish(head, hidden, batch):
        found.append(head.log_probs(hidden, batch.scored, batch.targets, TEMPERATURE))
        return found[-1].sum()

    run_schedule(model, "forward", [pack(examples, model.mesh)], finish)
    return np.concatenate([completion.log_probs for completion in completions]), found[0].numpy()


@pytest.mark.parametrize("layout", ["", "--tp 2 --sequence-parallel", "--final-logit-softcapping 0.5"])
def test_the_head_recomputes_the_samplers_log_probs(tmp_path, layout):
    tiny_model("neox", tmp_path)
    for sampled, recomputed in on_ranks(run_of(f"--init-from {tmp_path} {layout}"), _sampled_and_recomputed):
        np.testing.assert_allclose(recomputed, sampled, atol=1e-4)
