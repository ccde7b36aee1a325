"""Lays a rank's parameters out in flat buckets, each of which is reduced and sharded as one. Needs no torch."""

from dataclasses import dataclass, field

from megalm.distributed.layout import Layout
from megalm.distributed.sharding import VECTORS, Specs
from megalm.optim.optimizers import optimizer_group

BUCKET_ELEMENTS = 1 << 22  # A bucket takes whole units until it has this many elements.
ALIGNMENT = 64
MOST_OWNERS = 64  # A reduce passes through every rank in turn, so a reduce for each of more ranks would take too long.


@dataclass
class Bucket:
    reduce_over: tuple[str, ...]
    optimizer_group: str
    starts: dict[str, int] = field(default_factory=dict)  # Each parameter's offset in the bucket.
    units: set[str] = field(default_factory=set)
    size: int = 0


def buckets_of(specs: Specs, layout: Layout, optimizer: str = "adam") -> list[Bucket]:
    """The trainable parameters' buckets, in the order in which the forward pass needs them.

    Vectors are small, so those of all units share a bucket, which comes first.
    """
    buckets: list[Bucket] = []
    filling: dict[tuple[tuple[str, ...], str, bool], Bucket] = {}
    for name, spec in specs.items():
        param = spec.param
        if not param.trainable:
            continue
        group = optimizer_group(spec, optimizer)
        # A tied matrix has a bucket to itself, so that ZeRO cuts it at the same places on both of its stages.
        key = (param.reduce_over, group, spec.tied)
        bucket = filling.get(key)
        is_vector = group == VECTORS
        if bucket is None or (bucket.size >= BUCKET_ELEMENTS and spec.unit not in bucket.units and not is_vector):
            bucket = filling[key] = Bucket(param.reduce_over, group)
            buckets.insert(0 if is_vector else len(buckets), bucket)
        bucket.starts[name] = bucket.size
        bucket.units.add(spec.unit)
        bucket.size += spec.numel + -spec.numel % ALIGNMENT
    for bucket in buckets:
        bucket.size += -bucket.size % (ALIGNMENT * layout.size(*bucket.reduce_over))
    return buckets


def deepspeed_reduces_to_owners(ranks: int) -> bool:
    """Whether DeepSpeed's stages 1 and 2 reduce a gradient to its owner alone, with half an all-reduce's traffic.

    Two ranks would save nothing.
    """
    return 2 < ranks <= MOST_OWNERS
