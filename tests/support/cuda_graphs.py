"""CUDA graphs on a CPU: a capture records operations with their tensors' storage, and a replay runs only those."""

import inspect
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megalm.inference import scheduler

HOST_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
# These wait for the device, or copy from the host.
SYNCING_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "repeat_interleave"}


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", None) in HOST_READS:
            raise RuntimeError(f"called a synchronizing operation: {function.__name__}")
        return function(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    """Keeps every operation, with aliases of its tensors. So no address is used twice."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        masked = name.startswith("index") and any(getattr(x, "dtype", 0) == torch.bool for x in tree_leaves(args[1]))
        if masked or name in SYNCING_OPERATIONS:
            raise RuntimeError(f"called a synchronizing operation: {name}")
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, *inputs, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    def replay(self):
        for operation, args, kwargs, outputs in self.operations:
            for output, result in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(result, torch.ScriptObject):  # A collective's work.
                    result.wait()
                elif result is not None and result.data_ptr() != output.data_ptr():
                    output.copy_(result)

    def trace(self):
        """The operations with their arguments. A tensor that none of them made is known by its address."""
        made = {}

        def describe(tensor):
            address = tensor.untyped_storage().data_ptr()
            return made.get(address, address), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

        lines = []
        for operation, args, kwargs, outputs in self.operations:
            lines.append(f"{operation}{tree_map_only(torch.Tensor, describe, (args, kwargs))}")
            given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
            for address in (x.untyped_storage().data_ptr() for x in tree_leaves(outputs) if torch.is_tensor(x)):
                if address not in given:
                    made.setdefault(address, f"result {len(made)}")
        return lines


@contextmanager
def as_on_a_gpu(model, fewest_rows=64):
    """Generation runs at a GPU's pace, with graphs. Gives a list that gets an entry for each replay."""
    replays, signature = [], inspect.signature(torch.cuda.graph)

    class Graph(Recording):
        def replay(self):
            replays.append(len(self.operations))
            super().replay()

    @contextmanager
    def capture(*args, **kwargs):
        with NoHostReads(), signature.bind(*args, **kwargs).arguments["cuda_graph"]:
            yield

    fakes = dict(CUDAGraph=Graph, graph=capture, stream=nullcontext, current_stream=lambda: None)
    fakes |= dict(get_sync_debug_mode=lambda: 0, set_sync_debug_mode=lambda mode: None)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **fakes))
        pace = scheduler.PACES["cuda"]._replace(check_interval=3, fewest_rows=fewest_rows)
        stack.enter_context(mock.patch.dict(scheduler.PACES, cpu=pace))
        model.cuda_graphs = True
        yield replays
