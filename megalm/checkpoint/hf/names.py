"""Maps megalm's tensors to transformers' fused and transposed ones, for both import and export."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from megalm.checkpoint.tensor_files import Shape
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.families import TensorNames, families
from megalm.models.hf_config import exported_arch, to_hf
from megalm.models.spec import global_shapes


class Rows(NamedTuple):
    """`size` rows of a megalm tensor, which are a transformers tensor's outputs from `at` on."""

    name: str
    global_shape: Shape
    global_offset: Shape
    size: int
    at: int


class Fused(NamedTuple):
    """A tensor as transformers stores it."""

    shape: Shape
    transposed: bool
    runs: list[Rows]


def their_tensors(config: ModelConfig) -> dict[str, Fused]:
    """The model's tensors under transformers' names, in the order of the forward pass."""
    naming = families()[exported_arch(config)].tensors
    shapes = global_shapes(config)
    members = defaultdict(list)
    for name in shapes:
        members[_their_name(naming, name)].append(name)
    tensors = {}
    for theirs, ours in members.items():
        turns = config.num_attention_heads if naming.fused_by_head and len(ours) > 1 else 1
        runs, at = [], 0
        for turn in range(turns):
            for name in ours:
                size = shapes[name][0] // turns
                offset = (turn * size, 0) if len(shapes[name]) == 2 else (turn * size,)
                runs.append(Rows(name, shapes[name], offset, size, at))
                at += size
        shape = (at, *shapes[ours[0]][1:])
        transposed = naming.transposed and len(shape) == 2 and ours[0].startswith("layers.")
        tensors[theirs] = Fused(shape[::-1] if transposed else shape, transposed, runs)
    return tensors


def check_exportable(config: ModelConfig) -> None:
    """Refuses a model that transformers cannot express. The size of its vocabulary may still be unknown, and so 0."""
    config = replace(config, vocab_size=config.vocab_size or 1, lora=None)
    if config.score_bias and config.num_labels > 1:
        raise UserError(f"transformers cannot express the bias of each of the {config.num_labels} outputs.")
    to_hf(config, "float32")
    their_tensors(config)


def _their_name(naming: TensorNames, name: str) -> str:
    module, _, kind = name.rpartition(".")
    if module == "score":
        return name
    if module == "head":
        return f"{naming.head}.{kind}"
    prefix = naming.body
    if module.startswith("layers."):
        _, layer, module = module.split(".", 2)
        prefix += f".{naming.layers}.{layer}"
    expert = re.findall(r"(?<=\.)\d+(?=\.)", module)
    module = re.sub(r"\.\d+\.", ".{}.", module)
    if module not in naming.modules or kind not in ("weight", "bias"):
        raise UserError(f"this model's family has no name in transformers for {name}. The model works only in megalm.")
    return f"{prefix}.{naming.modules[module].format(*expert)}.{kind}"
