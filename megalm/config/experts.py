"""The flags of a mixture of experts: its layers, how its experts are balanced, and what they ask of the layout."""

import ast
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from megalm.config.flags import flag, flag_name, non_default, shortened
from megalm.errors import UserError
from megalm.models.config import ModelConfig

BalancingType = Literal["aux_loss", "global_aux_loss", "seq_aux_loss", "none"]


@dataclass(frozen=True)
class ExpertFlags:
    """Mixture of experts."""

    num_experts: int | None = flag(
        None, "routed experts in each sparse layer; a dense --init-from model is upcycled (default: none)", least=1
    )
    moe_router_topk: int | None = flag(None, "experts that each token picks (default: the family's, or 2)", least=1)
    moe_ffn_hidden_size: int | None = flag(None, "width of each expert (default: --ffn-hidden-size)", least=1)
    moe_layer_freq: str | None = flag(
        None, "N makes every Nth layer sparse, from layer 0; a list such as [0]*2+[1]*10 marks them (default: 1)"
    )
    moe_shared_expert_intermediate_size: int | None = flag(
        None, "width of an MLP that every token of a sparse layer also goes through (default: none)", least=0
    )
    moe_router_score_function: Literal["softmax", "sigmoid"] | None = flag(
        None, "how the router turns logits into scores (default: softmax)"
    )
    moe_router_pre_softmax: bool | None = flag(
        None, "weigh the picked experts by the softmax over all experts, not renormalised (default: for olmoe only)"
    )
    moe_router_topk_scaling_factor: float | None = flag(
        None, "multiply the picked experts' weights by this (default: 1)", above=0
    )
    moe_router_enable_expert_bias: bool | None = flag(
        None, "balance the experts by a bias on the scores that only affects which are picked"
    )


@dataclass(frozen=True)
class BalanceFlags:
    """Mixture of experts."""

    moe_router_load_balancing_type: BalancingType | None = flag(
        None,
        "seq_aux_loss balances each sequence; aux_loss and global_aux_loss both balance the global batch "
        "(default: the global batch)",
    )
    moe_aux_loss_coeff: float = flag(0.0, "weight of each sparse layer's balance loss; 0.01 is usual", least=0)
    moe_aux_loss_exact_iters: int = flag(
        1000,
        "steps in which the global balance loss counts its own batch, which with gradient accumulation takes an extra "
        "forward pass; later steps use the previous step's counts",
        least=1,
    )
    moe_z_loss_coeff: float = flag(0.0, "weight of each router's z-loss; 0.001 is usual", least=0)
    moe_router_bias_update_rate: float = flag(1e-3, "how far each step moves the expert bias", least=0)

    @property
    def balances_sequences(self) -> bool:
        return self.moe_router_load_balancing_type == "seq_aux_loss"

    @property
    def balances_global_batch(self) -> bool:
        return bool(self.moe_aux_loss_coeff) and not self.balances_sequences


def resolve_experts(flags: ExpertFlags, config: ModelConfig, base: ModelConfig | None) -> ModelConfig:
    """Completes and checks a config that has the flags' values. `base` is the model that they were applied to."""
    if not config.num_experts:
        _refuse_without_experts(flags)
        return config
    # In a model without dense layers, a new --ffn-hidden-size can only mean the experts' width.
    resized = base and base.ffn_hidden_size != config.ffn_hidden_size and not config.moe_dense_layers
    if not config.moe_ffn_hidden_size or (resized and flags.moe_ffn_hidden_size is None):
        config = replace(config, moe_ffn_hidden_size=config.ffn_hidden_size)
    if flags.moe_layer_freq is not None:
        config = replace(config, moe_dense_layers=dense_layers(flags.moe_layer_freq, config.num_layers))
    config = replace(config, moe_dense_layers=tuple(n for n in config.moe_dense_layers if n < config.num_layers))
    experts, top_k = config.num_experts, config.moe_router_topk
    if config.activation == "geglu":
        raise UserError("experts use SwiGLU, and this model has GeGLU. For a new model, add --swiglu.")
    if base and (config.activation != "swiglu" or config.mlp_bias):
        raise UserError(
            "--num-experts needs a gated MLP without biases. Start from a model that has one, as Llama does."
        )
    if config.activation != "swiglu":
        raise UserError("--num-experts needs a gated MLP. Add --swiglu, or use --arch mixtral.")
    if config.mlp_bias:
        raise UserError("experts have no biases, and this model's MLP has. Add --disable-bias-linear.")
    if len(config.moe_dense_layers) == config.num_layers:
        raise UserError(f"none of the {config.num_layers} layers is sparse. Use --moe-layer-freq 1.")
    if top_k > experts:
        raise UserError(
            f"--moe-router-topk {top_k} is more than --num-experts {experts}. Use --moe-router-topk {experts} or less."
        )
    if top_k == 1 and config.moe_normalizes and not (base and base.num_experts and base.moe_router_topk == 1):
        raise UserError(
            "with --moe-router-topk 1 the renormalised weight is always 1, so the router cannot learn. Add "
            "--moe-router-pre-softmax, or use --moe-router-topk 2."
        )
    return config


def expert_flag_values(config: ModelConfig) -> dict[str, Any]:
    """What --print-config gives for the flags that are not simply the config's fields."""
    if not config.num_experts:
        return dict.fromkeys(ExpertFlags.__dataclass_fields__)
    marks = [int(number not in config.moe_dense_layers) for number in range(config.num_layers)]
    return {"moe_layer_freq": "1" if all(marks) else str(marks).replace(" ", "")}


def dense_layers(frequency: str, layers: int) -> tuple[int, ...]:
    """The layers that --moe-layer-freq leaves dense. Megatron evaluates the text as Python, and megalm parses it."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.List(items) if all(isinstance(item, ast.Constant) for item in items):
                return [value(item) for item in items]
            case ast.BinOp(left, ast.Add(), right):
                return value(left) + value(right)
            case ast.BinOp(left, ast.Mult(), right):
                factors = [value(left), value(right)]
                if math.prod(len(each) if isinstance(each, list) else each for each in factors) <= layers:
                    return factors[0] * factors[1]
        raise ValueError(node)

    try:
        pattern = value(ast.parse(frequency.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        pattern = None
    if isinstance(pattern, int) and pattern > 0:
        return tuple(number for number in range(layers) if number % pattern)
    if isinstance(pattern, list) and len(pattern) == layers and set(pattern) <= {0, 1}:
        return tuple(number for number in range(layers) if not pattern[number])
    raise UserError(
        f"--moe-layer-freq takes a positive whole number, or a list of {layers} zeros and ones, not "
        f"{shortened(frequency)!r}. Use 1, or '[0]*{layers // 2}+[1]*{layers - layers // 2}', say."
    )


def check_balancing(flags: BalanceFlags, config: ModelConfig) -> None:
    if not config.num_experts:
        _refuse_without_experts(flags)
    if flags.moe_router_load_balancing_type == "none" and flags.moe_aux_loss_coeff:
        raise UserError("--moe-aux-loss-coeff has no effect with --moe-router-load-balancing-type none. Drop one.")
    if "moe_aux_loss_exact_iters" in non_default(flags) and not flags.balances_global_batch:
        raise UserError("--moe-aux-loss-exact-iters has no effect without a balance loss over the global batch.")
    if "moe_router_bias_update_rate" in non_default(flags) and not config.moe_router_enable_expert_bias:
        raise UserError("--moe-router-bias-update-rate has no effect without --moe-router-enable-expert-bias.")


def expert_notices(model: ExpertFlags, flags: BalanceFlags, config: ModelConfig) -> list[str]:
    kind = flags.moe_router_load_balancing_type
    balanced = flags.moe_aux_loss_coeff or config.moe_router_enable_expert_bias
    notices = {
        "aux_loss balances the global batch here, not each micro-batch as in Megatron, so no layout changes it.": (
            kind == "aux_loss" and flags.moe_aux_loss_coeff
        ),
        "nothing balances the experts. Add --moe-aux-loss-coeff 0.01, or --moe-router-enable-expert-bias if the model "
        "need not be exported.": config.num_experts and kind != "none" and not balanced,
        f"--moe-router-load-balancing-type {kind} adds no loss without --moe-aux-loss-coeff.": (
            kind not in (None, "none") and balanced and not flags.moe_aux_loss_coeff
        ),
        "--moe-router-pre-softmax does nothing with sigmoid scores.": (
            model.moe_router_pre_softmax and config.moe_router_score_function == "sigmoid"
        ),
    }
    return [f"note: {text}" for text, applies in notices.items() if applies]


def _refuse_without_experts(flags: object) -> None:
    if given := non_default(flags):
        raise UserError(f"{flag_name(given[0])} has no effect on a dense model. Add --num-experts 8, say, or drop it.")
