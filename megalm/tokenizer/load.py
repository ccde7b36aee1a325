"""Opens the tokenizer that flags or a folder name."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from megalm.config.settings import TokenizerFlags
from megalm.errors import UserError
from megalm.hub import resolve_folder
from megalm.tokenizer.backends import JsonTokenizer, SentencePieceTokenizer, Tokenizer
from megalm.tokenizer.files import (
    DEFAULT_TOKENS,
    END_OF_TEXT,
    SENTENCEPIECE_CLASS,
    SENTENCEPIECE_FILES,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    TOKENIZER_JSON,
    Files,
    Json,
    json_in,
    read_files,
    settings_in,
    stated_settings,
    with_ordinary_tokens_apart,
    without_settings,
)

HUB_FILES = ("config.json", *TOKENIZER_FILES, f"{TEMPLATE_FOLDER}/*.jinja")
# The class that transformers chooses by config.json's `model_type`, for a folder that names none.
MODEL_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
RESAVE = "Load the tokenizer in transformers and save it again, which writes a tokenizer.json"
SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer", "SPMTokenizer")


def load_tokenizer(flags: TokenizerFlags, trained_with: Sequence[Files] = ()) -> Tokenizer | None:
    """The tokenizer that the flags name, or None if they name none.

    `trained_with` are the tokenizer files stored with the data or the model. If the sentencepiece library made
    their ids, it also runs a named folder that has the same SentencePiece model and no tokenizer.json.
    """
    if not flags.given:
        return None
    models = [
        files["tokenizer.model"]
        for files in trained_with
        if "tokenizer.model" in files and json_in(files, TOKENIZER_CONFIG).get("tokenizer_class") == SENTENCEPIECE_CLASS
    ]
    tokenizer = _from_flags(flags, models)
    if flags.tokenizer_type == "HFTokenizer" and tokenizer.eod is None:  # GPT-NeoX hard-codes this type's EOS token.
        tokenizer.config["eos_token"] = END_OF_TEXT
    if flags.eod_token is not None:
        tokenizer.end_documents_with(flags.eod_token)
    return tokenizer


def tokenizer_in(folder: Path) -> Tokenizer | None:
    """The tokenizer of a Hugging Face or checkpoint folder, or None if it has no tokenizer files."""
    for name in (TOKENIZER_JSON, *SENTENCEPIECE_FILES):
        if (folder / name).is_file():
            return _from_file(folder / name, whole_folder=True)
    if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        configured = (folder / TOKENIZER_CONFIG).is_file() or (folder / "config.json").is_file()
        return _from_merges(folder / "vocab.json", folder / "merges.txt", folder if configured else None)
    return None


def tokenizer_from(files: Files) -> Tokenizer | None:
    """The tokenizer that a checkpoint with these files has."""
    with tempfile.TemporaryDirectory(prefix="megalm-tokenizer-") as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        return tokenizer_in(Path(folder))


def _from_flags(flags: TokenizerFlags, sentencepiece_models: list[bytes]) -> Tokenizer:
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
        path = resolve_folder(name, list(HUB_FILES))
    if kind == "GPT2BPETokenizer":
        if not path.is_dir():
            raise UserError("a GPT2BPETokenizer needs --vocab-file and --merge-file. Or leave out --tokenizer-type.")
        return _from_merges(path / "vocab.json", path / "merges.txt", None)
    if model := next((path / file for file in SENTENCEPIECE_FILES if (path / file).is_file()), None):
        with _reading(model):
            as_trained = not (path / TOKENIZER_JSON).is_file() and model.read_bytes() in sentencepiece_models
        path = model if as_trained or kind in SENTENCEPIECE_TYPES else path
    tokenizer = tokenizer_in(path) if path.is_dir() else _from_file(path)
    if tokenizer is None:
        raise UserError(f"{name} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt.")
    if kind in SENTENCEPIECE_TYPES and not isinstance(tokenizer, SentencePieceTokenizer):
        raise UserError(f"{name} is no SentencePiece model, which {kind} needs. Leave out --tokenizer-type.")
    return tokenizer


class Context(NamedTuple):
    """What the folder around a vocabulary file says about the tokenizer."""

    files: Files
    config: Json
    model: Json  # The model's config.json.
    kind: str  # transformers' class without its "Fast", or "" if the folder does not tell.


def _context(folder: Path | None) -> Context:
    files = read_files(folder) if folder else {}
    path = folder and folder / "config.json"
    model = json_in({"config.json": path.read_bytes()}, "config.json") if path and path.is_file() else {}
    config = settings_in(files)
    kind = (
        config.get("tokenizer_class") or model.get("tokenizer_class") or MODEL_CLASSES.get(model.get("model_type", ""))
    )
    return Context(files, config, model, (kind or "").removesuffix("Fast"))


def _from_file(path: Path, whole_folder: bool = False) -> Tokenizer:
    """Opens one tokenizer file. Without `whole_folder`, a SentencePiece model is run by its own library."""
    with _reading(path):
        content = path.read_bytes()
        # The configuration files in the folder apply only to a file that has its usual Hugging Face name.
        context = _context(path.parent if path.name in TOKENIZER_FILES else None)
        if content.startswith(b"version https://git-lfs"):
            raise UserError("it is a Git LFS pointer; run `git lfs pull`")
        text = content.decode(json.detect_encoding(content), "replace")
        if text.lstrip().startswith("{"):
            return _from_json(text, context)
        llama = context.kind == "LlamaTokenizer" or (
            not context.kind and ("legacy" in context.config or context.model.get("model_type") in ("llama", "mistral"))
        )
        if llama and whole_folder:
            return _from_llama_model(content, context)
        if whole_folder and context.kind not in ("", SENTENCEPIECE_CLASS):
            raise UserError(
                f"its folder has no tokenizer.json, and megalm does not know the rules of a {context.kind}. {RESAVE}; "
                f"or give --tokenizer-model {path} for the ids of the SentencePiece model alone"
            )
        return _with_model_tokens(SentencePieceTokenizer(content, context.config), context.model)


def _from_json(text: str, context: Context) -> Tokenizer:
    if not isinstance(json.loads(text).get("model"), dict):
        raise UserError("it is no tokenizer.json; a GPT-2 vocabulary goes in --vocab-file, with --merge-file")
    from megalm.tokenizer import convert

    backend = convert.Tokenizer.from_str(text)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    context = context._replace(files=with_ordinary_tokens_apart(context.files, added))
    saved_rules = convert.text_rules(backend)
    convert.apply_prefix_space(backend, context.kind, context.config, "tokenizer.model" in context.files)
    if convert.text_rules(backend) != saved_rules and not convert.survives_class(backend, context.kind, context.config):
        text = backend.to_str()  # The generic class, which takes the other's place, goes by tokenizer.json alone.
    return _finish(backend, context, text)


def _from_llama_model(model: bytes, context: Context) -> Tokenizer:
    from megalm.tokenizer import convert

    # transformers 5 has no LlamaTokenizer for Mistral, nor for a folder that does not ask for one by name.
    generic = not context.kind or context.model.get("model_type") == "mistral"
    llama = not generic or context.config.get("add_prefix_space") is not None
    backend = convert.from_sentencepiece(model, context.config, llama)
    backend.add_special_tokens(convert.control_pieces(model))
    return _finish(backend, context, defaults=DEFAULT_TOKENS["LlamaTokenizer"])


def _from_merges(vocab_file: Path, merge_file: Path, folder: Path | None) -> Tokenizer:
    from megalm.tokenizer import convert

    with _reading(vocab_file):
        vocabulary = json.loads(vocab_file.read_bytes())
        if not isinstance(vocabulary, dict) or not all(type(number) is int for number in vocabulary.values()):
            raise UserError("it does not map tokens to ids; a tokenizer.json goes in --tokenizer-model")
        context = _context(folder)
        if folder is None:  # Megatron encodes <|endoftext|> in a document as plain text, and Hugging Face as one token.
            context.config["split_special_tokens"] = True
        kind = context.kind or "GPT2Tokenizer"
        if kind not in convert.BYTE_LEVEL_CLASSES:
            raise UserError(
                f"its folder has no tokenizer.json, and megalm does not know how a {kind} splits text. {RESAVE}; or "
                "give --tokenizer-type GPT2BPETokenizer for GPT-2's rules"
            )
    with _reading(merge_file):
        backend = convert.from_merges(vocabulary, list(_merges(merge_file)), kind, context.config)
        return _finish(backend, context, defaults=DEFAULT_TOKENS[kind])


def _finish(backend: Any, context: Context, text: str | None = None, defaults: Json | None = None) -> Tokenizer:
    """Applies the folder's added and special tokens. `text` is the tokenizer.json that `backend` was read from."""
    from megalm.tokenizer import convert

    files, config, model, kind = context
    defaults = defaults or DEFAULT_TOKENS.get(kind, {})
    numbered = {entry["content"] for entry in config["added_tokens_decoder"].values()}
    defaults = {
        name: token for name, token in defaults.items() if token in numbered or backend.token_to_id(token) is not None
    }
    stated = stated_settings(files)
    convert.add_tokens(backend, config["added_tokens_decoder"], defaults | stated, "added_tokens_decoder" in stated)
    known = kind in DEFAULT_TOKENS
    survives = convert.survives_class(backend, kind, config)
    # `files` then names the generic class. The code that `auto_map` points to is neither run nor copied.
    if not survives or ("auto_map" in config and not known):
        files = without_settings(files, "tokenizer_class")
        if kind == "LlamaTokenizer" and "padding_side" not in config:  # Batched generation needs this class's default.
            config = config | {"padding_side": "left"}
    files = without_settings(files, "auto_map")
    kept_class = kind if known and survives else None
    # The defaults of a class that the folder names outrank config.json's token ids, and those of any other do not.
    named = defaults | config if config.get("tokenizer_class") else config
    tokenizer = JsonTokenizer(backend, named | {"tokenizer_class": kept_class})
    tokenizer.config = defaults | _with_model_tokens(tokenizer, model).config
    if text is None:
        convert.add_bos_and_eos(backend, tokenizer.config)
    # A tokenizer.json with no class or model beside it is not yet a transformers tokenizer, and is written afresh.
    if kind or model or files.keys() - {TOKENIZER_JSON, TOKENIZER_CONFIG}:
        tokenizer.stored = files | {TOKENIZER_JSON: (text or backend.to_str()).encode()}
    return tokenizer


def _merges(path: Path) -> Iterator[tuple[str, str]]:
    content = path.read_bytes()
    for number, line in enumerate(content.decode(json.detect_encoding(content)).split("\n"), 1):
        parts = [] if line.startswith("#version") else line.split()
        if len(parts) == 2:
            yield parts[0], parts[1]
        elif parts:
            raise UserError(f"line {number} is not two tokens with a space between them")


def _with_model_tokens(tokenizer: Tokenizer, model: Json) -> Tokenizer:
    """Some folders, GPT-2's among them, name their BOS and EOS tokens only in `model`, the model's config.json."""
    for name in ("bos_token", "eos_token"):
        number = model.get(f"{name}_id")
        if name not in tokenizer.config and type(number) is int:
            tokenizer.config[name] = tokenizer.token(number)
    return tokenizer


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
