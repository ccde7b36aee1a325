"""Opens the tokenizer that flags or a folder name."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megalm.config.settings import TokenizerFlags
from megalm.errors import UserError
from megalm.hub import resolve_folder
from megalm.tokenizer.backends import NAMED_TOKENS, JsonTokenizer, SentencePieceTokenizer, Tokenizer

END_OF_TEXT = "<|endoftext|>"
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model")
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
TOKENIZER_FILES = ("tokenizer.json", *SENTENCEPIECE_FILES, "vocab.json", "merges.txt", *SETTINGS_FILES)
ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer", "SPMTokenizer")


def load_tokenizer(flags: TokenizerFlags) -> Tokenizer | None:
    """None if the flags name no tokenizer."""
    if not flags.given:
        return None
    tokenizer = _from_flags(flags)
    if flags.tokenizer_type == "HFTokenizer" and tokenizer.eod is None:  # GPT-NeoX hard-codes this type's EOS token.
        tokenizer.config["eos_token"] = END_OF_TEXT
    if flags.eod_token is not None:
        tokenizer.end_documents_with(flags.eod_token)
    return tokenizer


def tokenizer_in(folder: Path) -> Tokenizer | None:
    """The tokenizer of a Hugging Face or checkpoint folder, or None if it has no tokenizer files."""
    for name in ("tokenizer.json", *SENTENCEPIECE_FILES):
        if (folder / name).is_file():
            return _from_file(folder / name)
    if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        configured = (folder / "tokenizer_config.json").is_file()
        return _from_merges(folder / "vocab.json", folder / "merges.txt", folder if configured else None)
    return None


def _from_flags(flags: TokenizerFlags) -> Tokenizer:
    kind = flags.tokenizer_type
    if flags.tokenizer_model and (flags.vocab_file or flags.merge_file):
        raise UserError("--tokenizer-model and --vocab-file/--merge-file name two tokenizers. Keep one.")
    if flags.merge_file or (kind == "GPT2BPETokenizer" and not flags.tokenizer_model):
        if not (flags.vocab_file and flags.merge_file):
            raise UserError("a GPT2BPETokenizer needs both --vocab-file and --merge-file.")
        if kind not in (None, "GPT2BPETokenizer"):
            raise UserError(f"--tokenizer-type {kind} takes --tokenizer-model. For --merge-file, use GPT2BPETokenizer.")
        return _from_merges(Path(flags.vocab_file).expanduser(), Path(flags.merge_file).expanduser(), None)
    name = flags.tokenizer_model or flags.vocab_file  # GPT-NeoX gives every tokenizer file as --vocab-file.
    if not name:
        raise UserError(f"--tokenizer-type {kind} needs --tokenizer-model.")
    path = Path(name).expanduser()
    if not path.exists():
        if flags.vocab_file or path.suffix.lower() in (".json", ".model"):
            raise UserError(f"the tokenizer file {name} does not exist.")
        path = resolve_folder(name, [*TOKENIZER_FILES, "config.json"])
    if kind == "GPT2BPETokenizer":
        if not path.is_dir():
            raise UserError("a GPT2BPETokenizer needs --vocab-file and --merge-file. Or leave out --tokenizer-type.")
        return _from_merges(path / "vocab.json", path / "merges.txt", None)
    if kind in SENTENCEPIECE_TYPES and path.is_dir():
        path = next((path / model for model in SENTENCEPIECE_FILES if (path / model).is_file()), path)
    tokenizer = tokenizer_in(path) if path.is_dir() else _from_file(path)
    if tokenizer is None:
        raise UserError(f"{name} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt.")
    if kind in SENTENCEPIECE_TYPES and not isinstance(tokenizer, SentencePieceTokenizer):
        raise UserError(f"{name} is no SentencePiece model, which {kind} needs. Leave out --tokenizer-type.")
    return tokenizer


def _from_file(path: Path) -> Tokenizer:
    # The configuration files in the folder apply only to a file that has its usual Hugging Face name.
    folder = path.parent if path.name in TOKENIZER_FILES else None
    with _reading(path):
        content = path.read_bytes()
        config = _settings(folder)
        if content.startswith(b"version https://git-lfs"):
            raise UserError("it is a Git LFS pointer; run `git lfs pull`")
        text = content.decode(json.detect_encoding(content), "replace")
        if not text.lstrip().startswith("{"):
            return _with_model_tokens(SentencePieceTokenizer(content, config), folder)
        if not isinstance(json.loads(text).get("model"), dict):
            raise UserError("it is no tokenizer.json; a GPT-2 vocabulary goes in --vocab-file, with --merge-file")
        import tokenizers

        return _with_model_tokens(JsonTokenizer(tokenizers.Tokenizer.from_str(text), config), folder)


def _from_merges(vocab_file: Path, merge_file: Path, folder: Path | None) -> Tokenizer:
    import tokenizers

    with _reading(vocab_file):
        vocabulary = json.loads(vocab_file.read_bytes())
        if not isinstance(vocabulary, dict) or not all(type(number) is int for number in vocabulary.values()):
            raise UserError("it does not map tokens to ids; a tokenizer.json goes in --tokenizer-model")
        # Megatron's tokenizer encodes <|endoftext|> in a document as plain text, and Hugging Face's as one token.
        config = _settings(folder) if folder else {"split_special_tokens": True}
    with _reading(merge_file):
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(_merges(merge_file))))
        prefix_space = bool(config.get("add_prefix_space"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        backend.decoder = tokenizers.decoders.ByteLevel()
        if END_OF_TEXT in vocabulary:
            backend.add_special_tokens([END_OF_TEXT])
            config = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT} | config
        return _with_model_tokens(JsonTokenizer(backend, config), folder)


def _merges(path: Path) -> Iterator[tuple[str, str]]:
    content = path.read_bytes()
    for number, line in enumerate(content.decode(json.detect_encoding(content)).split("\n"), 1):
        parts = [] if line.startswith("#version") else line.split()
        if len(parts) == 2:
            yield parts[0], parts[1]
        elif parts:
            raise UserError(f"line {number} is not two tokens with a space between them")


def _settings(folder: Path | None) -> dict[str, Any]:
    """tokenizer_config.json, merged with the files that other versions of transformers keep beside it."""
    if folder is None:
        return {}
    config = _json_in(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # In transformers' older format, the next two files take precedence.
        config |= _json_in(folder, "special_tokens_map.json")
        added = _json_in(folder, "added_tokens.json")
        config["added_tokens_decoder"] = {number: {"content": token} for token, number in added.items()}
    config["added_tokens_decoder"] = {
        int(number): {name: entry[name] for name in ADDED_TOKEN_FIELDS if name in entry}
        for number, entry in config["added_tokens_decoder"].items()
    }
    if (folder / "chat_template.jinja").is_file():
        config["chat_template"] = (folder / "chat_template.jinja").read_text("utf-8-sig")
    return config | {name: config[name]["content"] for name in NAMED_TOKENS if isinstance(config.get(name), Mapping)}


def _with_model_tokens(tokenizer: Tokenizer, folder: Path | None) -> Tokenizer:
    """Some folders, GPT-2's among them, name their BOS and EOS tokens only in the model's config.json."""
    for name in ("bos_token", "eos_token"):
        if folder and name not in tokenizer.config:
            number = _json_in(folder, "config.json").get(f"{name}_id")
            tokenizer.config[name] = tokenizer.token(number) if type(number) is int else None
    return tokenizer


def _json_in(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).is_file():
        return {}
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / name} is not a JSON object ({error})") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises plain Exception.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        if isinstance(error, RuntimeError):  # sentencepiece's message only points into its own source.
            cause = "it is neither a tokenizer.json nor a SentencePiece model"
        raise UserError(f"cannot read the tokenizer file {path}: {cause.rstrip('.')}.") from None
