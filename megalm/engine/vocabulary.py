"""Settles one tokenizer from the flags, the data's record and the starting point, or refuses a mismatch."""

import importlib.util
from dataclasses import dataclass, field, replace

from megalm.checkpoint.base import ModelSource
from megalm.config.tokenizer import TokenizerFlags
from megalm.data.record import Record
from megalm.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_in
from megalm.errors import UserError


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
