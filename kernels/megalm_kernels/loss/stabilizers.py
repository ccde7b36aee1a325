"""The two ways of keeping logits small that the blocked loss computes: a soft cap, and the z-loss."""

from typing import NamedTuple

from torch import Tensor


class Stabilizers(NamedTuple):
    softcap: float | None = None  # Each logit x becomes softcap * tanh(x / softcap), before the temperature.
    z_loss_coeff: float = 0.0  # Each row's loss is differentiated as if it had this times its log-sum-exp squared too.
    log_sum_exps: Tensor | None = None  # If given, it receives each row's log-sum-exp.

    @property
    def unused(self) -> bool:
        return not (self.softcap or self.z_loss_coeff) and self.log_sum_exps is None

    def of_rows(self, rows: slice) -> "Stabilizers":
        return self if self.log_sum_exps is None else self._replace(log_sum_exps=self.log_sum_exps[rows])

    def record(self, lse: Tensor) -> None:
        if self.log_sum_exps is not None:
            self.log_sum_exps.copy_(lse)

    def softmax_factors(self, factors: Tensor, lse: Tensor) -> Tensor:
        """What multiplies the softmax in the logits' gradient. The log-sum-exp's own gradient is the softmax."""
        return factors * (1 + 2 * self.z_loss_coeff * lse) if self.z_loss_coeff else factors


NO_STABILIZERS = Stabilizers()
