"""Converts between ModelConfig and Hugging Face's config.json, by the tables in each family's file."""

import dataclasses
import json
import math
import re
import sys
from contextlib import suppress
from typing import Any

from megalm.errors import UserError
from megalm.limits import LIMITS, WHOLE_NUMBER
from megalm.models.config import LongRope, ModelConfig, RotaryScaling
from megalm.models.families import Family, families, unsupported

# Keys for which megalm computes only this value, in any family.
FIXED: dict[str, Any] = {
    **dict.fromkeys(("quantization_config", "per_layer_config", "dual_chunk_attention_config")),
    **dict.fromkeys(("add_cross_attention", "is_encoder_decoder", "rope_interleaved"), False),
    "is_causal": True,
    "pruned_heads": {},
}
SCALING_KEYS = {
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor"),
    "longrope": ("attention_factor",),
}
ORIGINAL_LENGTH = "original_max_position_embeddings"
# The keys of a multimodal model's config.json that apply to its language model too, and outrank `text_config`'s.
SHARED_KEYS = re.compile(
    r"architectures|quantization_config|tie_word_embeddings|(bos|eos|pad)_token_id|num_labels|id2label|score_offset"
)
FULL, SLIDING = "full_attention", "sliding_attention"  # The values in `layer_types`.
DROPOUTS = ("embedding_dropout", "hidden_dropout", "attention_dropout")
# Keys of a source's config.json that an export drops. They point to code or paths, describe the tool that wrote the
# file, or are another spelling of something that training may change.
STALE_KEYS = re.compile(
    r"_.*|auto_map|custom_pipelines|transformers_(version|weights)|tokenizer_class|rope_parameters|layer_types"
    r"|num_labels|id2label|label2id|problem_type|score_offset"
)
CLASSIFIER = "ForSequenceClassification"
_NULLABLE = ("num_query_groups", "kv_channels", "ffn_hidden_size", "sliding_window", "final_logit_softcapping")
_TYPES = {entry.name: entry.type for entry in dataclasses.fields(ModelConfig)}


def from_hf(config_json: dict[str, Any]) -> ModelConfig:
    """The model that transformers would build from this config.json."""
    config_json = _language_model(config_json)
    archs = {family.model_type: arch for arch, family in families().items()}
    if (arch := archs.get(str(config_json.get("model_type")))) is None:
        raise unsupported("model_type", config_json.get("model_type"), ", ".join(archs))
    family = families()[arch]
    config_json = family.defaults | config_json
    for key, only in (FIXED | family.fixed).items():
        if config_json.get(key) not in (None, only):
            raise unsupported(key, config_json[key], json.dumps(only))
    values: dict[str, Any] = {"arch": arch, **family.preset}
    for name, (key, default) in family.keys.items():
        key = family.aliases[key] if family.aliases.get(key) in config_json else key
        # Some releases of transformers leave a null under the old spelling of a rotary setting.
        absent = key not in config_json or (config_json[key] is None and "rotary" in name)
        values[name] = _read(name, key, default if absent else config_json[key], family)
    hidden, heads = values["hidden_size"], values["num_attention_heads"]
    if "kv_channels" not in family.keys and hidden % heads:
        raise UserError(f"config.json has a hidden size of {hidden}, which its {heads} heads do not divide.")
    derived = {"num_query_groups": heads, "kv_channels": hidden // heads, "ffn_hidden_size": 4 * hidden}
    values |= {name: value for name, value in derived.items() if not values.get(name)}
    if heads % values["num_query_groups"]:
        raise unsupported("num_key_value_heads", values["num_query_groups"], f"a divisor of the {heads} heads")
    if "rotary_base" in family.keys:
        values |= _rotary(config_json, family, values)
    if "sliding_window" in family.keys:
        values |= _window(config_json, family, values["sliding_window"], values["num_layers"])
    if values.get("moe_router_topk", 0) > values.get("num_experts", 0):
        raise unsupported("num_experts_per_tok", values["moe_router_topk"], f"at most {values['num_experts']}")
    return ModelConfig(**values | family.read(config_json, values) | head_from_hf(config_json))


def is_multimodal(config_json: dict[str, Any]) -> bool:
    return _multimodal_family(config_json) is not None


def _multimodal_family(config_json: dict[str, Any]) -> Family | None:
    kind = config_json.get("model_type")
    return next((one for one in families().values() if one.multimodal and one.multimodal.model_type == kind), None)


def _language_model(config_json: dict[str, Any]) -> dict[str, Any]:
    """The config.json of the language model inside a multimodal one. Any other is returned as it is."""
    if (family := _multimodal_family(config_json)) is None:
        return config_json
    text = config_json.get("text_config") or {}
    if not isinstance(text, dict) or text.get("model_type", family.model_type) != family.model_type:
        raise unsupported("text_config", text, f"the settings of a {family.model_type} model")
    shared = {key: value for key, value in config_json.items() if SHARED_KEYS.fullmatch(key) and value is not None}
    return text | shared | {"model_type": family.model_type}


def exported_arch(config: ModelConfig) -> str:
    """The family that transformers knows this model as: a Llama with experts is a Mixtral."""
    return (config.num_experts and families()[config.arch].with_experts) or config.arch


def to_hf(config: ModelConfig, dtype: Any) -> dict[str, Any]:
    """A config.json in transformers 4's spellings, which 5 also reads. Dropout that the family lacks is left out."""
    config = dataclasses.replace(config, arch=exported_arch(config))
    family = families()[config.arch]
    precision = str(dtype).removeprefix("torch.")
    entries: dict[str, Any] = {"architectures": [family.architecture], "model_type": family.model_type}
    entries |= {key: getattr(config, name) for name, (key, _) in family.keys.items()}
    entries |= {key: getattr(config, name) for key, name in family.copies.items()} | family.write(config)
    spellings = [theirs for theirs, ours in family.activations.items() if ours == config.activation]
    entries[family.keys["activation"][0]] = (spellings or list(family.activations))[0]
    ends = config.eos_token_ids
    entries["eos_token_id"] = ends[0] if len(ends) == 1 else list(ends) or None
    if "rotary_base" in family.keys:
        entries |= _rotary_json(config, family)
    if "sliding_window" in family.keys:
        entries |= _window_json(config, family)
    if family.heads_divide_hidden_size and config.hidden_size % config.num_attention_heads:
        raise UserError(f"transformers' {family.model_type} needs a hidden size that is a multiple of the heads.")
    if config.num_labels and not family.has_classifier:
        raise UserError(
            f"transformers' {family.model_type} has no class with a scalar head, so this model works only in megalm. "
            "Give its checkpoint to `megalm score` or `megalm ppo`."
        )
    entries |= head_to_hf(config, family) if config.num_labels else {}
    _check_nothing_lost(config, from_hf(entries))
    return entries | {"torch_dtype": precision, "dtype": precision}


def with_source_keys(entries: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys of `source`, the config.json that the weights first came with, that leave the model as it is."""
    if source.get("model_type") != entries["model_type"]:
        return entries
    config = from_hf(entries)
    for key, value in source.items():
        with suppress(UserError):
            if key not in entries and not STALE_KEYS.fullmatch(key) and from_hf(entries | {key: value}) == config:
                entries = entries | {key: value}
    return entries


def _check_nothing_lost(config: ModelConfig, theirs: ModelConfig) -> None:
    # An export folds the score's bias into the offset.
    harmless = {*DROPOUTS, "rotary_scaling", "label_names", "score_std", "score_bias"}
    harmless |= {"final_logit_softcapping"} if config.num_labels else set()
    harmless |= set() if config.rotary_percent else {"rotary_base"}
    same_local_base = (config.local_rotary_base or config.rotary_base) == (
        theirs.local_rotary_base or theirs.rotary_base
    )
    harmless |= {"local_rotary_base"} if same_local_base or not config.sliding_window else set()
    harmless |= {"query_pre_attn_scalar"} if config.query_pre_attn_scalar == config.kv_channels else set()
    harmless |= {"ffn_hidden_size"} if config.num_experts and not config.moe_dense_layers else set()
    lost = [name for name in _TYPES if name not in harmless and getattr(config, name) != getattr(theirs, name)]
    if lost:
        settings = ", ".join(f"{name} {getattr(config, name)} (it has {getattr(theirs, name)})" for name in lost)
        raise _inexpressible(config, settings)


def _inexpressible(config: ModelConfig, settings: str) -> UserError:
    return UserError(
        f"transformers' {families()[config.arch].model_type} cannot express this model's {settings}. "
        "Such a model works only in megalm. To export one, drop these settings or choose another --arch."
    )


def _positive(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
        raise unsupported(key, value, "a positive number")
    return float(value)


def _read(name: str, key: str, value: Any, family: Family) -> Any:
    if name == "activation":
        if not isinstance(value, str) or value not in family.activations:
            raise unsupported(key, value, ", ".join(family.activations))
        return family.activations[value]
    if "token_id" in name:
        given = [] if value is None else value if isinstance(value, list) and name == "eos_token_ids" else [value]
        if any(type(token) is not int for token in given):
            raise unsupported(key, value, "a token id or null")
        tokens = tuple(token for token in given if token >= 0)  # Early Llama files say -1 for none.
        return tokens if name == "eos_token_ids" else next(iter(tokens), None)
    if name in DROPOUTS or name == "init_method_std":
        if value is not None and (type(value) not in (int, float) or not 0 <= value <= 1):
            raise unsupported(key, value, "a number from 0 to 1")
        return float(value or 0)
    if _TYPES[name] is bool:
        if value not in (True, False, None):
            raise unsupported(key, value, "true or false")
        return bool(value)
    if value is None and name in _NULLABLE:
        return None
    if _TYPES[name] in (float, float | None):
        return _positive(key, value)
    limit = LIMITS.get(name, WHOLE_NUMBER)
    if type(value) in (int, float) and value > limit:
        raise unsupported(key, value, f"at most {limit:,}")
    if not _positive(key, value).is_integer():
        raise unsupported(key, value, "a whole number")
    return int(value)


def _rotary(entries: dict[str, Any], family: Family, values: dict[str, Any]) -> dict[str, Any]:
    key = "rope_scaling" if entries.get("rope_scaling") else "rope_parameters"
    by_type = entries.get("rope_parameters")
    if family.rope_by_layer_type and isinstance(by_type, dict) and by_type.keys() & {FULL, SLIDING}:
        if by_type.keys() - {FULL, SLIDING}:
            raise unsupported("rope_parameters", by_type, "one set of rotary settings, or one for each layer type")
        rope, local = (_rope_settings(kind, by_type.get(kind)) for kind in (FULL, SLIDING))
        rope |= _rope_settings("rope_scaling", entries.get("rope_scaling"))
        if _rope_type(local) != "default" or local.get("partial_rotary_factor", 1) != 1:
            raise unsupported(SLIDING, local, 'only a "rope_theta" for the layers with the window')
    else:
        rope, local = _rope_settings(key, entries.get(key)), {}

    def setting(name: str, theirs: str) -> float:
        """A rotary setting. Its new spelling outranks the family's old one, which outranks the generic old one."""
        old = family.keys[name][0] if name in family.keys else theirs
        return _positive(theirs, rope.get(theirs, entries.get(old) or entries.get(theirs) or values.get(name, 1.0)))

    percent = setting("rotary_percent", "partial_rotary_factor")
    if percent > 1 or (percent != 1 and "rotary_percent" not in family.keys):
        raise unsupported("partial_rotary_factor", percent, "1, or less for gpt_neox and phi3")
    base = setting("rotary_base", "rope_theta")
    pairs = int(values["kv_channels"] * percent) // 2
    scaling = _scaling(rope, entries, family, values["max_position_embeddings"], pairs)
    fields: dict[str, Any] = {"rotary_percent": percent, "rotary_base": base, "rotary_scaling": scaling}
    if "rope_theta" in local:
        local_base = _positive("rope_theta", local["rope_theta"])
        follows = local_base == base and "local_rotary_base" not in family.keys
        fields["local_rotary_base"] = None if follows else local_base
    return fields


def _rope_settings(key: str, given: Any) -> dict[str, Any]:
    given = given or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise unsupported(key, given, "one set of rotary settings for all layers")
    return {name: value for name, value in given.items() if value is not None}


def _rope_type(rope: dict[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _scaling(
    rope: dict[str, Any], entries: dict[str, Any], family: Family, length: int, pairs: int
) -> RotaryScaling | None:
    """`length` is the model's context length, and `pairs` the number of rotary frequencies."""
    if (spelling := _rope_type(rope)) == "default":
        return None
    kinds = family.rope_types or {kind: kind for kind in SCALING_KEYS}
    if not isinstance(spelling, str) or spelling not in kinds:
        raise unsupported("rope_type", spelling, ", ".join(dict.fromkeys(("default", *kinds.values()))))
    kind = kinds[spelling]
    if kind == "linear":
        return RotaryScaling("linear", _positive("factor", rope.get("factor")))
    outer = None if family.rope_by_layer_type else entries.get(ORIGINAL_LENGTH)
    original = int(_positive(ORIGINAL_LENGTH, outer or rope.get(ORIGINAL_LENGTH, length)))
    if original < 2:
        raise unsupported(ORIGINAL_LENGTH, original, "2 or more")
    factor = _positive("factor", rope.get("factor", None if kind == "llama3" else length / original))
    more: dict[str, Any] = {
        name: bool(rope[name]) if name == "truncate" else _positive(name, rope[name])
        for name in SCALING_KEYS[kind]
        if name in rope
    }
    if kind == "longrope":
        for key in ("short_mscale", "long_mscale"):  # Only the models' own code reads these.
            if key in rope:
                raise unsupported(key, rope[key], 'one "attention_factor" for all lengths')
        more |= {key: _factors(key, rope.get(key), pairs) for key in ("short_factor", "long_factor")}
        return LongRope("longrope", factor, original, **more)
    if kind == "yarn" and "attention_factor" not in more:
        if factor < 1:
            raise unsupported("factor", factor, "1 or more for yarn")
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            scales = [0.1 * _positive(key, rope[key]) * math.log(factor) + 1 for key in ("mscale", "mscale_all_dim")]
            more["attention_factor"] = scales[0] / scales[1]
    return RotaryScaling("yarn" if kind == "yarn" else "llama3", factor, original, **more)


def _factors(key: str, given: Any, pairs: int) -> tuple[float, ...]:
    if not isinstance(given, list) or len(given) != pairs:
        raise unsupported(key, given, f"a list of {pairs} numbers, one for each pair of rotated channels")
    return tuple(_positive(key, factor) for factor in given)


def _rotary_json(config: ModelConfig, family: Family) -> dict[str, Any]:
    scaling = config.rotary_scaling
    if scaling and family.rope_types and scaling.kind not in family.rope_types.values():
        raise _inexpressible(config, f"rotary_scaling {scaling.kind}")
    if not config.rotary_percent:
        raise _inexpressible(config, "learned positions (rotary_percent 0)")
    entries: dict[str, Any] = {"rope_scaling": scaling and _scaling_json(scaling, config)}
    if isinstance(scaling, LongRope):
        entries[ORIGINAL_LENGTH] = scaling.original_length
    # transformers 5 does not give OLMo 3's `rope_theta` to the layers with the window. Other tools cannot read settings
    # by layer type, so those are written only if these layers' base is not the default.
    local_base, (_, default) = config.local_rotary_base or config.rotary_base, family.keys["rotary_base"]
    has_own_key = "local_rotary_base" in family.keys
    if family.rope_by_layer_type and not has_own_key and not local_base == config.rotary_base == default:
        entries["rope_parameters"] = {
            FULL: {"rope_type": "default", "rope_theta": config.rotary_base} | (entries["rope_scaling"] or {}),
            SLIDING: {"rope_type": "default", "rope_theta": local_base},
        }
    return entries


def _scaling_json(scaling: RotaryScaling, config: ModelConfig) -> dict[str, Any]:
    if isinstance(scaling, LongRope):
        return _long_rope_json(scaling, config)
    entries = {"rope_type": scaling.kind, "type": scaling.kind, "factor": float(scaling.factor)}
    if scaling.kind != "linear":
        entries[ORIGINAL_LENGTH] = scaling.original_length or config.max_position_embeddings
    given = {name: getattr(scaling, name) for name in SCALING_KEYS[scaling.kind]}
    # Older releases warn about `truncate`, so it is written only when it is false.
    return entries | {name: value for name, value in given.items() if value is not None and value is not True}


def _long_rope_json(scaling: LongRope, config: ModelConfig) -> dict[str, Any]:
    """transformers 4's Phi-3 takes exactly three keys, so the others are written only if they are needed."""
    entries: dict[str, Any] = {
        "type": "longrope",
        "short_factor": list(scaling.short_factor),
        "long_factor": list(scaling.long_factor),
    }
    if scaling.factor != config.max_position_embeddings / (scaling.original_length or 0):
        entries["factor"] = scaling.factor
    if scaling.attention_factor:
        entries["attention_factor"] = scaling.attention_factor
    return entries


def _window(entries: dict[str, Any], family: Family, window: int | None, layers: int) -> dict[str, Any]:
    """The fields of ModelConfig that say which layers have which window."""
    if window is None or (family.window_is_optional and not entries.get("use_sliding_window")):
        return {"sliding_window": None}
    if family.has_layer_types and (kinds := entries.get("layer_types")):
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (FULL, SLIDING) for kind in kinds):
            raise unsupported("layer_types", kinds, f'"{FULL}" or "{SLIDING}" for each of the {layers} layers')
        full = tuple(layer for layer, kind in enumerate(kinds) if kind == FULL)
    elif family.full_attention_layers:
        full = family.full_attention_layers(entries, layers)
    else:
        first = (entries.get("max_window_layers", 28) or 0) if family.window_is_optional else 0
        if type(first) is not int:
            raise unsupported("max_window_layers", first, "a whole number")
        full = tuple(range(min(first, layers)))
    return {"sliding_window": window, "full_attention_layers": full} if len(full) < layers else {"sliding_window": None}


def _window_json(config: ModelConfig, family: Family) -> dict[str, Any]:
    kinds = [SLIDING if config.window_of(layer) else FULL for layer in range(config.num_layers)]
    # transformers loads a Mistral that has `layer_types` as a Ministral, so the key is written only if it is needed.
    needed = config.full_attention_layers or family.full_attention_layers
    entries: dict[str, Any] = {"layer_types": kinds} if needed else {}
    if family.rope_by_layer_type and not config.sliding_window:  # transformers builds both masks, used or not.
        entries["sliding_window"] = config.max_position_embeddings
    if family.window_is_optional:
        entries["use_sliding_window"] = SLIDING in kinds
        entries["max_window_layers"] = kinds.index(SLIDING) if SLIDING in kinds else 0
    return entries


def head_from_hf(entries: dict[str, Any]) -> dict[str, Any]:
    """The fields of ModelConfig that describe a scalar head; none for a language model."""
    architectures = entries.get("architectures")
    if not (isinstance(architectures, list) and any(str(name).endswith(CLASSIFIER) for name in architectures)):
        return {}
    labels, offset = entries.get("id2label") or {}, entries.get("score_offset", 0.0)
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        raise unsupported("id2label", labels, "a name for each number from 0")
    count = entries.get("num_labels") or len(labels) or 2  # transformers leaves out its default of two.
    if type(count) is not int or not 1 <= count <= LIMITS["num_labels"]:
        raise unsupported("num_labels", count, f"a positive whole number of at most {LIMITS['num_labels']:,}")
    if type(offset) not in (int, float) or not math.isfinite(offset):
        raise unsupported("score_offset", offset, "a number")
    names = tuple(str(labels[str(number)]) for number in range(len(labels)))
    named = len(set(names)) == count and names != _unnamed(count)
    return {"num_labels": count, "label_names": names if named else (), "score_offset": float(offset)}


def head_to_hf(config: ModelConfig, family: Family) -> dict[str, Any]:
    """The keys that describe a scalar head."""
    names = config.label_names or _unnamed(config.num_labels)
    return {
        "architectures": [family.classifier or re.sub("ForCausalLM|LMHeadModel", CLASSIFIER, family.architecture)],
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": "regression",  # Else a pipeline would put a softmax or sigmoid on the scores.
        "score_offset": config.score_offset,
    }


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))
