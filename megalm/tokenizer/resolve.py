"""Settles one tokenizer from the flags, the data's record and the starting point, or refuses a mismatch."""

import importlib.util
import json
from dataclasses import dataclass, field, replace

from megalm.checkpoint.hf.publish import exported_from
from megalm.checkpoint.source import ModelSource
from megalm.config.settings import TokenizerFlags
from megalm.data.pretraining.record import Record
from megalm.errors import UserError
from megalm.tokenizer.backends import JsonTokenizer
from megalm.tokenizer.load import Tokenizer, load_tokenizer, tokenizer_in


@dataclass(frozen=True)
class Vocabulary:
    """The first four are stored in a checkpoint's state. Anything may be unknown."""

    size: int | None = None
    eod: int | None = None
    fingerprint: str | None = None
    bos: int | None = None  # What training puts before each text prompt.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    added: tuple[int, ...] = ()  # Ids that the starting point's tokenizer did not have.
    stops: tuple[int, ...] = ()  # Ids that end an answer.


def resolve_vocabulary(flags: TokenizerFlags, record: Record | None, source: ModelSource | None) -> Vocabulary:
    named, inherited = _of(load_tokenizer(flags)), _inherited(source)
    recorded = record and Vocabulary(
        record.vocab_size, record.eod, record.fingerprint, files=record.tokenizer_files() or {}
    )
    if named and recorded and named.fingerprint != recorded.fingerprint:
        raise UserError(
            f"the data was made with another tokenizer ({recorded.size:,} tokens) than the one named ({named.size:,}). "
            "Drop the tokenizer flags, since the data records its own, or preprocess it again."
        )
    known = inherited.fingerprint if inherited else None
    if source and recorded and not named and known not in (None, recorded.fingerprint):
        raise UserError(
            f"the data was made with another tokenizer than the model in {source.folder}. Preprocess it with "
            f"--tokenizer-model {source.folder}, or name the data's tokenizer to say that the change is meant."
        )
    chosen = named or recorded or inherited or Vocabulary()
    if not named and inherited and inherited.files and known == chosen.fingerprint:
        chosen = replace(chosen, files=inherited.files)  # These may hold a chat template.
    if flags.eod_token is None:
        return replace(chosen, eod=recorded.eod) if recorded and recorded.eod is not None else chosen
    return chosen if named else replace(chosen, eod=_eod(flags, record, source))


def _of(tokenizer: Tokenizer | None) -> Vocabulary | None:
    if tokenizer is None:
        return None
    return Vocabulary(tokenizer.vocab_size, tokenizer.eod, tokenizer.fingerprint, files=tokenizer.files())


def _inherited(source: ModelSource | None) -> Vocabulary | None:
    if source is None:
        return None
    if source.state:
        return Vocabulary(**source.state["vocabulary"], files=source.files())
    # Training itself needs no tokenizer library.
    readable = _of(tokenizer_in(source.folder)) if importlib.util.find_spec("tokenizers") else None
    return replace(readable or Vocabulary(), files=source.files())


def _eod(flags: TokenizerFlags, record: Record | None, source: ModelSource | None) -> int | None:
    if flags.eod_token and flags.eod_token.isdecimal():
        return int(flags.eod_token)
    folder = (record and record.tokenizer_files() and record.tokenizer_folder) or (
        source and source.files() and source.folder
    )
    tokenizer = load_tokenizer(replace(flags, tokenizer_model=str(folder))) if folder else None
    if tokenizer is None:
        raise UserError(
            f"--eod-token {flags.eod_token!r} needs a tokenizer. Give --tokenizer-model, or the token's id."
        )
    return tokenizer.eod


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
