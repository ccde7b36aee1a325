"""A scalar head in config.json: `...ForSequenceClassification`, its labels, and our offset."""

import json
import math
import re
from typing import Any

from megalm.config.model import ModelConfig
from megalm.errors import UserError

CLASSIFIER = "ForSequenceClassification"


def head_from_hf(entries: dict[str, Any]) -> dict[str, Any]:
    """ModelConfig's fields; none for a language model."""
    architectures = entries.get("architectures")
    if not (isinstance(architectures, list) and any(str(name).endswith(CLASSIFIER) for name in architectures)):
        return {}
    labels, offset = entries.get("id2label") or {}, entries.get("score_offset", 0.0)
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        raise _bad_head_key("id2label", labels, "a name for each number from 0")
    count = entries.get("num_labels") or len(labels) or 2  # transformers leaves out its default of two.
    if type(count) is not int or count < 1:
        raise _bad_head_key("num_labels", count, "a positive whole number")
    if type(offset) not in (int, float) or not math.isfinite(offset):
        raise _bad_head_key("score_offset", offset, "a number")
    names = tuple(str(labels[str(number)]) for number in range(len(labels)))
    named = len(set(names)) == count and names != _unnamed(count)
    return {"num_labels": count, "label_names": names if named else (), "score_offset": float(offset)}


def head_to_hf(config: ModelConfig, language_model: str) -> dict[str, Any]:
    """`language_model` is the name of the family's class."""
    if not config.num_labels:
        return {}
    names = config.label_names or _unnamed(config.num_labels)
    return {
        "architectures": [re.sub("ForCausalLM|LMHeadModel", CLASSIFIER, language_model)],
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": "regression",  # Else a pipeline would put a softmax or sigmoid on the scores.
        "score_offset": config.score_offset,
    }


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


def _bad_head_key(key: str, value: Any, wanted: str) -> UserError:
    return UserError(f'config.json has "{key}": {json.dumps(value)}, but it takes {wanted}.')
