"""The files of a Hugging Face tokenizer, as bytes by name: reading their settings, and patching them."""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from megalm.errors import UserError

Files = dict[str, bytes]
Json = dict[str, Any]

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
# Checkpoints have no subfolders, so they and `Files` call a template in that folder by this prefix and its file name.
TEMPLATE_PREFIX = f"{TEMPLATE_FOLDER}."
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model")
VOCABULARY_FILES = (TOKENIZER_JSON, *SENTENCEPIECE_FILES, "vocab.json", "merges.txt")
TOKENIZER_FILES = (*VOCABULARY_FILES, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, TEMPLATE)

GENERIC_CLASS = "PreTrainedTokenizerFast"  # transformers' class that runs a tokenizer.json as it was saved.
SENTENCEPIECE_CLASS = "SentencePieceBackend"  # transformers 5's class that runs the sentencepiece library.
MODEL_INPUTS = ["input_ids", "attention_mask"]
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
END_OF_TEXT = "<|endoftext|>"
# The named tokens of the classes whose rules megalm knows, where the settings name none.
DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "GPTNeoXTokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
# A key of megalm's own in tokenizer_config.json, for BOS and EOS tokens that are ordinary pieces of text. Under the
# usual keys, transformers would start to split text around them.
ORDINARY_TOKENS = "megalm_ordinary_tokens"


def read_files(folder: Path) -> Files:
    """All the tokenizer files that a folder has."""
    paths = {name: folder / name for name in TOKENIZER_FILES}
    paths |= {path.name: path for path in sorted(folder.glob(f"{TEMPLATE_PREFIX}*.jinja"))}
    paths |= {TEMPLATE_PREFIX + path.name: path for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def json_in(files: Mapping[str, bytes], name: str) -> Json:
    """The entries of a JSON file; none if the file is absent."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{name} is not a JSON object ({error})") from None


def json_bytes(entries: Mapping[str, Any]) -> bytes:
    return (json.dumps(entries, indent=2) + "\n").encode()


def with_entries(files: Files, name: str, entries: Json) -> Files:
    """The files, with these entries as the JSON file `name`. A file that already has them keeps its bytes."""
    unchanged = name in files and json.detect_encoding(files[name]) == "utf-8" and json_in(files, name) == entries
    return files if unchanged else files | {name: json_bytes(entries)}


def with_settings(files: Files, settings: Json) -> Files:
    """The files with these settings in tokenizer_config.json, and in special_tokens_map.json, which may outrank it."""
    if "chat_template" in settings:  # It replaces all the templates, and goes where the default one was.
        had_file = TEMPLATE in files
        files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
        if had_file and isinstance(settings["chat_template"], str):
            files = without_settings(files, "chat_template") | {TEMPLATE: settings["chat_template"].encode()}
            settings = {name: value for name, value in settings.items() if name != "chat_template"}
    files = with_entries(files, TOKENIZER_CONFIG, json_in(files, TOKENIZER_CONFIG) | settings)
    if SPECIAL_TOKENS_MAP not in files:
        return files
    tokens = json_in(files, SPECIAL_TOKENS_MAP)
    patched = {name: settings.get(name, token) for name, token in tokens.items() if settings.get(name, token)}
    return with_entries(files, SPECIAL_TOKENS_MAP, patched) if settings.keys() & tokens.keys() else files


def without_settings(files: Files, *names: str) -> Files:
    entries = json_in(files, TOKENIZER_CONFIG)
    kept = {name: value for name, value in entries.items() if name not in names}
    return files if kept == entries else with_entries(files, TOKENIZER_CONFIG, kept)


def with_ordinary_tokens_apart(files: Files, added: Container[str]) -> Files:
    """Upgrades the two files of megalm's first format, in which a named token that is not `added` splits no text."""
    config = json_in(files, TOKENIZER_CONFIG)
    first_format = (
        files.keys() == {TOKENIZER_JSON, TOKENIZER_CONFIG}
        and config.get("tokenizer_class") == GENERIC_CLASS
        and {"bos_token", "eos_token"} <= config.keys()
        and not config.keys() & {"added_tokens_decoder", "model_input_names", ORDINARY_TOKENS}
        and files[TOKENIZER_CONFIG] == json_bytes(dict(sorted(config.items())))
    )
    named = {name: token for name in NAMED_TOKENS if isinstance(token := config.get(name), str)}
    ordinary = {name: token for name, token in named.items() if token not in added}
    if not first_format or not ordinary or config.get("split_special_tokens"):
        return files
    return with_settings(without_settings(files, *ordinary), {ORDINARY_TOKENS: ordinary})


def stated_settings(files: Files) -> Json:
    """tokenizer_config.json. In transformers' older format, special_tokens_map.json outranks it."""
    config = json_in(files, TOKENIZER_CONFIG)
    return config if "added_tokens_decoder" in config else config | json_in(files, SPECIAL_TOKENS_MAP)


def settings_in(files: Files) -> Json:
    """The settings in all the files, under tokenizer_config.json's keys, with each named token as plain text."""
    config = stated_settings(files)
    special = {entry["content"] for entry in special_entries(config)}
    older = {
        number: {"content": token, "special": token in special, "normalized": token not in special}
        for token, number in json_in(files, ADDED_TOKENS).items()
    }
    config["added_tokens_decoder"] = {
        int(number): {name: entry[name] for name in ADDED_TOKEN_FIELDS if name in entry}
        for number, entry in config.get("added_tokens_decoder", older).items()
    }
    templates = {name: content for name, content in files.items() if name.endswith(".jinja")}
    named = [
        {
            "name": "default" if name == TEMPLATE else name.removeprefix(TEMPLATE_PREFIX).removesuffix(".jinja"),
            "template": content.decode(json.detect_encoding(content)).replace("\r\n", "\n"),
        }
        for name, content in templates.items()
    ]
    if named:
        config["chat_template"] = named[0]["template"] if list(templates) == [TEMPLATE] else named
    config |= {name: _plain(config[name]) for name in NAMED_TOKENS if name in config}
    return config | config.get(ORDINARY_TOKENS, {})


def _plain(setting: Any) -> Any:
    """A setting with each token as text. tokenizer_config.json cannot take special_tokens_map.json's token objects."""
    if isinstance(setting, list):
        return [_plain(entry) for entry in setting]
    return setting.get("content", setting) if isinstance(setting, Mapping) else setting


def special_entries(stated: Mapping[str, Any]) -> list[Json]:
    """The tokens that the settings name or list as special, each as the arguments of a `tokenizers.AddedToken`."""
    tokens = [token for name, token in stated.items() if name.endswith("_token") and isinstance(token, str | Mapping)]
    for listed in (stated.get(name) or [] for name in TOKEN_LISTS):
        tokens += listed.values() if isinstance(listed, Mapping) else listed
    entries = [{"content": token} if isinstance(token, str) else token for token in tokens if token]
    return [
        {name: entry[name] for name in ADDED_TOKEN_FIELDS if name in entry} | {"special": True} for entry in entries
    ]


def with_added_tokens(files: Files, added: list[Json]) -> Files:
    """The files with `added`, in tokenizer.json's form, as the added tokens in each place that lists them."""
    decoder = {str(entry["id"]): {name: entry[name] for name in ADDED_TOKEN_FIELDS} for entry in added}
    # With `added_tokens_decoder`, transformers stops reading special_tokens_map.json, so its entries move over too.
    config = json_in(files, TOKENIZER_CONFIG)
    stated = {name: _plain(value) for name, value in stated_settings(files).items()}
    moved = {name: value for name, value in stated.items() if value != _plain(config.get(name))}
    files = with_entries(files, TOKENIZER_CONFIG, config | moved | {"added_tokens_decoder": decoder})
    description = json_in(files, TOKENIZER_JSON)
    files = files | {TOKENIZER_JSON: json.dumps(description | {"added_tokens": added}, ensure_ascii=False).encode()}
    if ADDED_TOKENS not in files:
        return files
    new = {entry["content"]: entry["id"] for entry in added if entry["id"] >= len(description["model"]["vocab"])}
    return with_entries(files, ADDED_TOKENS, json_in(files, ADDED_TOKENS) | new)
