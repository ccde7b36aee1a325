"""`megalm generate` on each rank. All ranks generate, and rank 0 prints or writes the completions."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch

from megalm.config.settings import Settings
from megalm.files import atomic_write
from megalm.inference.completions import complete, completion_text
from megalm.metrics.samples import printable
from megalm.tasks.generate.data import Prompt, Request
from megalm.training.callbacks.checkpoint import find_source
from megalm.training.model import Model
from megalm.training.run import Run
from megalm.training.trainer import mesh_for

VERSION = 1
BATCHES_AT_ONCE = 32  # Prompts are generated and written this many batches at a time. Only the last runs part empty.


def main(device: torch.device, run: Run[Settings, Request]) -> None:
    request = run.data
    model = Model(run.config, run.settings, mesh_for(run, device), frozen=True)
    source, notices = find_source(run, None, model.mesh.host)
    assert source is not None
    model.load(source, moments=False)
    results = _results(model, request)
    if model.mesh.world.rank:
        for _ in results:
            pass
        return
    for notice in (*run.notices, *model.notices, *notices):
        print(notice, file=sys.stderr)
    tokenizer, stops = request.tokenizer, request.sampling.stop_tokens
    several = len(request.prompts) > 1
    with ExitStack() as stack:
        temporary = request.output and stack.enter_context(atomic_write(request.output))
        file = temporary and stack.enter_context(open(temporary, "w", encoding="utf-8", errors="backslashreplace"))
        for row, (prompt, tokens) in enumerate(results):
            text = completion_text(tokenizer, prompt.tokens, tokens, stops)
            if file:
                record = {"input": prompt.fields, "completion": text, "tokens": len(tokens)}
                record |= {"stopped": int(tokens[-1]) in stops, "version": VERSION}
                file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")
            else:
                _show((f"--- {row + 1}\n" if several else "") + prompt.shown + text)
    if request.output:
        _show(f"Wrote {len(request.prompts):,} {'completions' if several else 'completion'} to {request.output}.")


def _results(model: Model, request: Request) -> Iterator[tuple[Prompt, np.ndarray]]:
    size = BATCHES_AT_ONCE * (request.sampling.batch_size or len(request.prompts)) * model.mesh.dp_cp.size
    for start in range(0, len(request.prompts), size):
        prompts = request.prompts[start : start + size]
        sample_ids = range(start, start + len(prompts))
        completions = complete(model, [prompt.tokens for prompt in prompts], sample_ids, request.sampling)
        yield from zip(prompts, (completion.tokens for completion in completions), strict=True)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
