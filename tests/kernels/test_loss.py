"""The blocked loss against autograd on whole float64 logits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megalm_kernels import VocabShard
from support.kernel_backends import BACKENDS, DTYPES, assert_near

pytestmark = BACKENDS


def problem(backend, rows, size, dtype=torch.float32):
    torch.manual_seed(0)
    targets = torch.randint(size, (rows,), device=backend.device)
    targets[:2] = torch.tensor([0, size - 1])[:rows]
    scales = backend.randn(rows)
    scales[3::4] = 0
    return backend.randn(rows, 12, dtype=dtype), backend.randn(size, 12, dtype=dtype) / 2, targets, scales


def capped_logits(hidden, weight, temperature=1.0, softcap=None):
    logits = hidden.double() @ weight.double().T
    return (softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature


def oracle(hidden, weight, targets, scales, temperature=1.0, softcap=None, z_loss_coeff=0.0):
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logits = capped_logits(hidden, weight, temperature, softcap)
    losses = F.cross_entropy(logits, targets, reduction="none")
    total = ((losses + z_loss_coeff * logits.logsumexp(1).square()) * scales).sum()
    return losses, *torch.autograd.grad(total, [hidden, weight])


def with_padding(weight, rows):
    """Appends padding rows so large that they would take all the probability if the softmax included them."""
    return torch.cat([weight, weight.new_full((rows - len(weight), weight.shape[1]), 50)])


def run(backend, hidden, weight, targets, scales, vocab=None, **options):
    grad_weight = torch.zeros_like(weight, dtype=torch.float32)
    vocab = vocab or VocabShard(0, len(weight))
    loss = backend.kernels.blocked_loss
    return *loss(hidden, weight, targets, vocab, scales=scales, grad_weight=grad_weight, **options), grad_weight


@DTYPES
@pytest.mark.parametrize(("size", "block_rows", "temperature"), [(37, 4, 1.0), (8300, None, 0.7)])
def test_losses_and_gradients(backend, dtype, size, block_rows, temperature):
    hidden, weight, targets, scales = problem(backend, 9, size, dtype)
    padded, vocab = with_padding(weight, size + 11), VocabShard(0, size)
    got = run(backend, hidden, padded, targets, scales, vocab, block_rows=block_rows, temperature=temperature)
    assert [x.dtype for x in got] == [torch.float32, dtype, torch.float32]
    assert not got[2][size:].any()
    for result, want in zip(
        (*got[:2], got[2][:size]), oracle(hidden, weight, targets, scales, temperature), strict=True
    ):
        assert_near(result, want, dtype)


@DTYPES
@pytest.mark.parametrize(
    ("size", "temperature", "softcap", "z_loss_coeff"),
    [(37, 1.0, 2, 0.0), (37, 1.0, None, 0.3), (1100, 0.7, 3.0, 0.05), (37, 1.0, 50, 0.0), (37, 1.0, 1e4, 0.0)],
)
def test_the_soft_cap_and_the_z_loss(backend, dtype, size, temperature, softcap, z_loss_coeff):
    hidden, weight, targets, scales = problem(backend, 5, size, dtype)
    options = dict(temperature=temperature, softcap=softcap, z_loss_coeff=z_loss_coeff)
    padded, vocab, lse = with_padding(weight, size + 11), VocabShard(0, size), torch.empty_like(scales)
    got = run(backend, hidden, padded, targets, scales, vocab, block_rows=3, log_sum_exps=lse, **options)
    assert not got[2][size:].any()
    assert_near(lse, capped_logits(hidden, weight, temperature, softcap).logsumexp(1), dtype)
    for result, want in zip((*got[:2], got[2][:size]), oracle(hidden, weight, targets, scales, **options), strict=True):
        assert_near(result, want, dtype)


@pytest.mark.parametrize("first_ids", [-1000, 0, 1000])
def test_logits_far_beyond_the_soft_cap(backend, first_ids):
    hidden, weight, targets, scales = problem(backend, 4, 1300)
    hidden[:, 0] = 1
    weight[:600, 0] = first_ids
    weight[1200:, 0] = 60
    options = dict(softcap=50.0, z_loss_coeff=1e-3)
    got = run(backend, hidden, weight, targets, scales, **options)
    losses, _, grad_weight = oracle(hidden, weight, targets, scales, **options)
    assert got[1].isfinite().all()
    torch.testing.assert_close(got[0].double(), losses, rtol=0, atol=5e-5)  # fp32 holds a loss of 100 to 8e-6.
    torch.testing.assert_close(got[2].double(), grad_weight, rtol=0, atol=5e-5 * scales.abs().max().item())


@pytest.mark.parametrize(("everywhere", "late"), [(-200, 0), (200, 0), (0, 25), (0, 300), (-100, 100)])
def test_logits_far_from_zero_and_from_the_first_ids(backend, everywhere, late):
    hidden, weight, targets, scales = problem(backend, 5, 1300)
    hidden[:, 0], weight[:, 0] = 1, everywhere
    weight[1200:, 0] += late
    for result, want in zip(
        run(backend, hidden, weight, targets, scales), oracle(hidden, weight, targets, scales), strict=True
    ):
        # fp32 holds a logit of 300 to 3e-5, and the gradient of `hidden` multiplies that by the same weights.
        assert (result - want).abs().max() <= 1e-4 * max(1, abs(everywhere), late, want.abs().max())
        assert (result - want)[..., 1:].abs().max() <= 2e-4 * max(1, want.abs().max())


def test_either_gradient_can_be_left_out(backend):
    hidden, weight, targets, scales = problem(backend, 5, 4200)
    losses, grad_hidden, _ = oracle(hidden, weight, targets, scales)
    arguments = (hidden.requires_grad_(), weight.requires_grad_(), targets, VocabShard(0, 4200))
    alone, nothing = backend.kernels.blocked_loss(*arguments, block_rows=2)
    assert nothing is None and not alone.requires_grad
    assert_near(alone, losses, torch.float32)
    assert_near(backend.kernels.blocked_loss(*arguments, scales=scales)[1], grad_hidden, torch.float32)


@DTYPES
@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_to_score_adds_exactly_zero(backend, dtype, rows):
    hidden, weight, targets, scales = problem(backend, rows, 10, dtype)
    before = backend.randn(10, 12)
    grad = before.clone()
    losses, grad_hidden = backend.kernels.blocked_loss(
        hidden, weight, targets, VocabShard(0, 10), scales=scales * 0, grad_weight=grad
    )
    assert losses.shape == (rows,) and losses.isfinite().all()
    assert torch.equal(grad_hidden, torch.zeros_like(hidden)) and torch.equal(grad, before)


@pytest.mark.parametrize("offset", [-300.0, 300.0])
def test_logits_far_from_zero(backend, offset):
    hidden, weight, targets, scales = problem(backend, 4, 2100)
    hidden[:, 0], weight[:, 0] = 1, offset
    losses, _, grad_weight = run(backend, hidden, weight, targets, scales)
    want, _, want_weight = oracle(hidden, weight, targets, scales)
    # fp32 holds a logit near 300 to 3e-5, and each is a sum of twelve rounded terms.
    torch.testing.assert_close(losses.double(), want, rtol=0, atol=3e-4)
    torch.testing.assert_close(grad_weight.double(), want_weight, rtol=0, atol=3e-4 * want_weight.abs().max().item())


def test_an_overflow_in_the_model_reaches_the_loss(backend):
    hidden, weight, targets, scales = problem(backend, 3, 20, torch.float16)
    weight[7] = torch.nan
    assert run(backend, hidden, weight, targets, scales)[0].isnan().all()


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**17])
def test_fp16_gradients_survive_any_scale_and_add_to_what_is_there(backend, scale):
    hidden, weight, targets, _ = problem(backend, 6, 500, torch.float16)
    scales = torch.full_like(targets, scale, dtype=torch.float32)
    weight /= 16
    *_, want = oracle(hidden, weight, targets, scales)
    grad = want.float()
    _, grad_hidden = backend.kernels.blocked_loss(
        hidden, weight, targets, VocabShard(0, 500), scales=scales, grad_weight=grad
    )
    assert grad_hidden.isfinite().all()
    untargeted = torch.bincount(targets, minlength=500) == 0  # Their gradients come only from small probabilities.
    assert_near(grad[untargeted], 2 * want[untargeted], torch.float16)
    assert_near(grad, 2 * want, torch.float16)


def test_sums_over_blocks_are_kept_in_fp32(backend):
    hidden, weight, targets, scales = problem(backend, 3, 8, torch.bfloat16)
    grad = torch.full((8, 12), 1024.0, device=backend.device)  # In bf16 its next value is 1032.
    backend.kernels.blocked_loss(
        hidden, weight, targets, VocabShard(0, 8), scales=scales, grad_weight=grad, block_rows=1
    )
    assert_near(grad - 1024, oracle(hidden, weight, targets, scales)[2], torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [((16, 16, 5, 0), {}), ((2100, 1), {}), ((16, 5, 0), {"softcap": 2.0, "z_loss_coeff": 0.1})],
    ids=str,
)
def test_vocabulary_shards_agree_with_whole_logits(backend, dtype, sizes, options):
    hidden, weight, targets, scales = problem(backend, 5, sum(sizes), dtype)
    posted, calls = [None] * len(sizes), [0] * len(sizes)
    barrier, turn = threading.Barrier(len(sizes), timeout=120), threading.Lock()

    def rank(index):
        def gather(stats):
            assert stats.is_contiguous() and stats.dtype == torch.float32
            posted[index], calls[index] = stats, calls[index] + 1
            turn.release()
            try:
                barrier.wait()
                gathered = torch.stack(posted)
                barrier.wait()
            finally:
                turn.acquire()
            return gathered

        start = sum(sizes[:index])
        shard = with_padding(weight[start : start + sizes[index]], sizes[0])
        with turn:  # Triton's interpreter runs one kernel at a time.
            vocab = VocabShard(start, sizes[index], gather)
            return run(backend, hidden, shard, targets, scales, vocab, block_rows=3, **options)

    with ThreadPoolExecutor(len(sizes)) as pool:
        losses, grad_hidden, grad_weight = zip(*pool.map(rank, range(len(sizes))), strict=True)
    want = oracle(hidden, weight, targets, scales, **options)
    assert calls == [2] * len(sizes)
    assert all(torch.equal(other, losses[0]) for other in losses)
    assert not any(grad[size:].any() for grad, size in zip(grad_weight, sizes, strict=True))
    assert_near(losses[0], want[0], dtype)
    assert_near(sum(grad.float() for grad in grad_hidden), want[1], dtype)
    assert_near(torch.cat([grad[:size] for grad, size in zip(grad_weight, sizes, strict=True)]), want[2], dtype)


@DTYPES
def test_holds_one_block_and_reads_nothing_on_the_host(backend, dtype):
    # The tiled fp32 path runs only on a CPU, where reading a value causes no device sync.
    host_only = (backend.device, backend.version, dtype) == ("cpu", "torch", torch.float32)

    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert host_only or func not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.numel())
            return result

    inputs = problem(backend, 30, 100, dtype)
    with Watch() as watch:
        run(backend, *inputs, block_rows=15)
    if backend.device == "cpu" and backend.version == "triton":  # The interpreter views each argument as bytes.
        assert watch.largest <= 15 * 100 * dtype.itemsize
    else:
        assert watch.largest == 15 * 100


@pytest.mark.parametrize(
    "options",
    [{"block_rows": 0}, {"temperature": 0.0}, {"vocab": VocabShard(0, 11)}, {"softcap": 0.0}, {"z_loss_coeff": -1.0}],
)
def test_impossible_arguments_are_refused(backend, options):
    with pytest.raises(ValueError, match=", not "):
        run(backend, *problem(backend, 3, 10), **options)
