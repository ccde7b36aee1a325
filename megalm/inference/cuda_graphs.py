"""Replays a function as a CUDA graph, once the graph has been seen to give the function's own result."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from megalm.distributed.collectives import all_reduce
from megalm.distributed.mesh import Mesh
from megalm.training.model import Model

TOLERANCE = 4  # In units of the dtype's epsilon. Only kernels that add with atomics differ between two runs at all.


class Graphed:
    """A function of one tensor. Its result is valid until the next call. All TP ranks call it together.

    The first call runs the function and captures it. The second runs both the function and the graph, on the new
    input, and compares them. Later calls only replay the graph. If either stage fails, the model's `cuda_graphs` is
    turned off with a notice. The function must therefore be safe to run twice, and any other tensor that it reads,
    weights included, must keep its storage for as long as this object is used.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], model: Model) -> None:
        self.function = function
        self.model = model
        self.graph: torch.cuda.CUDAGraph | None = None
        self.checked = False

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self.model.cuda_graphs:
            return self.function(inputs)
        if self.graph is None:
            self.inputs = inputs.clone()
            result = self.function(self.inputs)  # Compiles Triton's kernels and connects NCCL, which a capture cannot.
            self._fall_back_together(self._capture())
            return result
        self.inputs.copy_(inputs)
        self.graph.replay()
        if self.checked:
            return self.output
        self.checked = True
        result = self.function(self.inputs)
        differs = (self.output - result).double().nan_to_num(torch.inf).norm()
        allowed = TOLERANCE * torch.finfo(result.dtype).eps * result.double().norm()  # NaN if the model has diverged.
        self._fall_back_together("a graph's result differs from the uncaptured one" if differs > allowed else None)
        return result

    def _capture(self) -> str | None:
        """Captures the function, or returns the reason why it cannot be captured."""
        mesh = self.model.mesh
        # Under ROCm the process group's watchdog can abort the process when it polls its events during a capture.
        if (
            mesh.tp.size > 1
            and self.inputs.is_cuda
            and (torch.version.hip or dist.get_backend(mesh.tp.handle) != "nccl")
        ):
            return "TP collectives are captured only with NVIDIA's NCCL"
        try:
            graph = torch.cuda.CUDAGraph()
            with _untimed(mesh), capturing(graph):
                self.output = self.function(self.inputs)
        except Exception as error:  # torch, Triton and NCCL share no exception class.
            return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        self.graph = graph
        return None

    def _fall_back_together(self, problem: str | None) -> None:
        """A graph holds TP collectives, so either all TP ranks go on to replay theirs, or none does."""
        mesh = self.model.mesh
        if all_reduce(torch.tensor([float(problem is not None)], device=mesh.device), mesh.tp).wait().item():
            self.model.cuda_graphs = False
            if mesh.tp.rank == 0:
                cause = problem or "they failed on another TP rank"
                print(f"Decoding without CUDA graphs on rank {mesh.world.rank} ({cause}).", file=sys.stderr)


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Captures this thread's work. A read by the host raises before it reaches CUDA, so the capture ends cleanly."""
    previous = torch.cuda.get_sync_debug_mode()
    # The outer block restores the stream even if ending the capture fails. NCCL's watchdog and the data loader go on
    # calling CUDA in their own threads, which the default error mode forbids.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)


@contextmanager
def _untimed(mesh: Mesh) -> Iterator[None]:
    """Pauses the stopwatch, since an event that is recorded in a graph has no time to read."""
    running = mesh.stopwatch.running
    mesh.stopwatch.running = False
    try:
        yield
    finally:
        mesh.stopwatch.running = running
