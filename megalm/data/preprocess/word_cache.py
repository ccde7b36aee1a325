"""Tokenizes each distinct word once, for the tokenizers whose result provably does not change by that.

The tokenizers library spends most of its time cutting text into words, which it does afresh for every occurrence.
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
# For each known pre-tokenizer, the characters that no match of its pattern runs on to from a visible character.
# None of these patterns looks behind, and each looks ahead only from white space, so a cut there changes no match.
CUTS = {
    ("GPT-2",): " \n",
    ("Digits", "GPT-2"): " \n",
    (LLAMA_3, "bytes"): " ",
    (QWEN_2, "bytes"): " ",
}
# Nor does any match run on from a letter or digit to a punctuation mark.
LETTER, MARK = "[0-9A-Za-z]", r"[!-/:-@\[-`{-~]"
CUT_INSIDE = re.compile(rf"\S\s|{LETTER}{MARK}")
MOST_WORDS, LONGEST_WORD = 1 << 16, 64
WORTHWHILE = 0.6  # With a larger share of the text in new words, whole documents are as quick.


class WordCache:
    """`typecode` is the `array` module's, for the type that tokens are stored in."""

    def __init__(self, tokenizer: Tokenizer, typecode: str) -> None:
        self.tokenizer, self.typecode = tokenizer, typecode
        self.word = word_pattern(tokenizer)
        self.known: dict[str, bytes] = {}
        # A text is left whole if it holds an added token that would be cut, such as <|endoftext|>.
        uncut = [re.escape(token.content) for token in _added(tokenizer) if CUT_INSIDE.search(token.content)]
        self.uncut = re.compile("|".join(uncut) or r"\A(?!)")

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Each text's tokens, exactly as `encode_batch` gives them."""
        if self.word is None:
            return self._direct(texts)
        documents = [self._look_up([text] if self.uncut.search(text) else self.word.findall(text)) for text in texts]
        new = list({word for _, gaps in documents for word in gaps.values()})
        if sum(map(len, new)) > WORTHWHILE * sum(map(len, texts)):
            return self._direct(texts)
        fresh: dict[str, bytes] = {}
        for start in range(0, len(new), 4096):  # The library needs far more memory for a word than is kept here.
            fresh.update(zip(words := new[start : start + 4096], self._direct(words), strict=True))
        for found, gaps in documents:
            for place, word in gaps.items():
                found[place] = fresh[word]
        self.known.update((word, tokens) for word, tokens in fresh.items() if len(word) <= LONGEST_WORD)
        if len(self.known) > MOST_WORDS:  # The words that came first stay, since the common ones are among them.
            self.known = dict(islice(self.known.items(), MOST_WORDS // 2))
        return [b"".join(found) for found, _ in documents]

    def _look_up(self, words: list[str]) -> tuple[list[Any], dict[int, str]]:
        """The known words' tokens, and the other words by their places."""
        found = list(map(self.known.get, words))
        return found, {place: words[place] for place, tokens in enumerate(found) if tokens is None}

    def _direct(self, texts: Sequence[str]) -> list[bytes]:
        return [array(self.typecode, ids).tobytes() for ids in self.tokenizer.encode_batch(texts)]


def word_pattern(tokenizer: Tokenizer) -> re.Pattern[str] | None:
    """What cuts text into parts that tokenize the same alone as together, if such cuts are known."""
    if not isinstance(tokenizer, JsonTokenizer) or tokenizer.backend.pre_tokenizer is None:
        return None
    backend = tokenizer.backend
    if backend.normalizer is not None and _settings(backend.normalizer)["type"] != "NFC":
        return None
    for token in _added(tokenizer):
        # Normalising can turn other text into the token, and a search of the text would miss that.
        hidden = token.normalized and backend.normalizer is not None and CUT_INSIDE.search(token.content)
        if hidden or token.rstrip or token.single_word:
            return None
    steps = _settings(backend.pre_tokenizer)
    cuts = CUTS.get(tuple(map(_step_name, steps.get("pretokenizers", [steps]))))
    # Python's white space is a superset of the library's, so \S is visible to both.
    return re.compile(rf"\s*+(?:{MARK}*+{LETTER}++(?={MARK})|\S+(?:[^\S{cuts}]\s*\S*)*+)|\s+") if cuts else None


def _added(tokenizer: Tokenizer) -> list[Any]:
    return list(tokenizer.backend.get_added_tokens_decoder().values()) if isinstance(tokenizer, JsonTokenizer) else []


def _settings(component: Any) -> dict[str, Any]:
    return json.loads(component.__getstate__())


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "GPT-2" if step["use_regex"] else "bytes"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex", "")
    return step["type"]
