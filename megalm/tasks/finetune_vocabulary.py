"""The tokenizer of a run on rows, with the template and tokens that its flags add. Needs no torch."""

import json
from dataclasses import replace

from megalm.checkpoint.source import open_model
from megalm.config.finetune import FinetuneSettings
from megalm.config.model import ModelConfig
from megalm.data.chat import CHATML, CHATML_TOKENS, Chat, read_template
from megalm.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_in
from megalm.engine.opening import generation_stop_tokens, prompt_bos
from megalm.engine.origin import Start
from megalm.engine.vocabulary import Vocabulary, resolve_vocabulary
from megalm.errors import UserError

GENERATION = "generation_config.json"


def open_tokenizer(settings: FinetuneSettings, start: Start, prompted: bool) -> tuple[Tokenizer | None, Vocabulary]:
    """Rows of ready token ids need no tokenizer."""
    flags, chat, source = settings.tokenizer, settings.chat, start.source
    if chat.prepend_bos is not None and not prompted:
        raise UserError("these rows have no prompts, so --prepend-bos has no effect. Drop it.")
    if source is None and settings.start.model_config:
        source = open_model(settings.start.model_config, weights=False)
    tokenizer = load_tokenizer(flags) or (tokenizer_in(source.folder) if source else None)
    if tokenizer is None:
        if chat.chat_template or chat.add_special_tokens or chat.prepend_bos is not None:
            raise UserError(
                "--chat-template, --add-special-tokens and --prepend-bos need a tokenizer. Give --tokenizer-model."
            )
        return None, resolve_vocabulary(flags, None, source)
    if flags.eod_token is not None:
        tokenizer.end_documents_with(flags.eod_token)

    wanted, size = chat.add_special_tokens, tokenizer.vocab_size
    if chat.chat_template:
        tokenizer.config["chat_template"] = template = read_template(chat.chat_template)
        wanted += CHATML_TOKENS * (template == CHATML)
    tokenizer = tokenizer.with_special_tokens(wanted) if wanted else tokenizer
    template_stop = Chat(tokenizer).stop_token() if tokenizer.config.get("chat_template") else None
    ends = (template_stop, tokenizer.eod, *generation_stop_tokens(source))
    stops = tuple(dict.fromkeys(token for token in ends if token is not None))

    files = tokenizer.files()
    if source and GENERATION in (inherited := source.files()):
        files[GENERATION] = _with_stops(inherited[GENERATION], stops)
    added = tuple(range(size, tokenizer.vocab_size))
    bos = prompt_bos(chat.prepend_bos, source, tokenizer) if prompted else None
    return tokenizer, Vocabulary(tokenizer.vocab_size, tokenizer.eod, tokenizer.fingerprint, bos, files, added, stops)


def with_tokens(config: ModelConfig, vocabulary: Vocabulary) -> ModelConfig:
    """The model, with a row for each added token and with the tokens at which it stops."""
    # A tokenizer that was too large before any token was added is still refused.
    fits = vocabulary.added and vocabulary.added[0] <= config.vocab_size
    return replace(
        config,
        vocab_size=max(config.vocab_size, vocabulary.added[-1] + 1) if fits else config.vocab_size,
        eos_token_ids=tuple(dict.fromkeys((*vocabulary.stops, *config.eos_token_ids))),
    )


def _with_stops(content: bytes, stops: tuple[int, ...]) -> bytes:
    """transformers takes the stop tokens from this file, when there is one, and not from config.json."""
    try:
        entries = dict(json.loads(content))
    except (ValueError, TypeError):
        entries = {}
    own = entries.get("eos_token_id")
    own = own if isinstance(own, list) else [] if own is None else [own]
    entries.pop("_from_model_config", None)
    return json.dumps(entries | {"eos_token_id": list(dict.fromkeys((*stops, *own))) or None}, indent=2).encode()
