"""A compiled backward pass must add to `main_grad` itself. Adding to a copy would be right, and slow."""

from functools import partial

import pytest
import torch

from megalm.data.batch import pack
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from megalm_kernels import matmul
from support.training import build_model, on_ranks, random_examples, run_of


def written_and_wanted(run):
    """The address of each accumulating matmul's result, and of each layer matrix's gradient."""
    model, written, addmm = build_model(run), [], torch.Tensor.addmm_
    torch.Tensor.addmm_ = lambda out, *rest, **keywords: written.append(out.data_ptr()) or addmm(out, *rest, **keywords)
    batches = [pack([example], model.mesh) for example in random_examples(3)]
    train_step(model, NextToken(32), batches, [1.0], 1, 0.0)
    matrices = [
        grad for name, grad in model.backend.gradients.items() if name.startswith("layers.") and grad.dim() == 2
    ]
    return written, [grad.data_ptr() for grad in matrices]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("flags", ["--bf16 --checkpoint-activations", "--tp 2 --sequence-parallel"])
def test_each_micro_batch_adds_to_each_buffer_in_place(flags):
    run = run_of(
        f"--arch llama --num-layers 3 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 --compile {flags}"
    )
    for written, wanted in on_ranks(run, written_and_wanted, timeout=800):
        assert [written.count(address) for address in wanted] == [3] * 12


def gradients_and_notices(run, drop_the_write):
    torch.compile = partial(torch.compile, backend="aot_eager")
    if drop_the_write:
        matmul._add_product = lambda *_: None
    model = build_model(run)
    batches = [pack([example], model.mesh) for example in random_examples(2)]
    return float(train_step(model, NextToken(32), batches, [1.0], 1, 0.0).grad_norm), model.notices


@pytest.mark.slow
def test_a_compiler_that_drops_the_write_is_noticed_and_the_gradients_stay_right():
    flags = "--arch llama --num-layers 1 --hidden-size 32 --num-attention-heads 4 --vocab-size 211"
    [(expected, _)] = on_ranks(run_of(flags), gradients_and_notices, False)
    for dropped in (False, True):
        [(norm, notices)] = on_ranks(run_of(f"{flags} --compile"), gradients_and_notices, dropped)
        assert norm == pytest.approx(expected, rel=1e-5)
        assert ["the gradient is wrong" in notice for notice in notices] == [True] * dropped
