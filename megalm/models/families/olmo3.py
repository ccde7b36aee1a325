"""OLMo 3: OLMo 2 with a sliding window in three layers of four. Only the others' rotary embeddings are scaled."""

from dataclasses import replace

from megalm.models.families import every_nth, olmo2

FULL_ATTENTION_INTERVAL = 4

FAMILY = replace(
    olmo2.FAMILY,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    preset={**olmo2.FAMILY.preset, "sliding_window": 4096, "local_rotary_scaling": False},
    layer_patterns={"full_attention_layers": FULL_ATTENTION_INTERVAL},
    keys={**olmo2.FAMILY.keys, "rotary_base": ("rope_theta", 5e5), "sliding_window": ("sliding_window", 4096)},
    has_layer_types=True,
    full_attention_layers=lambda entries, layers: every_nth(FULL_ATTENTION_INTERVAL, layers),
    rope_by_layer_type=True,
)
