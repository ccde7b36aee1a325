"""Stop strings: ends a completion at the token that completes one, however the string is split into tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megalm.inference.completions import CONTEXT_TOKENS, completion_text
from megalm.tokenizer.load import Tokenizer

INCOMPLETE = "\ufffd"  # What a tokenizer decodes the first bytes of a character to.
CHARACTER_BYTES = 4  # The most bytes in a character, and so the most tokens.


@dataclass(frozen=True)
class StopStrings:
    """Looks for the strings in a completion's text. One that begins in the prompt does not count."""

    strings: Sequence[str]
    tokenizer: Tokenizer
    stop_tokens: Sequence[int]

    def reached(self, prompt: np.ndarray, tokens: np.ndarray, new: int) -> bool:
        """A `Watcher`. It decodes the whole completion only to confirm a string that it saw in the last tokens."""
        longest = max((len(string.encode()) for string in self.strings), default=0)
        start = max(0, len(tokens) - new - longest - CHARACTER_BYTES)
        context = np.concatenate([prompt[-CONTEXT_TOKENS:], tokens[:start]])
        return self._has_string(context, tokens[start:]) and self._has_string(prompt, tokens)

    def cut(self, prompt: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, str, str | None]:
        """The tokens through the one that completes a string, the text before that string, and the string, if any.

        A GPU samples a few more tokens before the host sees the string. This makes the result independent of that.
        """
        if self._has_string(prompt, tokens):
            whole = tokens
            tokens = whole[: bisect_left(range(len(whole)), True, key=lambda n: self._has_string(prompt, whole[:n]))]
        text = completion_text(self.tokenizer, prompt, tokens, self.stop_tokens)
        first = min((string for string in self.strings if string in text), key=text.find, default=None)
        return tokens, text[: text.find(first)] if first else text, first

    def settled(self, prompt: np.ndarray, tokens: np.ndarray) -> str:
        """The text of an unfinished completion, less an ending that may yet become a character or a stop string."""
        _, text, found = self.cut(prompt, tokens)
        if found:
            return text
        text = text.rstrip(INCOMPLETE)
        begun = (size for string in self.strings for size in range(len(string)) if text.endswith(string[:size]))
        return text[: len(text) - max(begun, default=0)]

    def _has_string(self, prompt: np.ndarray, tokens: np.ndarray) -> bool:
        # With byte fallback, an incomplete character also garbles the characters before it, so the search backs up.
        for end in range(len(tokens) if self.strings else 0, 0, -1)[:CHARACTER_BYTES]:
            text = completion_text(self.tokenizer, prompt, tokens[:end], self.stop_tokens)
            if any(string in text for string in self.strings):
                return True
            if not text.endswith(INCOMPLETE):
                break
        return False
