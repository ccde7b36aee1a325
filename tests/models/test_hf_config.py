import copy
import json
import math

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megalm.errors import UserError
from megalm.models.config import RotaryScaling
from megalm.models.families import families
from megalm.models.hf_config import from_hf, to_hf
from support.checkpoints import small_config

LLAMA = {"model_type": "llama", "max_position_embeddings": 4096}
SCALINGS = [
    ({"factor": 2.0}, RotaryScaling("linear", 2.0)),
    (
        {"factor": 8.0, "original_max_position_embeddings": 512, "low_freq_factor": 2.0, "high_freq_factor": 5.0},
        RotaryScaling("llama3", 8.0, 512, 2.0, 5.0),
    ),
    ({"factor": 4.0}, RotaryScaling("yarn", 4.0, 4096)),
    (
        {"factor": 4.0, "original_max_position_embeddings": 1024, "beta_fast": 16.0, "truncate": False},
        RotaryScaling("yarn", 4.0, 1024, beta_fast=16.0, truncate=False),
    ),
    (
        {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 1.0},
        RotaryScaling("yarn", 4.0, 4096, attention_factor=(0.2 * math.log(4) + 1) / (0.1 * math.log(4) + 1)),
    ),
]


def theirs(entries):
    return transformers.CONFIG_MAPPING[entries["model_type"]].from_dict(copy.deepcopy(entries))


def resaved(entries):
    """With every default filled in, in transformers' own current spellings."""
    return json.loads(theirs(entries).to_json_string(use_diff=False))


@pytest.mark.parametrize("arch", families())
def test_absent_keys_take_transformers_defaults(arch):
    bare = {"model_type": families()[arch].model_type}
    ours, oracle = from_hf(bare), theirs(bare)
    assert ours == from_hf(resaved(bare))
    assert (ours.hidden_size, ours.num_layers) == (oracle.hidden_size, oracle.num_hidden_layers)
    assert ours.num_query_groups == getattr(oracle, "num_key_value_heads", oracle.num_attention_heads)
    assert ours.sliding_window == getattr(oracle, "sliding_window", None)


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        ("gpt2", {"activation": "gelu", "tied": False, "embedding_dropout": 0.3, "hidden_dropout": 0.0}),
        ("neox", {"rotary_percent": 0.5, "rotary_base": 500.0, "parallel_residual": False, "activation": "gelu_tanh"}),
        ("neox", {"qkv_bias": False, "attention_output_bias": False, "rotary_scaling": RotaryScaling("linear", 2.0)}),
        ("llama", {"kv_channels": 6, "mlp_bias": True, "rotary_base": 5e5, "tied": True}),
        ("mistral", {"sliding_window": 16}),
        ("mistral", {}),
        ("qwen2", {"sliding_window": 16, "kv_channels": 6}),
        ("qwen3", {"qkv_bias": True, "attention_output_bias": True}),
    ],
)
@pytest.mark.parametrize("tokens", [{}, {"bos_token_id": 5, "eos_token_ids": (6, 7), "pad_token_id": 0}])
def test_settings_survive_a_trip_through_transformers(arch, changes, tokens):
    config = small_config(arch, norm_epsilon=3e-4, init_method_std=0.1, **changes, **tokens)
    entries = json.loads(json.dumps(to_hf(config, torch.bfloat16)))
    assert from_hf(resaved(entries)) == config
    oracle = theirs(entries)
    assert oracle.dtype == torch.bfloat16
    if config.rotary_percent:
        assert oracle.rope_parameters["rope_theta"] == config.rotary_base
        assert oracle.rope_parameters.get("partial_rotary_factor", 1) == config.rotary_percent


@pytest.mark.parametrize(("rope", "expected"), SCALINGS)
def test_rotary_scaling_in_every_spelling(rope, expected):
    for entries in (
        LLAMA | {"rope_theta": 5e5, "rope_scaling": rope | {"type": expected.kind}},
        LLAMA | {"rope_theta": 5e5, "rope_scaling": rope | {"rope_type": expected.kind}},
        LLAMA | {"rope_parameters": rope | {"rope_type": expected.kind, "rope_theta": 5e5}},
    ):
        config = from_hf(entries)
        assert (config.rotary_base, config.rotary_scaling) == (5e5, expected)
        angles = (ROPE_INIT_FUNCTIONS[expected.kind](theirs(side)) for side in (entries, to_hf(config, "float32")))
        torch.testing.assert_close(*angles)


def test_old_habits():
    assert from_hf(LLAMA | {"pad_token_id": -1, "rope_scaling": None, "sliding_window": 8}) == from_hf(LLAMA)
    assert from_hf({"model_type": "gpt2", "hidden_size": 48}).ffn_hidden_size == 192
    assert from_hf({"model_type": "gpt_neox", "rotary_emb_base": 99, "rotary_pct": 1}).rotary_base == 99
    assert from_hf({"model_type": "qwen2", "use_sliding_window": True}).full_attention_layers == tuple(range(28))
    assert from_hf({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False}).sliding_window is None


@pytest.mark.parametrize(
    ("entries", "key"),
    [
        ({"model_type": "gemma"}, "model_type"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": "28"}, "max_window_layers"),
        ({"model_type": "mistral", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 32}, "layer_types"),
        ({"model_type": "mistral", "layer_types": 32}, "layer_types"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_a_setting_that_we_cannot_honour(entries, key):
    with pytest.raises(UserError, match=f'"{key}"'):
        from_hf(LLAMA | entries)


@pytest.mark.parametrize(
    ("arch", "name", "value"),
    [
        ("gpt2", "num_query_groups", 2),
        ("gpt2", "rotary_percent", 1.0),
        ("gpt2", "activation", "swiglu"),
        ("neox", "kv_channels", 16),
        ("neox", "normalization", "RMSNorm"),
        ("llama", "rotary_percent", 0.5),
        ("llama", "qk_norm", True),
        ("llama", "qkv_bias", True),
        ("llama", "sliding_window", 8),
        ("qwen2", "qkv_bias", False),
    ],
)
def test_a_model_that_its_family_cannot_express(arch, name, value):
    with pytest.raises(UserError, match=f"cannot express.*{name}"):
        to_hf(small_config(arch, **{name: value}), "float32")
