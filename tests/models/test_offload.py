"""Activation offload, on a copy stream that runs nothing until the compute stream waits for it."""

import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megalm.models.offload import ActivationOffloader, CopyStream, checked_copy_stream
from megalm.models.recompute import checkpoint_activations
from support.kernel_backends import NEEDS_GPU


class LateCopies(TorchDispatchMode):
    """`covered` has, for each finished copy, whether a matmul ran between its start and the wait for it."""

    def __init__(self, stream):
        super().__init__()
        self.stream, self.queue, self.matmuls, self.covered = stream, [], 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.matmuls += operation is torch.ops.aten.mm.default
        if torch.cpu.current_stream() is self.stream and operation is torch.ops.aten.copy_.default:
            self.queue.append((*args[:2], self.matmuls))
            return args[0].fill_(torch.nan)
        return operation(*args, **kwargs or {})

    def wait_stream(self, other):
        while other is self.stream and self.queue:
            target, source, matmuls = self.queue.pop(0)
            target.data.copy_(source)
            self.covered.append(matmuls < self.matmuls)


@pytest.mark.parametrize("frozen_layers", [0, 2])
def test_copies_overlap_layers_and_leave_the_gradients_alone(frozen_layers):
    torch.manual_seed(0)
    weights = [torch.randn(8, 8, requires_grad=number >= frozen_layers) for number in range(5)]
    hidden = expected = torch.randn(3, 8, requires_grad=not frozen_layers)
    copies, outputs = CopyStream(torch.device("cpu")), []
    offloader = ActivationOffloader(copies)
    with LateCopies(copies.stream) as late, mock.patch("torch.cpu.Stream.wait_stream", late.wait_stream):
        for weight in weights:
            with offloader.layer():
                hidden = checkpoint_activations(lambda x, weight=weight: (x @ weight).sin(), hidden)
            outputs.append(weakref.ref(hidden.untyped_storage()))
        assert [output() for output in outputs[:-1]] == [None] * 4
        gradients = torch.autograd.grad(hidden.sum(), weights[frozen_layers:])
    for weight in weights:
        expected = (expected @ weight).sin()
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), weights[frozen_layers:]), rtol=0, atol=0)
    assert not late.queue
    # The last layer's input is needed at once, and one without a gradient is copied back only on demand.
    assert late.covered == [True] * 5 + ([False, True, False] if frozen_layers else [False] + [True] * 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def test_a_working_stream_passes_the_check(device):
    copies, notices = checked_copy_stream(torch.device(device))
    assert not notices and copies.stream != copies.streams.current_stream()


@pytest.mark.parametrize(
    ("wait", "cause"),
    [(mock.Mock(), "the gradient is wrong"), (mock.Mock(side_effect=RuntimeError("no events")), "no events")],
)
def test_a_broken_stream_gives_way_to_the_compute_stream(wait, cause):
    stream = torch.cpu.Stream()
    stream.wait_stream = wait
    with LateCopies(stream), mock.patch("torch.cpu.Stream", return_value=stream):
        copies, (notice,) = checked_copy_stream(torch.device("cpu"))
    assert cause in notice and copies.stream is torch.cpu.current_stream()
