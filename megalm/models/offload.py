"""Activation offload: saved tensors wait in pinned host memory, and are copied on a stream of their own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megalm_kernels.probes import cause_of

PROBE_LAYERS = 4
PROBE_ELEMENTS = 2**22  # So many that a copy outlasts the kernels after it, unless they wait for it.


class CopyStream:
    """Copies between the host and the device while the device computes. On a CPU the copies are immediate."""

    def __init__(self, device: torch.device, overlapped: bool = True) -> None:
        """Unless `overlapped`, the copies take their turn on the compute stream."""
        self.device = device
        self.streams: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self.stream = self.streams.Stream() if overlapped else self.streams.current_stream()

    def start(self, target: Tensor, source: Tensor) -> Tensor:
        """Copies after the computation that is queued so far. Keep the tensor on the device alive until `wait`."""
        self.stream.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.stream):
            return target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """Makes later computation wait for the copies. The host does not wait."""
        self.streams.current_stream().wait_stream(self.stream)


@dataclass
class _Offloaded:
    host: Tensor
    previous: "_Offloaded | None"  # The tensor that the backward pass needs after this one.
    restored: Tensor | None = None


class ActivationOffloader:
    """Offloads one forward pass's layer inputs.

    A layer's input leaves during its forward pass, and returns during the backward pass of the layer after it.
    """

    def __init__(self, copies: CopyStream) -> None:
        self.copies = copies
        self.leaving: list[Tensor] = []
        self.last: _Offloaded | None = None

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Offloads the tensors that are saved inside this block."""
        with saved_tensors_hooks(self._pack, self._unpack):
            yield
        self.copies.wait()
        self.leaving.clear()

    def _pack(self, tensor: Tensor) -> _Offloaded | Tensor:
        if not tensor.numel():  # The checkpoint of torch 2.11 saves an empty placeholder.
            return tensor
        self.leaving.append(tensor)
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        offloaded = _Offloaded(self.copies.start(host, tensor.detach()), self.last)
        # The backward pass may never ask for a tensor without a gradient, and then nothing would wait for its copy.
        self.last = offloaded if tensor.requires_grad else None
        return offloaded

    def _unpack(self, offloaded: _Offloaded | Tensor) -> Tensor:
        if isinstance(offloaded, Tensor):
            return offloaded
        restored = self._start_restoring(offloaded)
        offloaded.restored = None
        self.copies.wait()
        if offloaded.previous:
            self._start_restoring(offloaded.previous)
        return restored

    def _start_restoring(self, offloaded: _Offloaded) -> Tensor:
        if offloaded.restored is None:
            # Allocated on the compute stream, which is the one that will use and free it.
            target = torch.empty_like(offloaded.host, device=self.copies.device)
            offloaded.restored = self.copies.start(target, offloaded.host)
        return offloaded.restored


def checked_copy_stream(device: torch.device) -> tuple[CopyStream, list[str]]:
    """A stream of its own if offloading on it leaves gradients unchanged. Otherwise the compute stream and a notice."""
    copies = CopyStream(device)
    if device.type == "meta":  # There are no values to compare.
        return copies, []
    try:
        # The offloaded pass runs first, so that no freed memory already holds the right values.
        if torch.equal(_probe_gradient(device, ActivationOffloader(copies)), _probe_gradient(device, None)):
            return copies, []
        failure = "the gradient is wrong"
    except RuntimeError as error:
        failure = cause_of(error)
    notice = f"Offloading activations without overlap: the check of their copy stream failed ({failure})."
    return CopyStream(device, overlapped=False), [notice]


@torch.enable_grad()
def _probe_gradient(device: torch.device, offloader: ActivationOffloader | None) -> Tensor:
    hidden = inputs = torch.linspace(-1, 1, PROBE_ELEMENTS, dtype=torch.float32, device=device, requires_grad=True)
    for _ in range(PROBE_LAYERS):
        with offloader.layer() if offloader else nullcontext():
            hidden = hidden.sin()
    return torch.autograd.grad(hidden.sum(), inputs)[0]
