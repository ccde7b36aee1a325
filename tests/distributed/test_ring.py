"""Ring attention against a dense mask: its calls by counting, and its passes on real ranks with every kernel."""

import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cp_balance import RANKS, excess, packed_rows
from megalm.distributed.collectives import all_gather
from megalm.distributed.context_parallel import ring
from megalm.distributed.context_parallel.stripes import Stripe, calls_between
from megalm.distributed.layout import Layout
from megalm.distributed.mesh import build_mesh
from megalm_kernels.attention import attention
from megalm_kernels.attention.batched import CUDNN, EFFICIENT
from megalm_kernels.attention.blocked import BLOCKED
from megalm_kernels.attention.candidates import candidates
from megalm_kernels.attention.varlen import FLASH_2, FLASH_3, FLASH_4
from support import gpu_attention
from support.attention import CONTINUES, assert_matches_oracle, dense_mask, inputs, segments_of
from support.ranks import run_ranks

SEGMENTS = st.integers(1, 40).flatmap(
    lambda length: st.tuples(st.just(length), st.sampled_from([0, CONTINUES, length]) | st.integers(0, length))
)


def meetings(call, count):
    """How often the call lets each of `count` queries see each of `count` keys."""
    lengths = np.diff(call.offsets)
    prefixes = np.zeros_like(lengths) if call.prefixes is None else call.prefixes
    seen = dense_mask(list(zip(lengths.tolist(), prefixes.tolist(), strict=True)), call.window).numpy()
    seen[call.void if call.void is not None else []] = False
    table = np.zeros((count, count), np.int64)
    np.add.at(table, np.ix_(np.arange(count)[call.queries], np.arange(count)[call.keys]), seen)
    return table


@settings(max_examples=100)
@given(
    layout=st.lists(SEGMENTS, min_size=1, max_size=5),
    size=st.sampled_from([2, 3, 4, 8]),
    window=st.none() | st.integers(1, 60),
    multiple=st.sampled_from([0, 1]),
    tokens=st.sampled_from([1, 4, 1000]),
)
def test_each_query_meets_each_visible_key_once(layout, size, window, multiple, tokens):
    layout[0] = layout[0][0], layout[0][1] or 0
    if padding := -sum(length for length, _ in layout) % size:
        layout.append((padding, 0))
    segments, mask = segments_of(layout), dense_mask(layout, window).numpy()
    for query, key in itertools.product(range(size), repeat=2):
        calls = calls_between(segments, Stripe(query, size), Stripe(key, size), window, multiple)
        found = sum(meetings(part, len(mask) // size) for call in calls for part in call.split(tokens))
        assert (found == mask[query::size, key::size]).all()


def test_a_short_prompts_many_squares_are_spread_over_calls():
    layout = [(2, 0), (1200, CONTINUES)]
    calls = calls_between(segments_of(layout), Stripe(0, 2), Stripe(1, 2), None, 0)
    assert [len(call.offsets) - 1 for call in calls[1:]] == [256, 256, 88]
    assert (sum(meetings(call, 601) for call in calls) == dense_mask(layout).numpy()[::2, 1::2]).all()


def test_the_ranks_share_one_documents_work_evenly():
    assert all(max(excess(np.array([0, 2047]), ranks)[:2]) < 0.1 for ranks in RANKS)


@pytest.mark.shared
@pytest.mark.parametrize("name", ["web-2048", "web-512"])
def test_the_ranks_share_each_packed_rows_work_evenly(shared, name):
    rows = packed_rows(shared / "data/mds" / name)
    assert all(max(excess(row, ranks)[:2]) < 0.1 for row in rows for ranks in RANKS)


class Stripes(torch.autograd.Function):
    """Every rank has the whole tensor. `gather` says which way the forward pass goes."""

    @staticmethod
    def forward(ctx, tensor, group, gather):
        ctx.arguments = group, not gather
        if not gather:
            return tensor[group.rank :: group.size].clone()
        return all_gather(tensor, group).wait().unflatten(0, (group.size, -1)).transpose(0, 1).flatten(0, 1)

    @staticmethod
    def backward(ctx, grad):
        return Stripes.apply(grad, *ctx.arguments), None, None


def on_a_ring(kernels=(), attend=attention):
    """A function like `attention`, whose work the ranks share."""
    size = torch.distributed.get_world_size()
    group = build_mesh(Layout(cp=size, ring=size), torch.device("cpu"), 1).ring
    strategy = functools.partial(ring.ring_attention, ring=group)
    names = ",".join(kernel.name for kernel in kernels)

    def whole(q, k, v, segments, rate, seed, **options):
        stripes = (Stripes.apply(x, group, False) for x in (q, k, v))
        out = attend(*stripes, segments, rate, seed + group.rank, kernels=names, strategy=strategy, **options)
        return Stripes.apply(out, group, True)

    return whole


MIXED = [(14, 0), (1, 0), (13, 8), (7, CONTINUES), (2, CONTINUES), (4, 4), (1, 0)]


def check_kernels():
    ring.CPU_CALL_TOKENS = 6
    for kernel in (None, FLASH_2, FLASH_3, FLASH_4, EFFICIENT):
        attend = on_a_ring([kernel, BLOCKED] if kernel else ())
        with gpu_attention.stand_ins():
            for rate, window in [(0.0, None), (0.0, 2), (0.0, 11), (0.3, 11)][
                : 3 if kernel in (FLASH_3, FLASH_4) else 4
            ]:
                tensors = inputs(MIXED, 3, 1, 48, torch.float64)
                assert_matches_oracle(tensors, MIXED, segments_of(MIXED), rate, window, 0.2, attend)
    assert_matches_oracle(inputs(MIXED, dtype=torch.bfloat16), MIXED, segments_of(MIXED), attend=on_a_ring())

    ran, rows = [], [(384, 0)]
    with gpu_attention.stand_ins(
        cudnn_forward=lambda *args, **options: ran.append(1) or gpu_attention.cudnn_forward(*args, **options)
    ):
        assert_matches_oracle(inputs(rows, 2, 1), rows, segments_of(rows), attend=on_a_ring([CUDNN]))
    assert len(ran) == 3


@pytest.mark.slow
def test_every_kernel_gives_the_dense_result_on_a_ring():
    run_ranks(3, check_kernels)


def check_on_one_gpu():
    for layout, window in ((MIXED, None), (MIXED, 11), ([(768, 0)], None), ([(500, 0), (268, 0)], 100)):
        tensors = inputs(layout, size=64, dtype=torch.bfloat16, device="cuda:0")
        kernels = candidates(tensors[0].device, torch.bfloat16, 64, False)
        assert_matches_oracle(tensors, layout, segments_of(layout), window=window, attend=on_a_ring(kernels))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpus_own_kernels_give_the_dense_result_on_a_ring():
    """The ranks share one GPU, and gloo carries their tensors."""
    run_ranks(3, check_on_one_gpu)


def check_compiled():
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    attend = on_a_ring(attend=torch.compile(attention, backend=backend, fullgraph=True))
    for layout in (MIXED, [(30, 0), (12, 5)], [(21, 0)] * 2):
        assert_matches_oracle(inputs(layout), layout, segments_of(layout), window=9, attend=attend)
    assert len(graphs) == 1
    assert_matches_oracle(inputs(MIXED, size=48), MIXED, segments_of(MIXED), 0.3, attend=attend)


@pytest.mark.slow
def test_a_compiled_ring_needs_one_graph_for_all_masks():
    run_ranks(2, check_compiled)


def record_passes():
    """The order of transfers and kernel calls, and the sizes of what is saved for the backward pass."""
    events, saved = [], []

    class Recorded(ring.Pending):
        def wait(self):
            events.append("wait")
            return super().wait()

    def recording(name, function):
        return lambda *arguments: events.append(name) or function(*arguments)

    shift = ring.ring_shift
    ring.ring_shift = recording("send", lambda *arguments: Recorded(*shift(*arguments)))
    ring.forward_pass = recording("attend", ring.forward_pass)
    ring.backward_pass = recording("attend", ring.backward_pass)
    q, k, v, grad = (x.requires_grad_() for x in inputs([(30, 0)]))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        out = on_a_ring()(q, k, v, segments_of([(30, 0)]), 0.0, torch.tensor(0))
    forward = " ".join(events)
    events.clear()
    out.backward(grad)
    return forward, " ".join(events), saved


def test_transfers_overlap_attention_and_only_a_ranks_own_keys_are_saved():
    for forward, backward, saved in run_ranks(3, record_passes):
        assert forward == "send attend wait send attend wait attend"
        assert backward == "send wait send attend send wait attend wait send attend wait"
        assert saved == [(10, 4, 8), (10, 2, 8), (10, 2, 8), (10, 4, 8), (4, 10)]
