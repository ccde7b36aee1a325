"""What `megalm rater` makes of a row: its texts, and a matrix of judgments for each criterion. Needs no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, MalformedRow
from megalm.data.rows.fields import field_of, list_of, text_of
from megalm.data.rows.template import encode_prefix
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.finetune.data import ExtraSets, RowRecipe, named_sets
from megalm.tasks.finetune.preview import ScoredText, scored_at_end
from megalm.tasks.rater.config import RaterSettings
from megalm.tasks.reward.data import texts_of
from megalm.tokenizer.load import Tokenizer
from megalm.training.run import Run

VERSION = 2
MISSING = -100
ROUNDING = 1e-6  # The tolerance of the confidence threshold: fp32 stores 0.9 as slightly less than 0.9.
UNFILTERED = ", evaluated with its unconfident rows"


def confident(chances: np.ndarray, confidence: float) -> np.ndarray:
    """Which judgments reach the confidence. NaN stands for no judgment, and never does."""
    return np.asarray(np.abs(chances - 0.5) >= confidence / 2 - ROUNDING)


class JudgmentEncoder:
    dtypes: Mapping[str, str] = {"tokens": "<i4", "lengths": "<i4", "judged": "<f8"}

    def __init__(self, run: Run[RaterSettings], tokenizer: Tokenizer | None, filtered: bool = True) -> None:
        if tokenizer is None:
            raise UserError("the rows are text, but the model comes with no tokenizer. Give --tokenizer-model.")
        self.tokenizer = tokenizer
        self.seq_length = run.seq_length
        self.criteria = run.settings.rater.label_field
        self.confidence = run.settings.rater.confidence_threshold if filtered else 0.0
        self.key: Any = ["rater", VERSION, self.criteria, self.confidence, self.seq_length]

    def encode(self, fields: Mapping[str, Any]) -> Encoded | Dropped:
        texts = [text_of(text, "texts") for text in list_of(field_of(fields, "texts"), "texts")]
        if len(texts) < 2:
            raise MalformedRow("'texts' needs two or more texts to compare")
        judged = np.stack([_matrix(field_of(fields, name), name, len(texts)) for name in self.criteria])
        if np.isnan(judged).all():
            return Dropped("nothing is judged")
        if not confident(judged, self.confidence).any():
            return Dropped(f"no judgment reaches --confidence-threshold {self.confidence:g}")
        cut, truncated = zip(*(encode_prefix(self.tokenizer, text, self.seq_length) for text in texts), strict=True)
        if not all(cut):
            return Dropped("a text is empty")
        arrays = {"tokens": np.concatenate(cut), "lengths": np.array([len(text) for text in cut]), "judged": judged}
        return Encoded(arrays, any(truncated))


def _matrix(value: Any, name: str, count: int) -> np.ndarray:
    """A criterion's matrix of judgments, with NaN on the diagonal and wherever a judgment is missing."""
    if value is None or value == "":
        return np.full((count, count), np.nan)
    rows = list_of(value, name)
    if len(rows) != count or not all(isinstance(row, list) and len(row) == count for row in rows):
        raise MalformedRow(f"{name!r} must be a {count} x {count} matrix, as there are {count} texts")
    for entry in (entry for row in rows for entry in row if entry is not None and entry == entry):
        if type(entry) not in (int, float) or not (0 <= entry <= 1 or entry == MISSING):
            raise MalformedRow(f"{name!r} holds {str(entry)[:40]!r}, not a chance from 0 to 1, or {MISSING} for none")
    matrix = np.array(rows, np.float64)
    return np.where((matrix == MISSING) | np.eye(count, dtype=bool), np.nan, matrix)


class RaterRecipe(RowRecipe[RaterSettings]):
    task = "megalm.tasks.rater.task:Rater"
    encoder = JudgmentEncoder

    def configure(self, settings: RaterSettings, config: ModelConfig) -> ModelConfig:
        names = settings.rater.label_field
        config = super().configure(settings, config)
        return replace(config, num_labels=len(names), label_names=names, score_std=None)

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        """The example's texts. Each title shows the judgments against text 0, in the order of --label-field."""
        texts = texts_of(arrays)
        chances = arrays["judged"].reshape(-1, len(texts), len(texts))[:, 0]
        titles = [
            f"text {number}, which beats text 0 with the chance {'/'.join(f'{one:.2f}' for one in chances[:, number])}"
            for number in range(1, len(texts))
        ]
        return list(map(scored_at_end, ["text 0", *titles], texts))

    def extra_sets(self, run: Run[RaterSettings], tokenizer: Tokenizer | None) -> ExtraSets:
        """--confidence-threshold filters only the training rows, so --eval-data is encoded again without it."""
        sets = named_sets(run.settings.data.eval_data) if run.settings.rater.confidence_threshold else {}
        encoder = JudgmentEncoder(run, tokenizer, filtered=False)
        return {name + UNFILTERED: (paths, encoder) for name, paths in sets.items()}


RECIPE = RaterRecipe()
