"""The flags of `megalm score` and `megalm data select`."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.config.preprocess import INPUT_HELP, ReadFlags
from megalm.config.settings import Settings

TOKENS_FIELD = "num_tokens"


@dataclass(frozen=True, kw_only=True)
class SelectConfig:
    """Selection."""

    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output: str = flag(help="the JSON Lines file to write: the chosen rows, whole and in their order")
    score_field: str = flag("score", "the column to choose by; rows with nothing in it are left out")
    token_budget: int = flag(help="documents are drawn until they hold so many tokens", least=1)
    tokens_field: str = flag(TOKENS_FIELD, "the column with each document's length, as `megalm score` writes it")
    temperature: float = flag(1.0, "in standard deviations of the score; 0 takes the best", least=0)
    seed: int = flag(1234, least=0)
    overwrite: bool = flag(False, "replace the output")
    read: ReadFlags = field(default_factory=ReadFlags)


@dataclass(frozen=True)
class ScoreFlags:
    """Scoring."""

    input: tuple[str, ...] = flag((), INPUT_HELP)
    output: str | None = flag(None, "the JSON Lines file to write: each row, with its scores and its length")
    text_field: str = flag("text", "the column of documents; without it, `messages`, or `prompt` and `completion`")
    score_field: tuple[str, ...] = flag((), "a new column for each output (default: the model's labels, or `score`)")
    tokens_field: str = flag(TOKENS_FIELD, "the new column for the length in tokens")
    seq_length: int | None = flag(
        None,
        "the window (default: 512 for a rater, the model's length for a reward model)",
        aliases=("window",),
        least=2,
    )
    append_eod: bool | None = flag(None, "end each window with the end token (default: for a reward model)")


@dataclass(frozen=True)
class ScoreSettings(Settings):
    scoring: ScoreFlags = field(default_factory=ScoreFlags)
    read: ReadFlags = field(default_factory=ReadFlags)
