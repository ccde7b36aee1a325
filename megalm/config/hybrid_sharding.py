"""Fits a ZeRO group's size to the ranks, and says where hybrid sharding shards otherwise than was asked."""

from megalm.config.deepspeed import shard_size_in
from megalm.config.settings import LayoutFlags
from megalm.distributed.layout import Layout


def fitting_group_size(size: int, replicas: int) -> int:
    """The smallest divisor of `replicas` that needs no more memory than groups of `size`, or else all the replicas."""
    return next((divisor for divisor in range(size, replicas) if replicas % divisor == 0), replicas)


def hybrid_sharding_notices(flags: LayoutFlags, layout: Layout) -> list[str]:
    """`flags` must be resolved, and `layout` made from them."""
    notices = []
    from_file = shard_size_in(flags.deepspeed_config) if flags.deepspeed_config else None
    if from_file and not flags.zero_stage:
        notices.append("note: mics_shard_size does nothing at ZeRO stage 0.")
    elif from_file and from_file != layout.shards:
        notices.append(
            f"note: mics_shard_size {from_file} does not divide DP {layout.dp} x CP {layout.cp}, so "
            f"--zero-group-size is {layout.shards}."
        )
    if layout.hybrid and layout.ep > 1 and layout.edp > 1 and layout.expert_shards == 1:
        notices.append(
            f"note: at --ep {layout.ep}, ZeRO groups of {layout.shards} do not shard the experts: each of an expert's "
            f"{layout.edp} ranks keeps all its optimizer state. To shard it, --tp x --zero-group-size must be a "
            "multiple of --ep, and larger."
        )
    return notices
