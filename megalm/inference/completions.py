"""Generates completions across the DP ranks, decodes them, and computes their metrics."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from megalm.inference.config import SamplingParams
from megalm.inference.forward import dp_rows, gather_rows
from megalm.inference.generate import Completion, generate
from megalm.inference.scheduler import Watcher
from megalm.metrics.samples import NAMES, rouge, write_samples
from megalm.tokenizer.load import Tokenizer
from megalm.training.model import Model

CONTEXT_TOKENS = 8  # How many of a prompt's last tokens are decoded together with its completion.


def complete(
    model: Model,
    prompts: Sequence[np.ndarray],
    sample_ids: Sequence[int],
    sampling: SamplingParams,
    watcher: Watcher | None = None,
) -> list[Completion]:
    """Every rank passes all the prompts and gets all the completions. The DP ranks share the work."""
    rows, count = dp_rows(model.mesh, len(prompts)), sampling.num_samples
    sampled = generate(model, [prompts[row] for row in rows], [sample_ids[row] for row in rows], sampling, watcher)
    places = (row * count + number for row in rows for number in range(count))
    results = {place: np.concatenate(completion) for place, completion in zip(places, sampled, strict=True)}
    gathered = (joined.reshape(2, -1) for joined in gather_rows(model.mesh, results, len(prompts) * count))
    return [Completion(tokens.astype(np.int64), log_probs.astype(np.float32)) for tokens, log_probs in gathered]


def completion_text(tokenizer: Tokenizer, prompt: np.ndarray, tokens: np.ndarray, stops: Sequence[int]) -> str:
    """Decodes a completion without its stop token, in context: alone, SentencePiece would drop its first space."""
    context = prompt[-CONTEXT_TOKENS:].tolist()
    text = tokenizer.decode(context + tokens[~np.isin(tokens, stops)].tolist())
    return text[len(os.path.commonprefix([tokenizer.decode(context), text])) :]  # noqa: RUF071


def evaluate_generation(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[np.ndarray],
    references: Sequence[str] | None,
    sampling: SamplingParams,
    table: Path | None = None,
) -> dict[str, float]:
    """`completion_metrics` of new completions. All ranks pass the whole evaluation set; rank 0 writes `table`."""
    completions = [completion.tokens for completion in complete(model, prompts, range(len(prompts)), sampling)]
    table = table if model.mesh.world.rank == 0 else None
    return completion_metrics(tokenizer, prompts, completions, references, sampling.stop_tokens, table)


def completion_metrics(
    tokenizer: Tokenizer,
    prompts: Sequence[np.ndarray],
    completions: Sequence[np.ndarray],
    references: Sequence[str] | None,
    stops: Sequence[int],
    table: Path | None,
    extra_columns: Mapping[str, list[float]] = {},
) -> dict[str, float]:
    """Mean length, the fraction that stopped, and mean ROUGE if there are references. Writes samples to `table`."""
    strip = [*stops, *(tokenizer.vocabulary[token] for token in tokenizer.special_tokens())]
    metrics: dict[str, list[float]] = {
        "completion_length": [len(tokens) for tokens in completions],
        "stopped": [int(tokens[-1] in stops) for tokens in completions],
    }
    texts = {"prompt": [tokenizer.decode(prompt.tolist()) for prompt in prompts]}
    texts["completion"] = [completion_text(tokenizer, *pair, strip) for pair in zip(prompts, completions, strict=True)]
    if references is not None:
        texts["reference"] = list(references)
        scores = [rouge(*pair) for pair in zip(texts["completion"], references, strict=True)]
        metrics |= {name: [score[name] for score in scores] for name in NAMES}
    if table:
        try:
            write_samples(table, {**texts, **extra_columns, **metrics})
        except OSError as error:  # Failing to write the samples must not end the run.
            print(f"warning: cannot write {table} ({error.strerror}). Training goes on.")
    return {name: float(np.mean(values)) for name, values in metrics.items() if values}
