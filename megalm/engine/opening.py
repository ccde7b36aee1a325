"""The one rule for whether a text prompt starts with BOS, so that a model is prompted as it was trained."""

import json

from megalm.checkpoint.base import ModelSource
from megalm.data.tokenizer import Tokenizer
from megalm.data.tokenizer_kinds import JsonTokenizer
from megalm.engine.finished import exported_from
from megalm.errors import UserError

BOS_IS_FOR_TEXT = "--prepend-bos is for prompts that are text: templates and token ids bring their own."


def prompt_bos(flagged: bool | None, source: ModelSource | None, tokenizer: Tokenizer) -> int | None:
    """--prepend-bos decides; else how megalm trained the model, if it did; else what its tokenizer asks for."""
    if flagged and tokenizer.bos is None:
        raise UserError("--prepend-bos needs a BOS token, and the tokenizer has none. Drop the flag.")
    if flagged is None and source:
        known = source.state["vocabulary"] if source.state else exported_from(source.folder)
        flagged = known.get("bos") is not None if source.state or "bos" in known else None
    return tokenizer.bos if (_asks_for_bos(tokenizer) if flagged is None else flagged) else None


def generation_stop_tokens(source: ModelSource | None) -> list[int]:
    """Chat models name the token that ends a turn only in generation_config.json."""
    if source is None:
        return []
    try:
        listed = json.loads(source.files().get("generation_config.json", b"{}")).get("eos_token_id")
    except (ValueError, AttributeError):
        raise UserError(f"{source.folder}/generation_config.json is not a JSON object. Mend or remove it.") from None
    return [token for token in (listed if isinstance(listed, list) else [listed]) if type(token) is int]


def with_bos(tokens: list[int], bos: int | None) -> list[int]:
    """A text that spells out its BOS gets no second one."""
    return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]


def _asks_for_bos(tokenizer: Tokenizer) -> bool:
    """What transformers does: tokenizer.json has the last word, and a SentencePiece model's configuration otherwise."""
    if isinstance(tokenizer, JsonTokenizer):
        return tokenizer.backend.encode("a", add_special_tokens=True).ids[:1] == [tokenizer.bos]
    return bool(tokenizer.config.get("add_bos_token"))
