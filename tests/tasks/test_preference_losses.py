"""Both pairwise losses, with their gradients and metrics, against transformers on one text at a time."""

import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megalm.data.example import texts_apart
from megalm.distributed.sharding import WEIGHT
from megalm.optim.optimizers import EXP_AVG
from megalm.tasks.rater.task import Judgments
from megalm.tasks.reward.task import Preference
from megalm.training.loader import Loader
from megalm.training.step import forward_only, read_sums, train_step
from support.models import VOCAB, tiny_model
from support.oracle import reference_steps
from support.preferences import classifier_run
from support.training import Result, assemble, assert_same, build_model, on_ranks, pieces_here

ROWS, EVALUATED = 16, 5
LAYOUTS = [
    "--micro-batch-size 1",
    "--tp 2 --pp 2 --sequence-parallel --micro-batch-size 2",
    "--cp 2 --dp 2 --micro-batch-size 1",
    "--tp 2 --cp 2 --micro-batch-size 8",
    pytest.param("--cp 4 --cp-comm-type a2a+p2p --micro-batch-size 2", marks=pytest.mark.slow),
    "--dp 2 --zero-stage 3 --micro-batch-size 1",
]


def texts_of(rng, count):
    """Uneven, and with the end token (1) inside as well as at the end."""
    return [np.r_[rng.integers(2, VOCAB, rng.integers(0, 20)), 1, rng.integers(2, VOCAB, 2), 1] for _ in range(count)]


def scores_of(model, texts):
    return torch.cat([model(torch.from_numpy(text)[None]).logits for text in texts])


def reward_case():
    rng = np.random.default_rng(0)
    rows = [texts_of(rng, 2) for _ in range(ROWS)]

    def margins(model, rows):
        return torch.cat([-scores_of(model, row).diff(dim=0)[0] for row in rows])

    def loss(model, rows):
        return -F.logsigmoid(margins(model, rows)).mean()

    def metrics(model, rows):
        wins = (margins(model, rows) > 0).double()
        return {"accuracy": wins.mean(), "accuracy/even": wins[::2].mean(), "accuracy/odd": wins[1::2].mean()}

    examples = [texts_apart(row, groups=np.eye(3, dtype=np.float32)[[number % 2]]) for number, row in enumerate(rows)]
    return Preference(["even", "odd", "never"]), 1, rows, examples, loss, metrics


def rater_case():
    rng, rows = np.random.default_rng(0), []
    for number in range(ROWS):
        count = 2 + number % 2
        judged = np.full((2, count, count), np.nan)
        for criterion, (a, b) in itertools.product(range(2), itertools.combinations(range(count), 2)):
            chance = 0.6 if number == 2 else rng.choice([0, 0.125, 0.25, 0.4, 0.5, 0.95, 1, np.nan])
            judged[criterion, a, b], judged[criterion, b, a] = chance, 1 - chance
        rows.append((texts_of(rng, count), judged))

    def entries(model, rows):
        for texts, judged in rows:
            scores = scores_of(model, texts)
            for criterion, a, b in np.argwhere(~np.isnan(judged)):
                chance = torch.tensor(judged[criterion, a, b], dtype=torch.float32)
                yield criterion, a < b, chance, torch.sigmoid(scores[b, criterion] - scores[a, criterion])

    def loss(model, rows):
        kept = [(p, torch.sigmoid(y.logit() / 2)) for _, _, y, p in entries(model, rows) if abs(y - 0.5) >= 0.25]
        return torch.stack([F.binary_cross_entropy(*pair) for pair in kept]).mean()

    def metrics(model, rows):
        found = [(c, upper, abs(y - 0.5), (p >= 0.5) == (y >= 0.5)) for c, upper, y, p in entries(model, rows)]
        return {
            "accuracy": np.mean([right for *_, right in found]),
            "accuracy_confidence80": np.mean([right for *_, sure, right in found if sure >= 0.4]),
            "accuracy_confidence50/y": np.mean([ok for c, upper, sure, ok in found if c and upper and sure >= 0.25]),
        }

    objective = Judgments(["x", "y"], 0.5, 2.0)
    return objective, 2, rows, [objective.judged(*row) for row in rows], loss, metrics


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @functools.cache
    def made(case):
        objective, labels, rows, examples, loss, metrics = case()
        folder, family = tmp_path_factory.mktemp("model"), "llama" if labels == 1 else "gpt2"
        model = tiny_model(family, folder, "AutoModelForSequenceClassification", num_labels=labels)
        with torch.no_grad():
            expected = metrics(model, rows[:EVALUATED]) | {"loss": loss(model, rows[:EVALUATED])}
        return folder, objective, examples, reference_steps(model, rows, loss=loss), expected

    return made


def evaluate_and_train(run, objective, examples):
    model = build_model(run)
    loader = Loader(model, objective, lambda indices: [examples[index] for index in indices])
    # Five examples leave a replica with a micro-batch of padding alone.
    sums = forward_only(model, objective, loader.load(range(EVALUATED)).batches)

    counted, losses, norms, pieces = read_sums([sums], objective, model.mesh)[0], [], [], []
    for step in range(2):
        load = loader.load(range(8 * step, 8 * step + 8))
        outcome = train_step(model, objective, load.batches, load.totals, step + 1, 1e-2)
        losses.append(objective.metrics(read_sums([outcome.sums], objective, model.mesh)[0])["loss"])
        norms.append(float(outcome.grad_norm))
        pieces.append(pieces_here(model))
    return objective.metrics(counted, evaluating=True), counted, losses, norms, *pieces


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", [reward_case, rater_case])
def test_every_layout_matches_transformers(cases, case, layout):
    folder, objective, examples, reference, expected = cases(case)
    results = on_ranks(classifier_run(f"--init-from {folder} {layout}"), evaluate_and_train, objective, examples)
    metrics, counted, losses, norms, first, last = zip(*results, strict=True)
    gradients = {name: moment / 0.1 for name, moment in assemble(first)[EXP_AVG].items()}
    assert_same(Result(losses[0], norms[0], gradients, assemble(last)[WEIGHT]), reference)
    assert {name: metrics[0][name] for name in expected} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, abs=1e-5
    )
    if case is reward_case:
        assert counted[0]["pairs"].tolist() == [5, 3, 2, 0] and "accuracy/never" not in metrics[0]
    else:
        assert counted[0]["entries"][:2].sum() == sum(objective.weights(e)[0] for e in examples[:EVALUATED])
