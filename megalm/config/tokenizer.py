"""The flags that name a tokenizer."""

from dataclasses import dataclass
from typing import Literal

from megalm.config.flags import flag


@dataclass(frozen=True)
class TokenizerFlags:
    """Tokenizer."""

    tokenizer_type: (
        Literal[
            "HuggingFaceTokenizer",
            "GPT2BPETokenizer",
            "SentencePieceTokenizer",
            "GPTSentencePieceTokenizer",
            "Llama2Tokenizer",
            "PretrainedFromHF",  # BigScience's name
            "HFTokenizer",  # GPT-NeoX's two
            "SPMTokenizer",
        ]
        | None
    ) = flag(None, "inferred from the files when left out")
    tokenizer_model: str | None = flag(
        None,
        "a tokenizer.json, a SentencePiece model, a folder that holds one, or a hub name",
        aliases=("--tokenizer-name-or-path",),
    )
    vocab_file: str | None = flag(None, "GPT-2's vocab.json")
    merge_file: str | None = flag(None, "GPT-2's merges.txt", aliases=("--merges-file",))
    eod_token: str | None = flag(None, "what ends a document: an id or a token's text (default: the tokenizer's own)")

    @property
    def given(self) -> bool:
        """Whether a tokenizer is named. --eod-token alone names none."""
        return any((self.tokenizer_type, self.tokenizer_model, self.vocab_file, self.merge_file))
