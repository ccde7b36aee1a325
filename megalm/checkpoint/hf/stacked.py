"""Reads experts that are stacked in 3-D tensors, as transformers 5 holds them in memory and sometimes saves them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from megalm.checkpoint.tensor_files import DTYPES, FileTensor, MappedTensor, TensorReader
from megalm.models.families import TensorNames

STACK = re.compile(r"(.*)\.mlp\.experts\.(gate_up|down)_proj")
ROUTER = re.compile(r"(.*)\.mlp\.gate\.weight")


def unstacked(found: Mapping[str, TensorReader], naming: TensorNames) -> Iterator[tuple[str, TensorReader]]:
    """The same tensors, but with a matrix for each expert's projection, under the family's names."""
    for key, tensor in found.items():
        stack, router = STACK.fullmatch(key), ROUTER.fullmatch(key)
        if "mlp.router" not in naming.modules:
            yield key, tensor
        elif router and f"{router[1]}.mlp.experts.down_proj" in found:
            yield f"{router[1]}.{naming.modules['mlp.router']}.weight", tensor
        elif stack and len(tensor.shape) == 3 and math.prod(tensor.shape) and tensor.dtype in DTYPES:
            parts = stack[2].split("_")
            rows, rest = divmod(tensor.shape[1], len(parts))
            for expert in range(tensor.shape[0]):
                for number, part in enumerate(parts):
                    name = naming.modules[f"mlp.experts.{{}}.{part}"].format(expert)
                    # An odd row goes to the last part, so that its shape is refused.
                    size = rows + (rest if part == parts[-1] else 0)
                    yield f"{stack[1]}.{name}.weight", _matrix(tensor, expert, number * rows, size)
        else:
            yield key, tensor


def _matrix(stack: TensorReader, expert: int, first: int, rows: int) -> TensorReader:
    if not isinstance(stack, FileTensor):
        return MappedTensor(stack.tensor[expert, first : first + rows])
    _, height, width = stack.shape
    offset = stack.offset + (expert * height + first) * width * DTYPES[stack.dtype][1]
    return replace(stack, offset=offset, shape=(rows, width))
