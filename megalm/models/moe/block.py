"""The sparse feed-forward block: a router, this rank's experts, and a shared expert."""

import torch
from torch import Tensor, nn

from megalm.distributed.expert_parallel import TokenDispatcher, join_tokens, own_picks, split_tokens
from megalm.distributed.tensor_parallel import BuildContext, reduce_from_tp_region
from megalm.models.mlp import MLP
from megalm.models.moe.router import Router, Routing
from megalm.models.moe.spec import MoESpec
from megalm.models.recompute import checkpoint_activations, in_tiles
from megalm_kernels.experts import WeightGrads
from megalm_kernels.routes import Routes


class Experts(nn.Module):
    """This rank's experts. Each of the two parameters stacks one matrix of every expert."""

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.up = build.parameter("up")
        self.down = build.parameter("down")
        self.kernels = build.kernels
        up, down = (build.provider.main_grad(build.prefix + name) for name in ("up", "down"))
        self.wgrad_store = up.wgrad_store if up else None
        self.main_grads = None
        if up and down:
            run = up.wgrad_store.postpone if build.mesh.ep.size > 1 else up.wgrad_store.run
            self.main_grads = WeightGrads(up.buffer, down.buffer, run)

    def forward(self, hidden: Tensor, weights: Tensor, routes: Routes) -> Tensor:
        return self.kernels.experts(hidden, weights, self.up, self.down, routes, self.main_grads)


class MoE(nn.Module):
    def __init__(self, spec: MoESpec, build: BuildContext) -> None:
        super().__init__()
        self.num_experts = spec.router.experts
        self.mesh = build.mesh
        self.kernels = build.kernels
        self.router = Router(spec.router, build / "router")
        self.shared = MLP(spec.shared, build / "shared") if spec.shared else None
        self.experts = Experts(build / "experts")

    def forward(self, hidden: Tensor, routing: Routing | None, tiles: int = 1) -> Tensor:
        """`routing` is None during generation. With `tiles`, the experts take so many parts of the tokens in turn."""
        if routing is None:
            return self._decode(hidden)
        own = split_tokens(hidden, self.mesh)
        picks, weights = self.router(own, routing)
        if tiles == 1:
            routed, shared = self._run_experts(own, picks, weights, hidden)
        else:
            parts = zip(*(tensor.tensor_split(tiles) for tensor in (own, picks, weights)), strict=True)
            routed = torch.cat([checkpoint_activations(self._routed, *part) for part in parts])
            shared = in_tiles(self.shared, hidden, tiles) if self.shared else None
        routed = join_tokens(routed, self.mesh)
        return routed if shared is None else routed + shared

    def _run_experts(
        self, own: Tensor, picks: Tensor, weights: Tensor, shared_input: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs of the routed experts and of the shared one, which runs while the tokens travel."""
        if self.mesh.ep.size == 1:
            return self.experts(own, weights, Routes.build(picks, self.num_experts)), self._shared(shared_input)
        dispatcher = TokenDispatcher(picks, self.num_experts, self.mesh.ep, self.kernels, self.experts.wgrad_store)
        started = dispatcher.start(own, weights)
        shared = self._shared(shared_input)
        return dispatcher.combine(self.experts(*dispatcher.wait(started))), shared

    def _routed(self, own: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        return self._run_experts(own, picks, weights, None)[0]

    def _shared(self, hidden: Tensor | None) -> Tensor | None:
        return self.shared(hidden) if self.shared and hidden is not None else None

    def _decode(self, hidden: Tensor) -> Tensor:
        """Each TP rank runs its share of the experts on all the tokens. No shape depends on the routing."""
        first, count = self.mesh.tp_rank.span(self.num_experts)
        picks, weights = self.router(hidden, None)
        if count < self.num_experts:
            picks = own_picks(picks, first, count)
        partial = self.experts(hidden, weights, Routes.build(picks, count)) if count else torch.zeros_like(hidden)
        routed = reduce_from_tp_region(partial, self.mesh)
        return routed + self.shared(hidden) if self.shared else routed
