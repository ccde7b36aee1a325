"""One tensor-parallel rank's part of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class VocabShard:
    """Rows [0, size) of the head's weight are the ids from `start` on; later rows are padding.

    `gather(t)` all-gathers a small fp32 tensor over the TP group into [ranks, *t.shape]. It is None without TP.
    """

    start: int
    size: int
    gather: Callable[[Tensor], Tensor] | None = None

    def columns(self, targets: Tensor) -> Tensor:
        """Each target's row in this shard, or -1 where another rank holds it."""
        local = targets - self.start
        return local.masked_fill_((local < 0) | (local >= self.size), -1)

    def merge(self, stats: Tensor) -> Tensor:
        """Reduce each token's [log-sum-exp, target logit or 0] from this shard's values to the whole vocabulary's."""
        if self.gather is None:
            return stats
        ranks = self.gather(stats)
        return torch.stack([ranks[:, 0].logsumexp(0), ranks[:, 1].sum(0)])
