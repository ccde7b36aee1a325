"""Generation over all replicas: for `megalm generate`, and for the evaluations of fine-tuning and PPO."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from megalm.config.generation import SamplingParams
from megalm.data.batch import to_device
from megalm.data.tokenizer import Tokenizer
from megalm.engine.generation import generate
from megalm.engine.job import Run
from megalm.engine.model import Model
from megalm.engine.saving import find_source
from megalm.engine.train import mesh_for
from megalm.outputs import atomic_write
from megalm.parallel.collectives import all_reduce
from megalm.report.rouge import NAMES, rouge
from megalm.report.samples import printable, write_samples
from megalm.tasks.generation_job import Prompt, Request

VERSION = 1
BATCHES_AT_ONCE = 8  # Prompts are sorted by length within so many batches, and written when those are done.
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


def run(device: torch.device, job: Run, request: Request) -> None:
    """What each rank of `megalm generate` does."""
    model = Model(job.config, job.settings, mesh_for(job, device), frozen=True)
    source, notices = find_source(job, None, model.mesh.host)
    assert source is not None
    model.load(source, moments=False)
    results = _results(model, request)
    if model.mesh.world.rank:
        for _ in results:
            pass
        return
    for notice in (*job.notices, *model.kernels.notices, *notices):
        print(notice, file=sys.stderr)
    tokenizer, stops = request.tokenizer, request.sampling.stop_tokens
    with ExitStack() as stack:
        aside = request.output and stack.enter_context(atomic_write(request.output))
        file = aside and stack.enter_context(open(aside, "w", encoding="utf-8", errors="backslashreplace"))
        for row, (prompt, tokens) in enumerate(results):
            text = completion_text(tokenizer, prompt.tokens, tokens, stops)
            if file:
                record = {"input": prompt.fields, "completion": text, "tokens": len(tokens)}
                record |= {"stopped": int(tokens[-1]) in stops, "version": VERSION}
                file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")
            else:
                _show(f"--- {row + 1}\n" * (len(request.prompts) > 1) + prompt.shown + text)
    if request.output:
        _show(f"Wrote {len(request.prompts):,} completion{'s' * (len(request.prompts) > 1)} to {request.output}.")


def _results(model: Model, request: Request) -> Iterator[tuple[Prompt, np.ndarray]]:
    size = BATCHES_AT_ONCE * (request.sampling.batch_size or len(request.prompts)) * model.mesh.dp_cp.size
    for start in range(0, len(request.prompts), size):
        prompts = request.prompts[start : start + size]
        completions = complete(model, [prompt.tokens for prompt in prompts], request.sampling, start)
        yield from zip(prompts, completions, strict=True)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
