"""Caches the tokens of each distinct word, for tokenizers where that provably gives identical output.

The tokenizers library spends most of its time in pre-tokenization, which it repeats for every occurrence of a word.
"""

import json
import re
from array import array
from collections.abc import Sequence
from itertools import islice
from typing import Any

from megalm.tokenizer.backends import JsonTokenizer, Tokenizer

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_2 = LLAMA_3.replace("{1,3}", "")
# For each known pre-tokenizer, the white space that never follows a visible character within one regex match.
# None of these regexes looks behind, and each looks ahead only from white space, so splitting there changes no match.
CUTS = {
    ("GPT-2",): " \n",
    ("Digits", "GPT-2"): " \n",
    (LLAMA_3, "bytes"): " ",
    (QWEN_2, "bytes"): " ",
}
# No match of these regexes continues from a letter or digit into punctuation, so text is split there too.
LETTER = "[0-9A-Za-z]"
PUNCT = r"[!-/:-@\[-`{-~]"
CUT_INSIDE = re.compile(rf"\S\s|{LETTER}{PUNCT}")
MAX_WORDS = 1 << 16
MAX_WORD_LENGTH = 64
MAX_MISS_SHARE = 0.6  # With more of the text in uncached words, tokenizing whole documents is as fast.


class WordCache:
    """Encodes texts to token bytes. `typecode` is the `array` module's code for the token dtype."""

    def __init__(self, tokenizer: Tokenizer, typecode: str) -> None:
        self.tokenizer = tokenizer
        self.typecode = typecode
        self.word = word_pattern(tokenizer)
        added = tokenizer.backend.get_added_tokens_decoder().values() if isinstance(tokenizer, JsonTokenizer) else ()
        self.known: dict[str, bytes] = {}
        # A text is tokenized whole if splitting would cut one of its added tokens, such as <|endoftext|>.
        whole = [re.escape(token.content) for token in added if CUT_INSIDE.search(token.content)]
        self.whole = re.compile("|".join(whole) or r"\A(?!)")

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Each text's tokens, exactly as `encode_batch` gives them."""
        if self.word is None:
            return self._tokenize(texts)
        documents = [self._look_up([text] if self.whole.search(text) else self.word.findall(text)) for text in texts]
        new = list({word for _, misses in documents for word in misses.values()})
        if sum(map(len, new)) > MAX_MISS_SHARE * sum(map(len, texts)):
            return self._tokenize(texts)
        encoded: dict[str, bytes] = {}
        for start in range(0, len(new), 4096):  # In batches, because the library's result objects are large.
            encoded.update(zip(words := new[start : start + 4096], self._tokenize(words), strict=True))
        for found, misses in documents:
            for index, word in misses.items():
                found[index] = encoded[word]
        self.known.update((word, tokens) for word, tokens in encoded.items() if len(word) <= MAX_WORD_LENGTH)
        if len(self.known) > MAX_WORDS:  # Keep the oldest entries, which include the frequent words.
            self.known = dict(islice(self.known.items(), MAX_WORDS // 2))
        return [b"".join(found) for found, _ in documents]

    def _look_up(self, words: list[str]) -> tuple[list[Any], dict[int, str]]:
        """Each word's cached tokens or None, and the uncached words by index."""
        found = list(map(self.known.get, words))
        return found, {index: words[index] for index, tokens in enumerate(found) if tokens is None}

    def _tokenize(self, texts: Sequence[str]) -> list[bytes]:
        return [array(self.typecode, ids).tobytes() for ids in self.tokenizer.encode_batch(texts)]


def word_pattern(tokenizer: Tokenizer) -> re.Pattern[str] | None:
    """A regex that splits text into words that can be tokenized independently, or None if none is known."""
    if not isinstance(tokenizer, JsonTokenizer) or tokenizer.backend.pre_tokenizer is None:
        return None
    backend = tokenizer.backend
    if backend.normalizer is not None and _settings(backend.normalizer)["type"] != "NFC":
        return None
    for token in backend.get_added_tokens_decoder().values():
        # Normalisation can turn other text into an added token, which a search of the raw text would miss.
        hidden = token.normalized and backend.normalizer is not None and CUT_INSIDE.search(token.content)
        if hidden or token.rstrip or token.single_word:
            return None
    steps = _settings(backend.pre_tokenizer)
    cuts = CUTS.get(tuple(map(_step_name, steps.get("pretokenizers", [steps]))))
    # Python's white space is a superset of the library's, so \S matches only what both take as visible.
    return re.compile(rf"\s*+(?:{PUNCT}*+{LETTER}++(?={PUNCT})|\S+(?:[^\S{cuts}]\s*\S*)*+)|\s+") if cuts else None


def _settings(component: Any) -> dict[str, Any]:
    return json.loads(component.__getstate__())


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "GPT-2" if step["use_regex"] else "bytes"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex", "")
    return step["type"]
