"""A quality rater: for each criterion, sigmoid(b's score - a's) is fitted to the judged odds that b beats a."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example, texts_apart
from megalm.data.rows.dataset import Arrays
from megalm.models.heads import ScalarHead
from megalm.tasks.finetune.data import RowData
from megalm.tasks.finetune.task import Finetune
from megalm.tasks.rater.config import RaterSettings
from megalm.tasks.rater.data import UNFILTERED, confident
from megalm.tasks.reward.data import texts_of
from megalm.training.objective import Loss, Metrics, Objective, Sums
from megalm.training.run import Run
from megalm.training.start import State

LEVELS = {"accuracy": 0.0, "accuracy_confidence50": 0.5, "accuracy_confidence80": 0.8}


class Judgments(Objective):
    """Binary cross entropy, as a mean over the global batch's confident entries, of all criteria together."""

    def __init__(self, criteria: Sequence[str], confidence: float, temperature: float) -> None:
        self.criteria = criteria
        self.confidence = confidence
        self.temperature = temperature
        # A row for each mask of `judged`: the entries trained on, those at each of LEVELS, and those again with a < b.
        self.sums = dict.fromkeys(("loss", "right", "entries"), (1 + 2 * len(LEVELS)) * len(criteria))

    def judged(self, texts: Sequence[np.ndarray], judged: np.ndarray) -> Example:
        """Masks of the judgments. `judged` [criteria, a, b] is the probability that text b beats a, or NaN."""
        a, b = np.nonzero(~np.eye(len(texts), dtype=bool))
        chances = judged[:, a, b].T.astype(np.float64)
        levels = [confident(chances, level) for level in LEVELS.values()]
        masks = [confident(chances, self.confidence), *levels, *(mask & (a < b)[:, None] for mask in levels)]
        with np.errstate(divide="ignore", over="ignore"):
            targets = np.nan_to_num(1 / (1 + (1 / chances - 1) ** (1 / self.temperature)))
        example = texts_apart(texts, targets=targets.astype(np.float32), won=chances >= 0.5, masks=np.stack(masks, 1))
        ends = example.marks["ends"]
        return replace(example, marks={"ends": np.stack([ends[a], ends[b]], 1).ravel()})

    def weights(self, example: Example) -> Sequence[float]:
        return [float(example.labels["masks"][:, 0].sum())]

    def loss(self, head: ScalarHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        a, b = head.at_ends(hidden, batch.extras).view(-1, 2, len(self.criteria)).unbind(1)
        if not batch.extras:
            return Loss(a.sum(), {name: a.new_zeros(size) for name, size in self.sums.items()})
        losses = F.binary_cross_entropy_with_logits(b - a, batch.extras["targets"], reduction="none")
        terms = {"loss": losses, "right": (b >= a) == batch.extras["won"], "entries": torch.ones_like(losses)}
        sums = {name: (term[:, None] * batch.extras["masks"]).sum(0) for name, term in terms.items()}
        return Loss(sums["loss"][0].sum() * scales[0], head.once(sums))

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        """The loss and the accuracies. A metric with no entries to average is left out."""
        loss, right, entries = (sums[name].reshape(-1, len(self.criteria)) for name in ("loss", "right", "entries"))
        levels = enumerate(LEVELS if evaluating else ["accuracy"], 1)
        ratios = {name: (right[row].sum(), entries[row].sum()) for row, name in levels}
        for at, criterion in enumerate(self.criteria) if evaluating else ():
            ratios[f"loss/{criterion}"] = loss[1, at], entries[1, at]
            for row, name in enumerate(LEVELS, 1 + len(LEVELS)):
                ratios[f"{name}/{criterion}"] = right[row, at], entries[row, at]
        metrics = {name: float(part / count) for name, (part, count) in ratios.items() if count}
        return {"loss": float(loss[0].sum() / (entries[0].sum() or 1))} | metrics


class Rater(Finetune[RaterSettings]):
    def __init__(self, run: Run[RaterSettings, RowData], state: State | None) -> None:
        flags, data = run.settings.rater, run.data
        self.judgments = Judgments(flags.label_field, flags.confidence_threshold, flags.label_temperature)
        super().__init__(run, state, self.judgments)
        unfiltered = {name: data.extra.get(name + UNFILTERED, part) for name, part in data.evaluation.items()}
        self.data = replace(data, evaluation=unfiltered)

    def example(self, arrays: Arrays) -> Example:
        texts = texts_of(arrays)
        return self.judgments.judged(texts, arrays["judged"].reshape(-1, len(texts), len(texts)))
