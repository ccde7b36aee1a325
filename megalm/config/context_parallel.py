"""Chooses how the CP ranks divide into Ulysses groups and a ring, from the heads, the sequence length and the flags."""

from megalm.config.settings import LayoutFlags
from megalm.errors import UserError
from megalm.models.config import ModelConfig

NODE_RANKS = 8  # The GPUs of a usual node. It is a constant so that every rank, and a restarted run, choose alike.
LONG_TOKENS = 8192  # From this many tokens on each CP rank, an H100's attention outlasts a transfer between nodes.


def splits_heads(model: ModelConfig, ranks: int) -> bool:
    """Whether each rank gets whole query heads, and either whole KV heads or a copy of just one."""
    groups = model.num_query_groups
    return model.num_attention_heads % ranks == 0 and (groups % ranks == 0 or ranks % groups == 0)


def ulysses_sizes(model: ModelConfig, tp: int, cp: int) -> list[int]:
    """The sizes of a Ulysses group that the heads allow, in rising order. They include 1."""
    larger = range(2, min(cp, model.num_attention_heads) + 1)
    return [1, *(size for size in larger if cp % size == 0 and splits_heads(model, tp * size))]


def ring_size(layout: LayoutFlags, model: ModelConfig, seq_length: int) -> int:
    """The number of Ulysses groups that the CP ranks form. The flags must have passed `check_context_parallel`."""
    tp, cp, kind = layout.tp, layout.cp, _kind(layout)
    sizes = ulysses_sizes(model, tp, cp)
    if cp == 1 or kind == "a2a":
        return 1
    if kind == "p2p":
        return cp
    if kind == "a2a+p2p" and layout.hierarchical_context_parallel_sizes:
        return layout.hierarchical_context_parallel_sizes[1]
    # Each strategy draws other dropout masks, so a run with dropout stays with Ulysses wherever that works.
    has_dropout = model.attention_dropout or model.hidden_dropout or model.embedding_dropout
    is_long = seq_length >= LONG_TOKENS * cp
    if kind is None and cp in sizes and (has_dropout or not is_long):
        return 1
    # Ulysses stays inside a node. With long sequences it also copies no KV head, since the copies take memory.
    local = [size for size in sizes if tp * size <= NODE_RANKS]
    local = [size for size in local if not is_long or model.num_query_groups % (tp * size) == 0]
    if kind is None and tp * cp <= NODE_RANKS:  # The ring's transfers are fast here, so all-to-alls would only add.
        return 1 if cp in local else cp
    return cp // max((size for size in local if size < cp), default=1)


def flags_for(ulysses: int, ring: int) -> dict[str, tuple[object, ...]]:
    """The flags that select these sizes."""
    if ulysses > 1 and ring > 1:
        return {"cp_comm_type": ("a2a+p2p",), "hierarchical_context_parallel_sizes": (ulysses, ring)}
    return {"cp_comm_type": ("p2p" if ring > 1 else "a2a",), "hierarchical_context_parallel_sizes": ()}


def check_context_parallel(layout: LayoutFlags, model: ModelConfig) -> None:
    tp, cp, kind, given = layout.tp, layout.cp, _kind(layout), layout.hierarchical_context_parallel_sizes
    sizes = ulysses_sizes(model, tp, cp)
    heads = f"{model.num_attention_heads} attention heads ({model.num_query_groups} KV)"
    if kind == "a2a" and cp not in sizes:
        raise UserError(
            f"--cp-comm-type a2a splits the heads, but --tp {tp} x --cp {cp} does not divide {heads}. "
            "Use --cp-comm-type p2p, which works for any number of heads."
        )
    if cp > 1 and kind == "a2a+p2p" and given and given not in [(size, cp // size) for size in sizes]:
        options = " or ".join(f"`{size} {cp // size}`" for size in sizes)
        raise UserError(
            f"--hierarchical-context-parallel-sizes takes a Ulysses size and a ring size whose product is --cp {cp}, "
            f"and --tp {tp} x the first must divide {heads}. Use {options}."
        )


def context_parallel_notices(layout: LayoutFlags) -> list[str]:
    kinds, sizes = layout.cp_comm_type, layout.hierarchical_context_parallel_sizes
    if layout.cp == 1:
        given = {"--cp-comm-type": kinds, "--hierarchical-context-parallel-sizes": sizes}
        return [f"note: {name} does nothing at --cp 1." for name, value in given.items() if value]
    notices = []
    if sizes and _kind(layout) != "a2a+p2p":
        notices.append("note: --hierarchical-context-parallel-sizes does nothing without --cp-comm-type a2a+p2p.")
    if len(set(kinds)) > 1:
        notices.append("note: all layers use the first --cp-comm-type, since it decides how the tokens are split.")
    if kinds and kinds[0] != _kind(layout):
        notices.append(f"note: --cp-comm-type {kinds[0]} runs as p2p, which sends as much and holds less.")
    return notices


def _kind(layout: LayoutFlags) -> str | None:
    if not layout.cp_comm_type:
        return "a2a+p2p" if layout.hierarchical_context_parallel_sizes else None
    kind = layout.cp_comm_type[0]
    return "p2p" if kind in ("allgather", "all_gather") else kind
