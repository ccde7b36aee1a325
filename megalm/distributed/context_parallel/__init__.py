"""Context parallelism: how CP ranks split a micro-batch's tokens. `ulysses` and `ring` have the attention.

The CP ranks form a ring of Ulysses groups, and either may be of size one. Of a ring of R, member r holds a stripe: the
tokens r, r + R, r + 2R and so on. The ranks of its Ulysses group each hold a contiguous part of that stripe.
"""

from torch import Tensor

from megalm.distributed.collectives import Collective, all_gather
from megalm.distributed.mesh import Mesh
from megalm.distributed.tensor_parallel import all_gather_hidden, sequence_parallel_part


def local_tokens(total: int, mesh: Mesh) -> slice:
    """Which of a micro-batch's tokens this CP rank holds. The number of CP ranks divides `total`."""
    stripes = mesh.ring.size
    parts = mesh.cp.size // stripes
    stripe, part = divmod(mesh.cp.rank, parts)
    span = total // parts
    return slice(part * span + stripe, (part + 1) * span, stripes)


def gather_sequence(part: Tensor, mesh: Mesh) -> Tensor:
    """Every token's row, differentiably, for a computation that all TP and CP ranks then repeat."""
    return Collective.apply(part, mesh, _gather_tokens, _split_tokens)


def _gather_tokens(part: Tensor, mesh: Mesh) -> Tensor:
    by_stripe = all_gather(all_gather_hidden(part, mesh).wait(), mesh.cp).wait()
    return by_stripe.unflatten(0, (mesh.ring.size, -1)).transpose(0, 1).flatten(0, 1)


def _split_tokens(whole: Tensor, mesh: Mesh) -> Tensor:
    return sequence_parallel_part(whole[local_tokens(len(whole), mesh)], mesh)
