"""Completions of prompts over all DP ranks, their text and their metrics."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from megalm.data.batch import to_device
from megalm.distributed.collectives import all_reduce
from megalm.inference.config import SamplingParams
from megalm.inference.generate import generate
from megalm.metrics.samples import NAMES, rouge, write_samples
from megalm.tokenizer.load import Tokenizer
from megalm.training.model import Model

LEAD_IN = 8  # Tokens of the prompt that are decoded with its completion.


def complete(
    model: Model, prompts: Sequence[np.ndarray], sampling: SamplingParams, first_row: int = 0
) -> list[np.ndarray]:
    """Every rank passes all the prompts and gets all the completions' tokens. The replicas share the work."""
    dp = model.mesh.dp
    mine = range(dp.rank, len(prompts), dp.size)
    completions = generate(model, [prompts[at] for at in mine], [first_row + at for at in mine], sampling)
    table = np.zeros((len(prompts), 1 + sampling.max_new_tokens), np.int64)  # Each row's length, then its tokens.
    for at, (tokens, _) in zip(mine, completions, strict=True):
        table[at, : 1 + len(tokens)] = len(tokens), *tokens
    table = all_reduce(to_device(table, model.mesh.device), dp).wait().cpu().numpy()
    return [row[1 : 1 + row[0]] for row in table]


def completion_text(tokenizer: Tokenizer, prompt: np.ndarray, tokens: np.ndarray, stops: Sequence[int]) -> str:
    """Without the stop token. Decoded alone, a SentencePiece completion would lose its first space."""
    lead, written = prompt[-LEAD_IN:].tolist(), tokens[~np.isin(tokens, stops)].tolist()
    before, whole = tokenizer.decode(lead), tokenizer.decode(lead + written)
    return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071


def evaluate_generation(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[np.ndarray],
    references: Sequence[str] | None,
    sampling: SamplingParams,
    table: Path | None = None,
) -> dict[str, float]:
    """The completions' mean length, the share that stopped, and with references their mean ROUGE.

    All ranks call it with the whole evaluation set, and get the same figures. Rank 0 writes the table of samples.
    """
    completions, table = complete(model, prompts, sampling), table if model.mesh.world.rank == 0 else None
    return completion_figures(tokenizer, prompts, completions, references, sampling.stop_tokens, table)


def completion_figures(
    tokenizer: Tokenizer,
    prompts: Sequence[np.ndarray],
    completions: Sequence[np.ndarray],
    references: Sequence[str] | None,
    stops: Sequence[int],
    table: Path | None,
    more: Mapping[str, list[float]] = {},
) -> dict[str, float]:
    """The same of completions that are at hand. `more` are further columns of the table."""
    special = [tokenizer.vocabulary[token] for token in tokenizer.special_tokens()]
    figures: dict[str, list[float]] = {
        "completion_length": [len(tokens) for tokens in completions],
        "stopped": [int(tokens[-1] in stops) for tokens in completions],
    }
    texts = {
        "prompt": [tokenizer.decode(prompt.tolist()) for prompt in prompts],
        "completion": [
            completion_text(tokenizer, *pair, [*stops, *special]) for pair in zip(prompts, completions, strict=True)
        ],
    }
    if references is not None:
        texts["reference"] = list(references)
        scores = [rouge(*pair) for pair in zip(texts["completion"], references, strict=True)]
        figures |= {name: [score[name] for score in scores] for name in NAMES}
    if table:
        try:
            write_samples(table, {**texts, **more, **figures})
        except OSError as error:  # A lost table is not worth the run.
            print(f"warning: cannot write {table} ({error.strerror}). Training goes on.")
    return {name: float(np.mean(values)) for name, values in figures.items() if values}
