"""Small models as bare tensors, sharded as a layout would hold them, for the checkpoint tests."""

import zlib

import torch

from megalm.checkpoint.save import Checkpointer
from megalm.distributed.mesh import Group
from megalm.distributed.sharding import TensorShard, TPRank, shards_of
from megalm.models.config import ModelConfig
from megalm.models.families import families
from megalm.models.spec import global_shapes, model_spec

KINDS = ("weight", "exp_avg", "exp_avg_sq")
STATE = {"run": "abc", "optimizer_step": 7, "dtype": "float32"}


def small_config(arch="llama", **changes):
    sizes = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 21, "num_attention_heads": 4, "kv_channels": 8}
    more = {"num_query_groups": 4 if arch in ("gpt2", "neox") else 2, "vocab_size": 131, "max_position_embeddings": 24}
    return ModelConfig(arch=arch, **families()[arch].preset | sizes | more | changes)


def tensors_of(config, step=0, kinds=KINDS):
    """Unsharded tensors by (kind, name), different at each step."""
    return {
        (kind, name): torch.randn(shape, generator=torch.manual_seed(zlib.crc32(f"{step}{kind}{name}".encode())))
        for kind in kinds
        for name, shape in global_shapes(config).items()
    }


def unsharded(tensors):
    return [TensorShard(*key, tuple(tensor.shape), (0,) * tensor.ndim, tensor, True) for key, tensor in tensors.items()]


def window(tensors, shard):
    spans = tuple(slice(start, start + size) for start, size in zip(shard.global_offset, shard.view.shape, strict=True))
    return tensors[shard.kind, shard.name][spans]


def rank_shards(config, tp, dp, rank, tensors=None, kinds=KINDS):
    """A rank's shards under TP and flat ZeRO shards, holding `tensors`' values or else zeros."""
    replica, tp_rank = divmod(rank, tp)
    shards = []
    for spec in model_spec(config).parameters(TPRank(tp_rank, tp), [model_spec(config).single_stage]).values():
        start, stop = (spec.numel * part // dp for part in (replica, replica + 1))
        for kind in kinds:
            shards += shards_of(kind, spec, start, torch.zeros(stop - start), tp_rank, True)
    for shard in shards if tensors else ():
        shard.view.copy_(window(tensors, shard))
    return shards


def holds(source, tensors):
    shards = unsharded({key: torch.zeros_like(tensor) for key, tensor in tensors.items()})
    source.read_into(shards)
    return all(torch.equal(shard.view, tensors[shard.kind, shard.name]) for shard in shards)


def open_checkpointer(folder, host=None, **options):
    return Checkpointer(folder, host or Group(), **{"keep_last": None, "keep_every": None} | options)


def save_steps(folder, steps, config=None, files=None, state=STATE, **options):
    config, checkpointer = config or small_config(), open_checkpointer(folder, **options)
    try:
        for step in steps:
            checkpointer.save(step, unsharded(tensors_of(config, step)), config, state, files or {})
    finally:
        checkpointer.close()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
