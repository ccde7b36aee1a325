"""The spec of a sparse feed-forward block. Needs no torch."""

from dataclasses import dataclass

from megalm.distributed.sharding import Expert, ParamSpec, TPRank
from megalm.models.blocks import Activations, BlockSpec, Execution, MLPSpec, prefixed

FP32_VALUE = 2  # Activations are counted in 16-bit values.


@dataclass(frozen=True)
class RouterSpec:
    experts: int
    top_k: int
    sigmoid: bool  # False means a softmax over all the experts.
    normalize: bool  # Whether a token's k weights are divided by their sum.
    scaling_factor: float
    expert_bias: bool


@dataclass(frozen=True)
class MoESpec(BlockSpec):
    module = "megalm.models.moe.block:MoE"

    router: RouterSpec
    expert: MLPSpec
    shared: MLPSpec | None  # An MLP that every token goes through.

    def parameters(self) -> list[ParamSpec]:
        """Each expert's matrices are tensors of their own, and a rank stacks those of its experts in two parameters."""
        experts, hidden, width = self.router.experts, self.expert.hidden_size, self.expert.ffn_hidden_size
        params = [ParamSpec("router.weight", (experts, hidden), std=self.expert.init_std, partial_grad=True)]
        if self.router.expert_bias:
            params.append(ParamSpec("router.expert_bias", (experts,), trainable=False, buffer=True))
        if self.shared:
            params += prefixed("shared", self.shared.parameters())
        matrices = (
            ("gate", "up", (width, hidden), self.expert.init_std),
            ("up", "up", (width, hidden), self.expert.init_std),
            ("down", "down", (hidden, width), self.expert.output_init_std),
        )
        return params + [
            ParamSpec(
                f"experts.{number}.{name}.weight",
                shape,
                std=std,
                fused_into=f"experts.{stack}",
                partial_grad=True,
                expert=Expert(number, experts),
            )
            for number in range(experts)
            for name, stack, shape, std in matrices
        ]

    @property
    def expert_elements(self) -> int:
        """The parameters of one routed expert."""
        return 3 * self.expert.hidden_size * self.expert.ffn_hidden_size

    def flops(self, tokens: float, squares: float) -> float:
        """Only the experts that a token picks count."""
        active = self.router.experts * self.expert.hidden_size + self.router.top_k * self.expert_elements
        return 6 * tokens * active + (self.shared.flops(tokens, squares) if self.shared else 0)

    def activations(self, execution: Execution) -> Activations:
        """The sizes under an even load. A rank routes 1 / TP of the tokens."""
        hidden, top_k, share = self.expert.hidden_size, self.router.top_k, 1 / execution.tp.size
        inner = top_k * self.expert.ffn_hidden_size
        arrived = self.ranks_per_token(execution.ep) * hidden if execution.ep > 1 else 0
        scores = 2 * FP32_VALUE * self.router.experts
        shared = self.shared.activations(execution) if self.shared else Activations(0, 0, 0, 0)
        return Activations(
            saved=share * (2 * inner + arrived + scores) + shared.saved,
            temporary=max(share * (3 * inner + top_k * hidden + 2 * arrived), shared.temporary),
            wgrad=share * (3 * inner + 2 * arrived) + shared.wgrad,
            written=share * (3 * inner + top_k * hidden + 2 * arrived) + shared.written,
        )

    def ranks_per_token(self, ep: int) -> float:
        """To how many of `ep` ranks a token travels on average, if it picks its experts at random."""
        experts, missed = self.router.experts, 1.0
        for pick in range(self.router.top_k):
            missed *= max(0, experts - experts // ep - pick) / (experts - pick)
        return ep * (1 - missed)

    def kernel_widths(self, tp: TPRank) -> dict[str, int]:
        widths = self.shared.kernel_widths(tp) if self.shared else {}
        hidden = self.expert.hidden_size
        return widths | {"experts": self.expert.ffn_hidden_size, "permute": hidden, "combine": hidden}
