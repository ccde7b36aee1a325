"""Chooses a run's tokenizer from the flags, the data's record and the starting model, or refuses a mismatch."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal

from megalm.checkpoint.hf.load import GENERATION, model_files
from megalm.checkpoint.hf.publish import exported_from
from megalm.checkpoint.source import ModelSource
from megalm.config.settings import TokenizerFlags
from megalm.data.pretraining.record import Record
from megalm.data.rows.template import read_template
from megalm.errors import UserError
from megalm.tokenizer.files import with_entries
from megalm.tokenizer.load import Tokenizer, load_tokenizer, tokenizer_in

Use = Literal["ids", "text", "inference"]


@dataclass(frozen=True)
class Vocabulary:
    """What a run knows of its tokenizer; None is unknown. Checkpoints store the first four fields by name."""

    size: int | None = None
    eod: int | None = None
    fingerprint: str | None = None
    bos: int | None = None  # The BOS token that training puts before each text prompt, if any.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    added: tuple[int, ...] = ()  # Ids that the starting model's tokenizer did not have.
    stops: tuple[int, ...] = ()  # Ids at which generation stops.
    requested: tuple[int, ...] = ()  # Ids of the special tokens that the flags ask for, whether they are new or not.


def resolve_tokenizer(
    flags: TokenizerFlags, record: Record | None, source: ModelSource | None, use: Use, chat_template: str | None = None
) -> tuple[Tokenizer | None, Vocabulary]:
    """The tokenizer that the flags name, else the data's, else the starting model's, with --eod-token applied.

    "ids" is for tokenized data: a stored vocabulary is enough, so a tokenizer is opened only if a flag needs one.
    "text" opens the tokenizer if there is one. "inference" requires one, and only the one that trained the checkpoint.
    """
    stored = [record.tokenizer_files() if record else None, source.files() if source else None]
    named = tokenizer = load_tokenizer(flags, [files for files in stored if files])
    inherited = _model_vocabulary(source) if source and (source.state or not named) else Vocabulary()
    if record and named and named.fingerprint != record.fingerprint:
        raise UserError(
            f"the data was made with another tokenizer ({record.vocab_size:,} tokens) than the one named "
            f"({named.vocab_size:,}). Drop the tokenizer flags, since the data records its own, or preprocess it again."
        )
    differs = bool(record and not named and inherited.fingerprint not in (None, record.fingerprint))
    if record and source and differs and not _extends(record.tokenizer(), source):
        raise UserError(
            f"the data was made with another tokenizer than the model in {source.folder}. Preprocess it with "
            f"--tokenizer-model {source.folder}, or name the data's tokenizer to say that the change is meant."
        )
    if use == "inference" and source and named and inherited.fingerprint not in (None, named.fingerprint):
        raise UserError(f"{source.folder} was trained with another tokenizer than the one named. Give its own.")

    vocabulary = _vocabulary(named) if named else inherited
    if record and not named:  # The model's copy of the tokenizer's files comes first: it may hold a chat template.
        files = (inherited.files if inherited.fingerprint and not differs else None) or record.tokenizer_files() or {}
        vocabulary = Vocabulary(record.vocab_size, record.eod, record.fingerprint, files=files)
    if source:
        new_ids = range(source.config.vocab_size, vocabulary.size or 0)
        files = model_files(source)
        extends = differs or (bool(new_ids or GENERATION in files) and _extends(named, source))
        if named and not extends:
            files.pop(GENERATION, None)  # This file's token ids belong to another tokenizer.
        vocabulary = replace(vocabulary, files=vocabulary.files | files, added=tuple(new_ids) if extends else ())
    eod_is_text = flags.eod_token is not None and not flags.eod_token.isdecimal()
    if not named and (use != "ids" or eod_is_text):
        tokenizer = (record.tokenizer() if record else None) or (
            tokenizer_in(source.tokenizer_folder) if source else None
        )
    if tokenizer is None and use == "inference":
        raise UserError("the model has no tokenizer. Give the one that it was trained with as --tokenizer-model.")
    if tokenizer is None and (eod_is_text or chat_template):
        flag = "--chat-template" if chat_template else f"--eod-token {flags.eod_token!r}, which is not a token id,"
        raise UserError(f"{flag} needs a tokenizer. Give --tokenizer-model.")

    if tokenizer and chat_template:
        tokenizer.config["chat_template"] = read_template(chat_template)
    if flags.eod_token is None:
        return tokenizer, replace(vocabulary, eod=record.eod) if record and record.eod is not None else vocabulary
    if tokenizer:
        tokenizer.end_documents_with(flags.eod_token)
    return tokenizer, replace(vocabulary, eod=tokenizer.eod if tokenizer else int(flags.eod_token))


def _extends(tokenizer: Tokenizer | None, source: ModelSource) -> bool:
    """Whether `tokenizer` has all the tokens of the model's own tokenizer, under the same ids."""
    try:
        own = tokenizer and tokenizer_in(source.tokenizer_folder)
    except UserError:  # A tokenizer that megalm refuses is a reason to name another one.
        return False
    return bool(tokenizer and own and own.vocabulary.items() <= tokenizer.vocabulary.items())


def _vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(tokenizer.vocab_size, tokenizer.eod, tokenizer.fingerprint, files=tokenizer.files())


def _model_vocabulary(source: ModelSource) -> Vocabulary:
    if source.state:
        return Vocabulary(**source.state["vocabulary"], files=source.files())
    tokenizer = tokenizer_in(source.tokenizer_folder)  # A Hugging Face folder stores no fingerprint to use instead.
    return _vocabulary(tokenizer) if tokenizer else Vocabulary()


def prompt_bos(prepend_bos: bool | None, source: ModelSource | None, tokenizer: Tokenizer) -> int | None:
    """The BOS token for text prompts, if any. --prepend-bos decides, else the model's training, else the tokenizer."""
    if prepend_bos and tokenizer.bos is None:
        raise UserError("--prepend-bos needs a BOS token, and the tokenizer has none. Drop the flag.")
    if prepend_bos is None and source:
        stored = source.state["vocabulary"] if source.state else exported_from(source.tokenizer_folder)
        prepend_bos = stored.get("bos") is not None if source.state or "bos" in stored else None
    return tokenizer.bos if (tokenizer.adds_bos() if prepend_bos is None else prepend_bos) else None


def generation_stop_tokens(source: ModelSource | None) -> list[int]:
    """Chat models name the token that ends a turn only in generation_config.json."""
    if source is None:
        return []
    try:
        listed = json.loads(source.files().get(GENERATION, b"{}")).get("eos_token_id")
    except (ValueError, AttributeError):
        raise UserError(f"{source.folder}/generation_config.json is not a JSON object. Fix or remove it.") from None
    return [token for token in (listed if isinstance(listed, list) else [listed]) if type(token) is int]


def checkpoint_files(tokenizer: Tokenizer, source: ModelSource | None, stops: tuple[int, ...]) -> dict[str, bytes]:
    """The files that a fine-tuning run's checkpoints carry: the tokenizer's and the starting model's.

    `stops` are added to generation_config.json, since transformers takes them from there and not from config.json.
    """
    files = tokenizer.files() | (model_files(source) if source else {})
    listed = generation_stop_tokens(source)
    if GENERATION not in files or set(stops) <= set(listed):
        return files
    entries = {name: value for name, value in json.loads(files[GENERATION]).items() if name != "_from_model_config"}
    return with_entries(files, GENERATION, entries | {"eos_token_id": list(dict.fromkeys((*stops, *listed)))})


def with_bos(tokens: list[int], bos: int | None) -> list[int]:
    """Prepends the BOS token, unless the tokens already start with it."""
    return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]
