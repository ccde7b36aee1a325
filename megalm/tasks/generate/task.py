"""`megalm generate` on each rank. All ranks generate, and rank 0 prints or writes the completions."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from megalm.config.settings import Settings
from megalm.files import atomic_write
from megalm.inference.completions import complete
from megalm.inference.scheduler import Watcher
from megalm.inference.stop_strings import StopStrings
from megalm.metrics.samples import printable
from megalm.tasks.generate.data import Request
from megalm.training.callbacks.checkpoint import find_source
from megalm.training.model import Model
from megalm.training.run import Run
from megalm.training.trainer import mesh_for

VERSION = 1
BATCHES_AT_ONCE = 32  # Prompts are generated and written this many batches at a time. Only the last runs part empty.


def main(device: torch.device, run: Run[Settings, Request]) -> None:
    request, model = run.data, load_for_inference(run, device)
    stops = StopStrings(request.stop_strings, request.tokenizer, request.sampling.stop_tokens)
    results = _results(model, request, stops.reached if stops.strings else None)
    if model.mesh.world.rank:
        for _ in results:
            pass
        return
    count = request.sampling.num_samples
    total = count * len(request.prompts)
    with ExitStack() as stack:
        temporary = request.output and stack.enter_context(atomic_write(request.output))
        file = temporary and stack.enter_context(open(temporary, "w", encoding="utf-8", errors="backslashreplace"))
        for place, sampled in enumerate(results):
            row, sample = divmod(place, count)
            prompt = request.prompts[row]
            tokens, text, string = stops.cut(prompt.tokens, sampled)
            if file:
                record: dict[str, Any] = {"input": prompt.fields}
                record |= {"sample": sample} if count > 1 else {}
                record |= {"completion": text, "tokens": len(tokens)}
                record |= {"stopped": bool(string) or int(tokens[-1]) in stops.stop_tokens}
                record |= {"stop_string": string} if stops.strings else {}
                file.write(json.dumps(record | {"version": VERSION}, ensure_ascii=False, default=str) + "\n")
            else:
                heading = f"--- {row + 1}, sample {sample + 1}\n" if count > 1 else f"--- {row + 1}\n"
                show((heading if total > 1 else "") + prompt.shown + text)
    if request.output:
        show(f"Wrote {total:,} {'completions' if total > 1 else 'completion'} to {request.output}.")


def load_for_inference(run: Run, device: torch.device) -> Model:
    """Loads --init-from as a frozen model. Rank 0 prints the run's notices."""
    model = Model(run.config, run.settings, mesh_for(run, device), frozen=True)
    source, notices = find_source(run, None, model.mesh.host)
    assert source is not None
    model.load(source, moments=False)
    if model.mesh.world.rank == 0:
        for notice in (*run.notices, *model.notices, *notices):
            print(notice, file=sys.stderr)
    return model


def _results(model: Model, request: Request, watcher: Watcher | None) -> Iterator[np.ndarray]:
    """The tokens of each completion, in order. A prompt's samples follow one another."""
    sampling = request.sampling
    rows = BATCHES_AT_ONCE * (sampling.batch_size or len(request.prompts))
    size = math.ceil(rows / sampling.num_samples) * model.mesh.dp_cp.size
    for start in range(0, len(request.prompts), size):
        prompts = [prompt.tokens for prompt in request.prompts[start : start + size]]
        for completion in complete(model, prompts, range(start, start + len(prompts)), sampling, watcher):
            yield completion.tokens


def show(text: str, end: str = "\n") -> None:
    """Prints a model's text, with control characters and whatever the terminal cannot encode escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
