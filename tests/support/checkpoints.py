"""Small models as bare tensors, cut up as a layout would hold them, for the checkpoint tests."""

import zlib

import torch

from megalm.checkpoint.save import Checkpointer
from megalm.distributed.mesh import Group
from megalm.distributed.sharding import TensorShard, TPRank, shards_of
from megalm.models.config import PRESETS, ModelConfig
from megalm.models.spec import global_shapes, stage_specs

KINDS = ("weight", "exp_avg", "exp_avg_sq")
STATE = {"run": "abc", "optimizer_step": 7, "dtype": "float32"}


def small_config(arch="llama", **changes):
    sizes = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 21, "num_attention_heads": 4, "kv_channels": 8}
    more = {"num_query_groups": 4 if arch in ("gpt2", "neox") else 2, "vocab_size": 131, "max_position_embeddings": 24}
    return ModelConfig(arch=arch, **PRESETS[arch] | sizes | more | changes)


def tensors_of(config, step=0, kinds=KINDS):
    """Whole tensors by (kind, name), different at each step."""
    return {
        (kind, name): torch.randn(shape, generator=torch.manual_seed(zlib.crc32(f"{step}{kind}{name}".encode())))
        for kind in kinds
        for name, shape in global_shapes(config).items()
    }


def whole_pieces(tensors):
    return [TensorShard(*key, tuple(tensor.shape), (0,) * tensor.ndim, tensor, True) for key, tensor in tensors.items()]


def window(tensors, piece):
    spans = tuple(slice(start, start + size) for start, size in zip(piece.global_offset, piece.view.shape, strict=True))
    return tensors[piece.kind, piece.name][spans]


def rank_pieces(config, tp, dp, rank, tensors=None, kinds=KINDS):
    """A rank's pieces under TP and flat ZeRO shards, holding `tensors`' values or else zeros."""
    replica, tp_rank = divmod(rank, tp)
    pieces = []
    for spec in stage_specs(config, TPRank(tp_rank, tp), list(range(config.num_layers)), True, True).values():
        start, stop = (spec.numel * part // dp for part in (replica, replica + 1))
        for kind in kinds:
            pieces += shards_of(kind, spec, start, torch.zeros(stop - start), tp_rank, True)
    for piece in pieces if tensors else ():
        piece.view.copy_(window(tensors, piece))
    return pieces


def holds(source, tensors):
    pieces = whole_pieces({key: torch.zeros_like(tensor) for key, tensor in tensors.items()})
    source.read_into(pieces)
    return all(torch.equal(piece.view, tensors[piece.kind, piece.name]) for piece in pieces)


def open_store(folder, host=None, **options):
    return Checkpointer(folder, host or Group(), **{"keep_last": None, "keep_every": None} | options)


def save_steps(folder, steps, config=None, files=None, state=STATE, **options):
    config, store = config or small_config(), open_store(folder, **options)
    try:
        for step in steps:
            store.save(step, whole_pieces(tensors_of(config, step)), config, state, files or {})
    finally:
        store.close()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
