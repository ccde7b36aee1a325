"""Prepares a tokenizer's files for an export, so that transformers 4 and 5 both load them."""

import json
import sys
from pathlib import Path

from megalm.errors import UserError
from megalm.tokenizer.backends import JsonTokenizer, SentencePieceTokenizer
from megalm.tokenizer.files import (
    DEFAULT_TOKENS,
    GENERIC_CLASS,
    MODEL_INPUTS,
    QWEN2_PATTERN,
    TEMPLATE_FOLDER,
    TEMPLATE_PREFIX,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCABULARY_FILES,
    Files,
    json_in,
    stated_settings,
    with_settings,
    without_settings,
)
from megalm.tokenizer.load import tokenizer_in

# Beside a model of these families, transformers 5 uses its generic class, whichever class the tokenizer's files name.
GENERIC_CLASS_ARCHS = ("mistral", "mixtral", "olmo2", "olmo3", "phi3")


def exported_files(files: Files, folder: Path, arch: str, trained_with_bos: bool) -> Files:
    """The `files` of the tokenizer in `folder`, by their paths in an export. Most tokenizers need no change."""
    if TOKENIZER_JSON not in files and files.keys() & VOCABULARY_FILES:
        try:
            tokenizer = tokenizer_in(folder)
            if trained_with_bos and isinstance(tokenizer, SentencePieceTokenizer):
                tokenizer.config.setdefault("add_bos_token", True)  # The model's file has no such setting.
            files = files | (tokenizer.json_files() if tokenizer else {})
        except UserError as error:
            print(f"warning: the export has no {TOKENIZER_JSON}, which transformers 4 needs: {error}", file=sys.stderr)
    if TOKENIZER_JSON in files and TOKENIZER_CONFIG in files:
        files = _for_transformers_4(files)
        if arch in GENERIC_CLASS_ARCHS:
            files = _for_generic_class(files, folder)
    return {name.replace(TEMPLATE_PREFIX, f"{TEMPLATE_FOLDER}/", 1): content for name, content in files.items()}


def _for_generic_class(files: Files, folder: Path) -> Files:
    """Writes out what the named class would supply: its default tokens, and its rule for a leading space."""
    stated = stated_settings(files)
    kind = str(stated.get("tokenizer_class")).removesuffix("Fast")
    tokenizer = tokenizer_in(folder) if kind in DEFAULT_TOKENS else None
    if not isinstance(tokenizer, JsonTokenizer):
        return files
    from megalm.tokenizer import convert

    saved = convert.Tokenizer.from_str(json.dumps(json_in(files, TOKENIZER_JSON)))
    if convert.text_rules(saved) != convert.text_rules(tokenizer.backend):
        files = files | {TOKENIZER_JSON: tokenizer.backend.to_str().encode()}
    implied = [name for name in DEFAULT_TOKENS[kind] if name not in stated]
    return with_settings(files, {name: tokenizer.config[name] for name in implied if name in tokenizer.config})


def _for_transformers_4(files: Files) -> Files:
    """Respells what transformers 5 saves and 4 cannot read. Version 5 reads both spellings."""
    config = json_in(files, TOKENIZER_CONFIG)
    kind = config.get("tokenizer_class")
    if isinstance(extra := config.get("extra_special_tokens"), list):
        listed = [*(config.get("additional_special_tokens") or []), *extra]
        files = with_settings(without_settings(files, "extra_special_tokens"), {"additional_special_tokens": listed})
    # With `add_prefix_space`, version 4 rebuilds a Llama tokenizer from its tokenizer.model.
    llama = str(kind).startswith("LlamaTokenizer")
    lacks_model = llama and config.get("add_prefix_space") is not None and "tokenizer.model" not in files
    if lacks_model or kind in (GENERIC_CLASS, "TokenizersBackend") or "auto_map" in config:
        # Version 4's generic class returns token_type_ids by default, which GPT-2 embeds and other models refuse.
        inputs = config.get("model_input_names") or MODEL_INPUTS
        generic = {"tokenizer_class": GENERIC_CLASS, "model_input_names": inputs}
        files = with_settings(without_settings(files, "auto_map"), generic)
    return files


def export_warnings(files: Files, arch: str) -> list[str]:
    """Lines for the user, if transformers will not run this tokenizer beside a model of this family."""
    if arch != "qwen2" or not files.keys() & VOCABULARY_FILES:
        return []
    kind = str(json_in(files, TOKENIZER_CONFIG).get("tokenizer_class"))
    if kind.startswith("Qwen2Tokenizer") or json.dumps(QWEN2_PATTERN).encode() in files.get(TOKENIZER_JSON, b""):
        return []
    return [
        "warning: transformers 5's AutoTokenizer applies Qwen2's rules to any qwen2 model's tokenizer, and would give "
        f"other ids than this one. Load the export's tokenizer with {GENERIC_CLASS}, or train another --arch."
    ]
