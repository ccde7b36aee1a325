"""The model's arithmetic: matmuls only, forward and backward, with causal attention at half and no recomputation."""

from megalm.config.model import ModelConfig


def layer_flops(config: ModelConfig, tokens: float, squares: float) -> float:
    """`squares` is the sum of the attention segments' squared lengths."""
    queries, keys = config.num_attention_heads * config.kv_channels, config.num_query_groups * config.kv_channels
    mlp = (3 if config.activation == "swiglu" else 2) * config.ffn_hidden_size
    return 6 * tokens * config.hidden_size * (2 * queries + 2 * keys + mlp) + 6 * squares * queries


def head_flops(config: ModelConfig, scored: float) -> float:
    return 6 * scored * config.hidden_size * (config.num_labels or config.vocab_size)


def model_flops(config: ModelConfig, tokens: float, squares: float, scored: float) -> float:
    return config.num_layers * layer_flops(config, tokens, squares) + head_flops(config, scored)
