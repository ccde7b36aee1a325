"""The model families. Each file here defines one as `FAMILY`, and the file's name is its --arch."""

from __future__ import annotations

import importlib
import json
import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from megalm.errors import UserError
from megalm.models.blocks import LayerSpec
from megalm.models.config import ModelConfig

VARIABLE = "MEGALM_FAMILIES"  # It lists users' files, each of which defines a `megalm.Family`.
# For each field of ModelConfig: its key in config.json, and transformers' default for that key.
ConfigKeys = dict[str, tuple[str, Any]]


@dataclass(frozen=True)
class TensorNames:
    """How transformers names a family's tensors."""

    body: str  # The prefix of everything but the head.
    layers: str
    head: str
    # From megalm's name to transformers', with {} for an expert's number. Modules of the same name are fused, in order.
    modules: dict[str, str]
    fused_by_head: bool = False  # The fused matrix has q, k and v of the first head, then of the second, and so on.
    transposed: bool = False  # A layer's matrices are [inputs, outputs].


@dataclass(frozen=True)
class Multimodal:
    """A model of transformers that has a family's language model inside it. Only that part is imported."""

    model_type: str
    prefixes: dict[
        str, str
    ]  # From the start of a tensor's name there to its start in the family. The first fit counts.
    skipped: tuple[str, ...]  # The starts of the names of the other parts' tensors.


@dataclass(frozen=True)
class Family:
    model_type: str  # config.json's `model_type`.
    architecture: str  # transformers' class for the language model.
    keys: ConfigKeys
    activations: dict[str, str]  # From config.json's name to megalm's. An export uses the first that matches.
    tensors: TensorNames
    preset: dict[str, Any] = field(default_factory=dict)  # Overrides of ModelConfig's defaults, which are Llama's.
    # Turns the layer that ModelConfig describes, given its number, into this family's layer.
    layer: Callable[[LayerSpec, int], LayerSpec] = lambda standard, number: standard
    fixed: dict[str, Any] = field(default_factory=dict)  # Keys of config.json for which megalm computes one value only.
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers' defaults for keys that are not in `keys`.
    aliases: dict[str, str] = field(default_factory=dict)  # Other spellings of keys, which outrank the usual ones.
    # Extra config.json keys that an export writes for other tools, each with the ModelConfig field that it copies.
    copies: dict[str, str] = field(default_factory=dict)
    # For keys that are not simply a field: from config.json and the fields of `keys` to more fields, and back.
    read: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]] = lambda entries, values: {}
    write: Callable[[ModelConfig], dict[str, Any]] = lambda config: {}
    with_experts: str | None = None  # The family as which a model of this one is exported if it has experts.
    has_classifier: bool = True  # transformers has a ...ForSequenceClassification class for this family.
    classifier: str | None = None  # That class, if its name does not follow from `architecture`.
    heads_divide_hidden_size: bool = False  # transformers refuses any other model of this family.
    window_is_optional: bool = False  # `use_sliding_window` and `max_window_layers` say which layers have a window.
    has_layer_types: bool = False  # transformers reads `layer_types`, which lists the layers that have the window.
    # From config.json and the number of layers to the layers without the window, where `layer_types` is absent.
    full_attention_layers: Callable[[dict[str, Any], int], tuple[int, ...]] | None = None
    rope_by_layer_type: bool = False  # `rope_parameters` may have an entry for each value of `layer_types`.
    # From config.json's `rope_type` to megalm's, if transformers allows only these in this family.
    rope_types: dict[str, str] | None = None
    # The preset's fields that list layers, each with N, for every Nth layer.
    layer_patterns: dict[str, int] = field(default_factory=dict)
    multimodal: Multimodal | None = None
    tokens_without_rows: int = 0  # How many ids a released model's tokenizer may have beyond its embedding.


class Families(dict[str, Family]):
    def __missing__(self, arch: str) -> Family:
        raise UserError(
            f"the model's family is {arch!r}, and this megalm has only {', '.join(self)}. Use the megalm that "
            f"trained it, or name that family's file in {VARIABLE}."
        )


@cache
def families() -> Families:
    """Every model family, by its --arch name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    found = Families({name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in names})
    if files := os.environ.get(VARIABLE):
        from megalm.models.user_families import add_user_families

        add_user_families(found, files.split(os.pathsep))
    return found


def unsupported(key: str, value: Any, supported: str) -> UserError:
    return UserError(f'config.json has "{key}": {json.dumps(value)}, which megalm cannot honour. It takes {supported}.')


def every_nth(interval: int, layers: int) -> tuple[int, ...]:
    """The numbers, from 0, of layers N, 2N and so on, counted from 1."""
    return tuple(range(interval - 1, layers, interval))


def layers_at_interval(entries: dict[str, Any], key: str, default: int, layers: int) -> tuple[int, ...]:
    """`every_nth`, with the interval under this key of config.json."""
    interval = entries.get(key, default)
    if type(interval) is not int or interval < 1:
        raise unsupported(key, interval, "a positive whole number")
    return every_nth(interval, layers)


def common_keys(vocab: int, hidden: int, layers: int, heads: int, ffn: int | None, positions: int) -> ConfigKeys:
    """The keys that most families' config.json have, with these defaults."""
    return {
        "vocab_size": ("vocab_size", vocab),
        "hidden_size": ("hidden_size", hidden),
        "num_layers": ("num_hidden_layers", layers),
        "num_attention_heads": ("num_attention_heads", heads),
        "ffn_hidden_size": ("intermediate_size", ffn),
        "max_position_embeddings": ("max_position_embeddings", positions),
        "activation": ("hidden_act", "silu"),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "attention_dropout": ("attention_dropout", 0.0),
        "init_method_std": ("initializer_range", 0.02),
        "tied": ("tie_word_embeddings", False),
        "bos_token_id": ("bos_token_id", 1),
        "eos_token_ids": ("eos_token_id", 2),
        "pad_token_id": ("pad_token_id", None),
    }
