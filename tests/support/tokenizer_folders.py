"""A small tokenizer folder of each kind that people have, written without megalm."""

import argparse
import io
import json
from functools import cache
from pathlib import Path

import sentencepiece
import tokenizers

END = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
LINES = [*Path(argparse.__file__).read_text().splitlines()[:900], *["12345 and 2024, IT'S\n\n(done) </b>"] * 60]
# Texts whose ids transformers 4 and 5 agree on, for every kind of folder.
TEXTS = [
    "def parse(self):\n\treturn  12345",
    "a cafe\u0301, 日本語 👩‍💻 IT'S\n\n(done) ",
    f"one{END}two</s>three<s>four<|user|>five<|tool|>six",
    "\n",
]
SPACED_TEXTS = [" a leading space", "one</s> two <|user|> three  <|tool|>  four", "  "]


@cache
def _sentencepiece(kind="bpe", user_defined=(), plain=True):
    model = io.BytesIO()
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False} if plain else {}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        model_type=kind,
        vocab_size=500,
        byte_fallback=True,
        user_defined_symbols=list(user_defined),
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return model.getvalue()


@cache
def _byte_level():
    """Trained across word boundaries, so that the ids show which rule split the text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    special = [END, "<|padding|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(LINES, trainer)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return json.loads(backend.to_str())


def _json():
    return {"tokenizer.json": _byte_level()}


def _merges():
    model = _byte_level()["model"]
    return {"vocab.json": model["vocab"], "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, model["merges"])])}


def _config(kind=None, **settings):
    return {"tokenizer_config.json": ({"tokenizer_class": kind} if kind else {}) | settings}


def _llama(model=None, **settings):
    return {"tokenizer.model": model or _sentencepiece()} | _config("LlamaTokenizer", add_bos_token=True, **settings)


def _decoder(*tokens, **options):
    return {str(at): {"content": token, "special": True, "normalized": False} | options for at, token in tokens}


def _both(folder):
    import transformers

    _write(folder, _llama(legacy=False))
    backend = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    return {"tokenizer.json": backend.to_str(pretty=True), "special_tokens_map.json": {"eos_token": "</s>"}}


def _llama_2(folder):
    """Its tokens are objects, spelled differently in the two files, and its tokenizer.json has a normaliser."""
    backend = tokenizers.Tokenizer.from_str(_both(folder)["tokenizer.json"])
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokens = {name: {"content": token, "lstrip": False, "normalized": False} for name, token in named.items()}
    typed = {name: {"__type": "AddedToken"} | token for name, token in tokens.items()}
    return _llama(legacy=False, **typed) | {"tokenizer.json": backend.to_str(), "special_tokens_map.json": tokens}


def write_llama_2(folder):
    """Not one of KINDS, since transformers 4 and 5 give this folder different ids."""
    _write(folder, _llama_2(folder))


def _saved_by_transformers_5(folder):
    import transformers

    backend = tokenizers.Tokenizer.from_str(json.dumps(_byte_level()))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, eos_token=END, chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|user|>"]})
    tokenizer.save_pretrained(folder)
    return {}


ADDED = ((500, "<|user|>"), (501, "<|tool|>"))
OLDER_FILES = {
    "added_tokens.json": {"<|user|>": 500, "<|tool|>": 501},
    "special_tokens_map.json": {"eos_token": "<|user|>", "additional_special_tokens": ["<|user|>"]},
}
TEMPLATES = {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": f"tools\r\n{TEMPLATE}"}
# For each kind: the --arch of the model that it comes with, and a function from the folder to its files.
KINDS = {
    "json": ("llama", lambda _: _json() | _config("PreTrainedTokenizerFast", eos_token=END) | TEMPLATES),
    "json of 5": ("qwen3", _saved_by_transformers_5),
    "json and merges": ("gpt2", lambda _: _json() | _merges() | _config(model_max_length=1024)),
    "json prefix space": ("gpt2", lambda _: _json() | _config("GPT2Tokenizer", add_prefix_space=True)),
    "json stripping": (
        "llama",
        lambda _: (
            _json()
            | _config("PreTrainedTokenizerFast", eos_token=END, added_tokens_decoder=_decoder(*ADDED, lstrip=True))
        ),
    ),
    "gpt2 merges": ("gpt2", lambda _: _merges()),
    "gpt2 older files": ("gpt2", lambda _: _merges() | _config("GPT2Tokenizer") | OLDER_FILES),
    "neox merges": ("neox", lambda _: _merges() | _config("GPTNeoXTokenizer", pad_token="<|padding|>")),
    "qwen2 merges": (
        "qwen2",
        lambda _: _merges() | _config("Qwen2Tokenizer", bos_token=None, added_tokens_decoder=_decoder(*ADDED)),
    ),
    "qwen3 merges": ("qwen3", lambda _: _merges() | _config(eos_token=END)),
    "model": ("llama", lambda _: _llama(legacy=False)),
    "model legacy": ("llama", lambda _: _llama(legacy=True, added_tokens_decoder=_decoder(*ADDED))),
    "model no prefix": ("llama", lambda _: _llama(legacy=False, add_prefix_space=False)),
    "model older files": ("llama", lambda _: _llama(legacy=False) | OLDER_FILES),
    "model user pieces": ("llama", lambda _: _llama(_sentencepiece(user_defined=("<|user|>",)), legacy=False)),
    "mistral model": ("mistral", lambda _: _llama(legacy=False, added_tokens_decoder=_decoder(*ADDED))),
    "mistral model legacy": ("mistral", lambda _: _llama(legacy=True)),
    "both": ("llama", _both),
}
# SentencePiece models with no configuration, which megalm runs with their own library.
BARE_MODELS = {
    "bpe": lambda: _sentencepiece(user_defined=("<|user|>",)),
    "unigram": lambda: _sentencepiece("unigram", plain=False),
}


def _write(folder, files):
    for name, content in files.items():
        text = json.dumps(content, indent=1) if isinstance(content, dict) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)


def write_tokenizer(folder, kind):
    """Writes the tokenizer's files, and returns the --arch that goes with them."""
    arch, files = KINDS[kind]
    _write(folder, files(folder))
    return arch
