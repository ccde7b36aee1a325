"""How a rank's parameters are laid out in flat buffers, in buckets that are reduced and sharded over the replicas."""

from dataclasses import dataclass, field

from megalm.distributed.sharding import Specs
from megalm.models.spec import unit_of

BUCKET_NUMBERS = 1 << 22  # A bucket takes whole units until it has so many numbers.
ALIGNMENT = 64


@dataclass
class Bucket:
    decays: bool
    starts: dict[str, int] = field(default_factory=dict)  # Of each parameter, within the bucket.
    size: int = 0

    @property
    def units(self) -> set[str]:
        return set(map(unit_of, self.starts))


def buckets_of(specs: Specs, replicas: int) -> list[Bucket]:
    """In the order in which the forward pass needs them. Biases and norms, which do not decay, share the first."""
    buckets, alone = [Bucket(decays=False)], True
    for name, spec in specs.items():
        full = buckets[-1].size >= BUCKET_NUMBERS and unit_of(name) not in buckets[-1].units
        if spec.decays:
            # A tied matrix has a bucket to itself, so that it is cut at the same places on both of its stages.
            if alone or full or spec.tied:
                buckets.append(Bucket(decays=True))
            alone = spec.tied
        bucket = buckets[-1 if spec.decays else 0]
        bucket.starts[name] = bucket.size
        bucket.size += spec.numel + -spec.numel % ALIGNMENT
    for bucket in buckets:
        bucket.size += -bucket.size % (ALIGNMENT * replicas)
    return [bucket for bucket in buckets if bucket.size]
