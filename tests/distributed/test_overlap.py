"""Overlapped tensor-parallel passes, against plain torch, on collectives that are as late as NCCL's may be."""

import itertools
import random
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megalm.data.batch import pack
from megalm.distributed.layout import Layout
from megalm.distributed.main_grad import MainGrad, WeightGradStore
from megalm.distributed.mesh import build_mesh
from megalm.distributed.overlap.chunks import overlap_for
from megalm.distributed.overlap.passes import ColumnPasses, RowPasses
from megalm.errors import UserError
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from support.ranks import run_ranks
from support.training import build_model, on_ranks, random_examples, run_of

SMALL = "--arch llama --num-layers 3 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 --tp 2"


class LateCollectives(TorchDispatchMode):
    """A collective reads its input only when it is waited for, and until then its output is NaN.

    `exposed` counts, for each group's role, the elements of the collectives that no matmul overlapped.
    """

    def __init__(self):
        super().__init__()
        self.queue, self.matmuls, self.exposed = [], 0, Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.matmuls += operation.__name__.startswith(("mm", "addmm", "bmm", "baddbmm"))
        return operation(*args, **kwargs or {})

    def patch(self):
        names = "allreduce all_gather_single reduce_scatter_single all_to_all_single"
        if not hasattr(dist.ProcessGroup, "all_gather_single"):  # torch 2.11.
            names = "allreduce _allgather_base _reduce_scatter_base alltoall_base"
        methods = {name: self.delayed(getattr(dist.ProcessGroup, name)) for name in names.split()}
        return mock.patch.multiple(dist.ProcessGroup, **methods)

    def delayed(self, method):
        return lambda group, *args: self.start(group, method, *args)

    def start(self, group, method, *args):
        tensors = args[0] if isinstance(args[0], list) else args[:2]
        if tensors[0].untyped_storage() is not tensors[-1].untyped_storage():
            tensors[0].fill_(torch.nan)
        entry = (partial(method, group, *args), group.group_desc, max(map(torch.numel, tensors)), self.matmuls)
        self.queue.append(entry)

        def wait():
            while any(each is entry for each in self.queue):
                run, role, elements, matmuls = self.queue.pop(0)
                self.exposed[role] += elements * (matmuls == self.matmuls)
                run().wait()

        return mock.Mock(wait=wait)


def random_layers(seed):
    mesh = build_mesh(Layout(tp=dist.get_world_size()), torch.device("cpu"), 1)
    tp, rank, choices = mesh.tp.size, mesh.tp.rank, random.Random(seed)
    torch.manual_seed(seed)
    modes = ("autograd", "frozen", "main_grad", "deferred")
    for column, sequence_parallel, mode, chunks in itertools.product((True, False), (True, False), modes, (1, 2, 5)):
        tokens, hidden, width = tp * choices.choice([1, 3, 7, 10]), choices.randint(1, 9), tp * choices.randint(1, 5)
        weight = torch.randn((width, hidden) if column else (hidden, width), requires_grad=True)
        inputs = torch.randn(weight.shape[1], tokens).t().requires_grad_()  # Not contiguous.
        bias = choices.choice([None, torch.randn(len(weight))])
        outputs = F.linear(inputs, weight, bias)
        outputs.backward(grad := torch.randn_like(outputs))

        def own(tensor, dim):
            return tensor if tensor is None or dim is None else tensor.detach().chunk(tp, dim)[rank]

        outer = 0 if sequence_parallel else None
        input_dim, output_dim, weight_dim = (outer, 1, 0) if column else (1, outer, 1)
        own_inputs, own_weight = own(inputs, input_dim), own(weight, weight_dim)
        store = WeightGradStore()
        store.deferred = [] if mode == "deferred" else None
        main_grad = MainGrad(torch.zeros_like(own_weight), store) if mode in modes[2:] else None
        passes = (ColumnPasses if column else RowPasses)(
            main_grad,
            postpone_wgrad=chunks > 1,
            group=mesh.tp,
            sequence_parallel=sequence_parallel,
            overlap=overlap_for(False, chunks),
        )
        with torch.no_grad(), (late := LateCollectives()).patch():
            result = passes.forward(own_inputs, own_weight, own(bias, 0 if column else None))
            grad_inputs, grad_weight = passes.backward(own(grad, output_dim), own_inputs, own_weight, mode != "frozen")
            assert mode != "deferred" or not main_grad.buffer.any()
            for work in (store.flush, *(store.deferred or ())):
                work()
        assert not late.queue
        torch.testing.assert_close(result, own(outputs, output_dim))
        torch.testing.assert_close(grad_inputs, own(inputs.grad, input_dim))
        expected = None if mode == "frozen" else own(weight.grad, weight_dim)
        torch.testing.assert_close(main_grad.buffer if main_grad else grad_weight, expected)


@pytest.mark.parametrize("tp", [2, 3])
def test_the_passes_match_an_unsplit_linear_layer(tp):
    run_ranks(tp, random_layers, tp)


def check_operators(sequence_parallel):
    group = dist.group.WORLD.group_name
    hidden, inner = torch.randn(6, 8), torch.randn(12 if sequence_parallel else 6, 4)
    for column, inputs, grad in ((True, hidden, inner), (False, inner, hidden)):
        weight, rest = torch.randn(grad.shape[1], inputs.shape[1]), (column, group, sequence_parallel, [2, 1, 1])
        torch.library.opcheck(torch.ops.megalm.tp_linear, (inputs, weight, torch.randn(len(weight)), *rest))
        for main_grad, trained in ((None, False), (None, True), (torch.zeros_like(weight), True)):
            torch.library.opcheck(
                torch.ops.megalm.tp_linear_backward, (grad, inputs, weight, main_grad, trained, *rest)
            )


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_compilers_operators_describe_their_results(sequence_parallel):
    run_ranks(2, check_operators, sequence_parallel)


def exposed_in_a_step(run, role="tp"):
    """In units of one collective of the hidden states."""
    model = build_model(run)
    batch = pack(random_examples(16), model.mesh)
    with LateCollectives() as late, late.patch():
        train_step(model, NextToken(run.seq_length), [batch], [1.0], 1, 1e-3)
    return late.exposed[role] / (len(batch.tokens) * run.config.hidden_size)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        # Six in each of the three layers, and two each at the embedding and the head.
        ("--sequence-parallel --no-tp-comm-overlap", 3 * 6 + 4),
        # A postponed wgrad covers the all-gather of every row-parallel backward pass but the first.
        ("--sequence-parallel --tp-comm-chunks 1", 3 * 4 + 1 + 4),
        ("--sequence-parallel --tp-comm-chunks 4", (3 * 4 + 1) / 4 + 4),
        ("--tp-comm-chunks 4", 3 * 2 / 4 + 2),
    ],
)
def test_matmuls_cover_all_but_one_chunk_of_a_collective(flags, expected):
    exposed = on_ranks(run_of(f"{SMALL} {flags}"), exposed_in_a_step)[0]
    assert expected - 0.1 < exposed < expected + 0.3  # The loss's statistics and the norms' gradients add a little.


def test_postponed_wgrads_cover_the_backward_all_to_alls():
    exposed = on_ranks(run_of(f"{SMALL} --tp 1 --cp 2"), exposed_in_a_step, "cp")[0]
    assert exposed == 3 * (3 + 1)  # Each layer's forward pass exchanges q, k and v, and then attention's output.


def gradient_norm(run, bucket_elements):
    with mock.patch("megalm.optim.buckets.BUCKET_ELEMENTS", bucket_elements):
        model = build_model(run)
    batch = pack(random_examples(4), model.mesh)
    return float(train_step(model, NextToken(run.seq_length), [batch], [1.0], 1, 1e-3).grad_norm)


def test_a_bucket_is_reduced_only_after_its_postponed_wgrads():
    run = run_of(f"{SMALL} --dp 2 --sequence-parallel")
    one_bucket, one_for_each_layer = (on_ranks(run, gradient_norm, elements)[0] for elements in (1 << 30, 1))
    assert one_for_each_layer == pytest.approx(one_bucket, rel=1e-5)


def with_a_faulty_bmm(run, fault):
    real = torch.bmm

    def bmm(*args, out):
        if fault == "raises":
            raise RuntimeError("no such kernel")
        return real(*args, out=out).add_(fault == "wrong" and dist.get_rank() == 3)

    with mock.patch("torch.bmm", bmm):
        model = build_model(run)
    return model.backend.module.layers["0"].mlp.up.passes.overlap is not None, model.notices


@pytest.mark.parametrize(("fault", "cause"), [(None, None), ("raises", "no such kernel"), ("wrong", "another rank")])
def test_all_ranks_fall_back_with_a_notice_if_one_fails_the_check(fault, cause):
    results = on_ranks(run_of(f"{SMALL} --dp 2 --sequence-parallel --bf16"), with_a_faulty_bmm, fault)
    assert [overlapped for overlapped, _ in results] == [not fault] * 4
    assert [cause in notice for notice in results[0][1]] == ([True] if fault else [])


@pytest.mark.parametrize(
    ("tokens", "hidden_size", "width", "chunks"),
    [(8192, 8192, 1024, 4), (4096, 4096, 3584, 2), (4096, 4096, 768, 1), (1024, 4096, 28672, 1), (1, 8, 8, 1)],
)
def test_a_gpu_cuts_only_large_matmuls_with_large_collectives(tokens, hidden_size, width, chunks):
    assert overlap_for(True, None).chunks(tokens, hidden_size, width, 2) == chunks


def test_chunks_without_overlap_are_refused():
    with pytest.raises(UserError, match="--tp-comm-chunks has no effect"):
        run_of(f"{SMALL} --no-tp-comm-overlap --tp-comm-chunks 2")
