"""One interface over the two tokenizer libraries: tokenizers and sentencepiece."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from megalm.errors import UserError
from megalm.tokenizer.files import (
    DEFAULT_TOKENS,
    NAMED_TOKENS,
    ORDINARY_TOKENS,
    SENTENCEPIECE_CLASS,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    Files,
    json_bytes,
    json_in,
    settings_in,
    with_added_tokens,
    with_settings,
)

# The keys of `Tokenizer.config` that are saved, beside the named tokens and the chat template.
BATCH_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "model_input_names")
KEPT_SETTINGS = (
    *BATCH_SETTINGS,
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "add_bos_token",
    "add_eos_token",
)


class Tokenizer(ABC):
    """Text to ids and back. Encoding adds no token of its own, and never truncates or pads.

    `config` has tokenizer_config.json's keys, with each special token as plain text.
    """

    def __init__(self, vocabulary: dict[str, int], config: Mapping[str, Any]) -> None:
        if not vocabulary:
            raise UserError("its vocabulary is empty")
        self.vocabulary = vocabulary
        self.config = dict(config)
        self.vocab_size = max(vocabulary.values()) + 1

    @property
    def eod(self) -> int | None:
        return self.vocabulary.get(self.config.get("eos_token") or "")

    @property
    def bos(self) -> int | None:
        return self.vocabulary.get(self.config.get("bos_token") or "")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the id-to-token mapping, which does not depend on the format of the tokenizer's files."""
        pairs = sorted((number, token) for token, number in self.vocabulary.items())
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:32]

    def token(self, number: int) -> str | None:
        return next((token for token, other in self.vocabulary.items() if other == number), None)

    def end_documents_with(self, wanted: str) -> None:
        """Applies --eod-token: an id, a token as the vocabulary spells it, or text that encodes to one token."""
        if wanted.isascii() and wanted.isdigit():
            token = self.token(int(wanted))
        elif wanted in self.vocabulary:
            token = wanted
        else:
            ids = self.encode_batch([wanted])[0]
            token = self.token(ids[0]) if len(ids) == 1 and self.decode(ids) == wanted else None
        if token is None:
            raise UserError(f"--eod-token {wanted!r} is not one of the tokenizer's tokens. {self.eod_advice()}")
        self.config["eos_token"] = token

    def eod_advice(self) -> str:
        special = ", ".join(map(repr, self.special_tokens()[:6]))
        examples = f"; the special tokens include {special}" if special else ""
        return f"Give --eod-token an id below {self.vocab_size} or a token's text{examples}."

    def adds_bos(self) -> bool:
        """Whether transformers starts each text with the BOS token."""
        return bool(self.config.get("add_bos_token"))

    def _named_tokens(self) -> dict[str, str | None]:
        named = {name: token if (token := self.config.get(name)) in self.vocabulary else None for name in NAMED_TOKENS}
        # An explicit null keeps a config.json in the same folder from supplying the token.
        return {name: token for name, token in named.items() if token or name in ("bos_token", "eos_token")}

    def json_files(self) -> Files:
        """Like `files`, but always with a tokenizer.json."""
        return self.files()

    @abstractmethod
    def special_tokens(self) -> list[str]: ...

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def encode_with_places(self, text: str) -> tuple[list[int], np.ndarray]:
        """The token ids, and an array [tokens, 2] of each token's start and end offsets, in characters."""

    @abstractmethod
    def with_special_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy of the tokenizer that never splits `tokens`. Any that the vocabulary lacks get the next free ids."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text, with special tokens shown. Ids outside the vocabulary are left out."""

    @abstractmethod
    def files(self) -> Files:
        """Hugging Face's files for this tokenizer, by name. They give this tokenizer in any folder."""


class JsonTokenizer(Tokenizer):
    """Any tokenizer that a tokenizer.json can describe. `backend` is a `tokenizers.Tokenizer`.

    `stored` are the files that it was read from, if any, which `files` patches only where `config` differs from them.
    """

    def __init__(self, backend: Any, config: Mapping[str, Any], stored: Files | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        self.backend = backend
        self.stored = stored
        super().__init__(backend.get_vocab(with_added_tokens=True), config)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling the backend alone loses `encode_special_tokens`.
        return type(self), (self.backend, self.config, self.stored)

    def adds_bos(self) -> bool:
        return self.backend.encode("a", add_special_tokens=True).ids[:1] == [self.bos]

    def special_tokens(self) -> list[str]:
        return [token.content for _, token in sorted(self.backend.get_added_tokens_decoder().items()) if token.special]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def encode_with_places(self, text: str) -> tuple[list[int], np.ndarray]:
        encoding = self.backend.encode_batch([text], add_special_tokens=False)[0]
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        # Offset trimming may leave a token of spaces with start == end. Give it at least one character.
        return encoding.ids, np.stack([np.minimum(starts, ends - 1), ends], 1)

    def with_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        backend, known = type(self.backend).from_str(self.backend.to_str()), self.special_tokens()
        stored = self.stored
        if new := [token for token in tokens if token not in known]:
            backend.add_special_tokens(new)
            stored = stored and with_added_tokens(stored, json.loads(backend.to_str())["added_tokens"])
        return JsonTokenizer(backend, self.config | {"split_special_tokens": False}, stored)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([int(i) for i in ids if 0 <= i < self.vocab_size], skip_special_tokens=False)

    def files(self) -> Files:
        from megalm.tokenizer.convert import generic_settings

        files = self.stored or {TOKENIZER_JSON: self.backend.to_str().encode()}
        stored = settings_in(files)
        changes = {name: value for name in KEPT_SETTINGS if (value := self.config.get(name)) != stored.get(name)}
        if not (stored.get("split_special_tokens") or self.config.get("split_special_tokens")):
            changes.pop("split_special_tokens", None)
        changes |= self._token_changes(stored)
        if not stored.get("tokenizer_class"):  # transformers would choose a class by the model beside the tokenizer.
            kind = self.config.get("tokenizer_class")
            changes |= {"tokenizer_class": kind} if kind else generic_settings(self.backend)
        if (template := self.config.get("chat_template")) != stored.get("chat_template"):
            changes["chat_template"] = template
        return with_settings(files, dict(sorted(changes.items())))

    def _token_changes(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that name this tokenizer's BOS, EOS and other tokens, where the `stored` ones do not."""
        current = DEFAULT_TOKENS.get(str(stored.get("tokenizer_class")).removesuffix("Fast"), {}) | dict(stored)
        changes: dict[str, Any] = {
            name: token
            for name, token in self._named_tokens().items()
            if name not in current or (token and token != current[name])
        }
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        ordinary = {name: token for name, token in changes.items() if token and token not in added}
        earlier = {name: token for name, token in stored.get(ORDINARY_TOKENS, {}).items() if name not in changes}
        if ordinary and not self.special_tokens():  # Keeps transformers from splitting text around the named tokens.
            return changes | {"split_special_tokens": True}
        if ordinary or ORDINARY_TOKENS in stored:
            changes = {name: token for name, token in changes.items() if name not in ordinary}
            changes[ORDINARY_TOKENS] = earlier | ordinary
        return changes


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model, and any tokens that a Hugging Face folder adds after its last piece."""

    def __init__(self, model: bytes, config: Mapping[str, Any]) -> None:
        try:
            import sentencepiece
        except ImportError:
            raise UserError("a SentencePiece model needs `pip install sentencepiece`") from None
        self.model = model
        self.backend = backend = sentencepiece.SentencePieceProcessor()
        backend.LoadFromSerializedProto(model)
        self.pieces = [backend.IdToPiece(number) for number in range(backend.GetPieceSize())]
        entries = sorted(config.get("added_tokens_decoder", {}).items())
        self.added = {entry["content"]: number for number, entry in entries if number >= len(self.pieces)}
        own = {"bos_token": backend.bos_id(), "eos_token": backend.eos_id(), "unk_token": backend.unk_id()}
        named = {name: self.pieces[number] for name, number in own.items() if number >= 0}
        super().__init__({piece: i for i, piece in enumerate(self.pieces)} | self.added, named | dict(config))

    def special_tokens(self) -> list[str]:
        return [*(piece for number, piece in enumerate(self.pieces) if self.backend.IsControl(number)), *self.added]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        def encode(part: str, is_token: bool) -> list[int]:
            return [self.vocabulary[part]] if is_token else self.backend.EncodeAsIds(part)

        return [[number for part in self._parts(text) for number in encode(*part)] for text in texts]

    def encode_with_places(self, text: str) -> tuple[list[int], np.ndarray]:
        found = []
        at = 0
        for part, is_token in self._parts(text):
            if is_token:
                found.append((self.vocabulary[part], at, at + len(part)))
            else:
                # A leading space that the model adds, and all but the last byte of a character, have no width.
                found += [(number, at + start, at + max(end, start + 1)) for number, start, end in self._offsets(part)]
            at += len(part)
        table = np.array(found, np.int64).reshape(-1, 3)
        return table[:, 0].tolist(), table[:, 1:]

    def with_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        new = [token for token in dict.fromkeys(tokens) if token not in self.vocabulary]
        added = {number: {"content": token} for number, token in enumerate(new, self.vocab_size)}
        entries = self.config.get("added_tokens_decoder", {}) | added
        return SentencePieceTokenizer(self.model, self.config | {"added_tokens_decoder": entries})

    def _offsets(self, text: str) -> list[tuple[int, int, int]]:
        if hasattr(self.backend, "EncodeAsImmutableProto"):  # Older releases of sentencepiece.
            return [(piece.id, piece.begin, piece.end) for piece in self.backend.EncodeAsImmutableProto(text).pieces]
        encoding = self.backend.EncodeAsOffsetMapping(text)
        return [(number, *span) for number, span in zip(encoding["ids"], encoding["offsets"], strict=True)]

    def _parts(self, text: str) -> list[tuple[str, bool]]:
        """Splits the text around added and named tokens. Each part comes with whether it is such a token."""
        if not (self.added or self.config.get("chat_template")):
            return [(text, False)]
        # Added tokens come from transformers, which finds them and the named ones in text before the model runs.
        tokens = {*self.added, *(self.config[key] for key in NAMED_TOKENS if self.config.get(key) in self.vocabulary)}
        pattern = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})")
        return [(part, part in tokens) for part in pattern.split(text) if part]

    def decode(self, ids: Sequence[int]) -> str:
        added = {number: token for token, number in self.added.items()}
        text = ""
        run: list[int] = []
        for number in map(int, ids):
            known = 0 <= number < len(self.pieces)
            if known and not self.backend.IsControl(number):
                run.append(number)
            else:  # SentencePiece would drop a control token, and refuse an added one.
                text += self.backend.DecodeIds(run) + (self.pieces[number] if known else added.get(number, ""))
                run = []
        return text + self.backend.DecodeIds(run)

    def files(self) -> Files:
        config = self._named_tokens() | {
            **{
                name: value
                for name in (*KEPT_SETTINGS, "chat_template")
                if (value := self.config.get(name)) is not None
            },
            "tokenizer_class": SENTENCEPIECE_CLASS,
            "added_tokens_decoder": {str(at): {"content": token, "special": False} for token, at in self.added.items()},
            "split_special_tokens": not (self.added or self.config.get("chat_template")),
        }
        return {"tokenizer.model": self.model, TOKENIZER_CONFIG: json_bytes(dict(sorted(config.items())))}

    def json_files(self) -> Files:
        from megalm.tokenizer import convert

        files = self.files()
        backend = convert.from_sentencepiece(self.model, {}, llama=False)
        added = {number: {"content": token, "normalized": False} for token, number in self.added.items()}
        convert.add_tokens(backend, added, self._named_tokens(), update=False)
        convert.add_bos_and_eos(backend, self.config)
        config = json_in(files, TOKENIZER_CONFIG) | convert.generic_settings(backend) | {"added_tokens_decoder": added}
        return files | {TOKENIZER_JSON: backend.to_str().encode(), TOKENIZER_CONFIG: json_bytes(config)}
