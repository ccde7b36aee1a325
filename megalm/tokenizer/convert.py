"""Builds the `tokenizers.Tokenizer` that transformers' classes build from a folder's files."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megalm.errors import UserError
from megalm.tokenizer.files import GENERIC_CLASS, QWEN2_PATTERN, Json, special_entries

SPACE = "▁"  # SentencePiece's symbol for a space.
BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer")


def from_merges(vocabulary: dict[str, int], merges: list[tuple[str, str]], kind: str, config: Json) -> Tokenizer:
    """Byte-level BPE. `kind`, one of BYTE_LEVEL_CLASSES, decides how text is normalised and split into words."""
    backend = Tokenizer(models.BPE(vocabulary, merges))
    prefix_space = bool(config.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=kind != "Qwen2Tokenizer")
    if kind == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
    if kind != "GPT2Tokenizer":
        backend.normalizer = normalizers.NFC()
    backend.decoder = decoders.ByteLevel()
    return backend


def from_sentencepiece(model: bytes, config: Json, llama: bool) -> Tokenizer:
    """A tokenizer that follows the SentencePiece model's own settings or, with `llama`, LlamaTokenizer's.

    LlamaTokenizer normalises nothing, and finds control and user-defined pieces in the text as added tokens.
    """
    proto = _parse(model)
    kinds, training = proto.SentencePiece, proto.trainer_spec
    reserved = {piece.piece: piece.type for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.USER_DEFINED)}
    user_defined = [] if llama else [piece for piece, kind in reserved.items() if kind == kinds.USER_DEFINED]
    if training.treat_whitespace_as_suffix or training.model_type not in (training.BPE, training.UNIGRAM):
        raise UserError("transformers runs only BPE and unigram SentencePiece models whose spaces start a word")
    if training.model_type == training.BPE:
        vocabulary = {piece.piece: number for number, piece in enumerate(proto.pieces)}
        options = {"unk_token": training.unk_piece, "fuse_unk": True, "ignore_merges": bool(user_defined)}
        backend = Tokenizer(models.BPE(vocabulary, _merges(proto), byte_fallback=training.byte_fallback, **options))
    elif llama:
        raise UserError("it is a unigram model, which transformers' LlamaTokenizer would run as BPE")
    else:
        # SentencePiece never finds control, unknown or byte pieces in text, but their own score of 0 is the best.
        in_text = (kinds.NORMAL, kinds.USER_DEFINED)
        scores = [(piece.piece, piece.score if piece.type in in_text else -1e4) for piece in proto.pieces]
        backend = Tokenizer(models.Unigram(scores, training.unk_id, training.byte_fallback))
    if llama:
        use_llama_spacing(backend, config)
        for piece, kind in reserved.items():
            backend.add_tokens([AddedToken(piece, normalized=False, special=kind == kinds.CONTROL)])
    else:
        _use_own_spacing(backend, proto.normalizer_spec, user_defined, every_part=config.get("legacy") is not False)
    return backend


def control_pieces(model: bytes) -> list[str]:
    proto = _parse(model)
    return [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]


def _parse(model: bytes) -> Any:
    try:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    except ImportError:
        raise UserError("a SentencePiece model needs `pip install sentencepiece protobuf`") from None
    try:
        return ModelProto.FromString(model)
    except DecodeError:
        raise UserError("it is neither a tokenizer.json nor a SentencePiece model") from None


def _merges(proto: Any) -> list[tuple[str, str]]:
    """SentencePiece's BPE joins whichever two neighbours make the piece with the highest score."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    ranked = sorted(scores, key=lambda piece: -scores[piece])
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in scores and right in scores]


def use_llama_spacing(backend: Tokenizer, config: Json) -> None:
    """A space starts the text and, under `legacy`, each part after an added token, unless `add_prefix_space` is off."""
    prefix_space = config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if prefix_space else "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    backend.decoder = _decoder(prefix_space)


def _use_own_spacing(backend: Tokenizer, spec: Any, user_defined: list[str], every_part: bool) -> None:
    """`spec` is the model's normaliser. With `every_part`, its leading space also follows each added token."""
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    splits: list[Any] = []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix and every_part:
        steps.append(normalizers.Prepend(SPACE))
    elif spec.add_dummy_prefix:
        splits.append(pre_tokenizers.Metaspace(SPACE, "first", split=False))
    if user_defined:  # SentencePiece never merges these pieces with their neighbours.
        longest_first = "|".join(map(re.escape, sorted(user_defined, key=len, reverse=True)))
        splits.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    if splits:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    backend.decoder = _decoder(spec.add_dummy_prefix)


def _decoder(prefix_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix_space else steps)


def apply_prefix_space(backend: Tokenizer, kind: str, config: Json, has_sentencepiece: bool) -> None:
    """Lets `add_prefix_space` outrank a tokenizer.json, in the cases where both transformers 4 and 5 do."""
    wanted = config.get("add_prefix_space")
    if kind in BYTE_LEVEL_CLASSES and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = bool(wanted)
    rebuilt = wanted is False or (wanted and config.get("legacy") is False)
    if kind == "LlamaTokenizer" and has_sentencepiece and rebuilt:
        use_llama_spacing(backend, config)


def text_rules(backend: Tokenizer) -> list[Json]:
    """The steps by which the backend normalises and splits text, without the options that change only offsets."""
    steps = []
    for part, key in (backend.normalizer, "normalizers"), (backend.pre_tokenizer, "pretokenizers"):
        state = json.loads(part.__getstate__()) if part is not None else {key: []}
        steps += state.get(key, [state])
    return [{name: value for name, value in step.items() if name != "trim_offsets"} for step in steps]


def survives_class(backend: Tokenizer, kind: str, config: Json) -> bool:
    """Whether transformers 5's class `kind`, which replaces a tokenizer.json's rules with its own, has the same."""
    if kind in BYTE_LEVEL_CLASSES:
        return text_rules(backend) == text_rules(from_merges({}, [], kind, config))
    if kind == "LlamaTokenizer":
        use_llama_spacing(theirs := Tokenizer(models.BPE()), config)
        return text_rules(backend) == text_rules(theirs)
    return True


def add_tokens(backend: Tokenizer, numbered: Mapping[int, Json], stated: Json, update: bool) -> None:
    """Adds the `numbered` tokens, and has the tokens that the settings call special found in text.

    With `update`, a numbered entry also outranks the backend's own entry for that token.
    """
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number, entry in sorted(numbered.items()):
        if entry["content"] not in known or (update and len(entry) > 1):
            backend.add_tokens([AddedToken(**entry)])
        if (found := backend.token_to_id(entry["content"])) != number:
            raise UserError(f"its configuration gives {entry['content']!r} the id {number}, but its id is {found}")
    known |= {entry["content"] for entry in numbered.values()}
    # A padding or unknown token that the vocabulary lacks is common, and harmless, since no text is meant to hold one.
    unused = [stated.get("pad_token"), stated.get("unk_token")]
    harmless = {entry["content"] for entry in special_entries({"extra_special_tokens": unused})}
    for entry in special_entries(stated):
        token = entry["content"]
        if backend.token_to_id(token) is None and token not in harmless:
            raise UserError(
                f"its configuration has the special token {token!r}, which has no id. Remove it from there, or load "
                "the tokenizer in transformers and save it again, which gives it one"
            )
        if backend.token_to_id(token) is not None and token not in known:
            backend.add_tokens([AddedToken(**entry)])
            known.add(token)


def add_bos_and_eos(backend: Tokenizer, config: Json) -> None:
    """Stores `add_bos_token` and `add_eos_token` in the post-processor, where transformers 5 looks for them."""
    ends = {
        name: token
        for name in ("bos", "eos")
        if config.get(f"add_{name}_token") and (token := config.get(f"{name}_token"))
    }
    if ends:
        text = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ends]
        second = ["$B:1" if part == "$A" else f"{part}:1" for part in text]
        tokens = [{"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]} for name, token in ends.items()]
        backend.post_processor = processors.TemplateProcessing(text, [*text, *second], tokens)


def generic_settings(backend: Tokenizer) -> Json:
    """The settings with which transformers runs the backend's tokenizer.json unchanged."""
    state = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer is not None else {}
    # transformers 4 would turn the pre-tokenizer's option off.
    return {"tokenizer_class": GENERIC_CLASS} | ({"add_prefix_space": True} if state.get("add_prefix_space") else {})
