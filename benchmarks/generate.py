"""Sampling from the whole vocabulary, beside transformers' `generate`."""

import shlex
import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import LLAMA, LLAMA_1B, Workload, megalm_model, saved, transformers_model
from megalm.inference.config import SamplingParams
from megalm.inference.generate import generate

BATCH, PROMPT, NEW, TEMPERATURE = 16, 64, 53, 0.7


def checksum(tokens: np.ndarray) -> float:
    return zlib.crc32(tokens.astype(np.int64).tobytes())


def ours(workload: Workload, folder: str) -> Iterator[float]:
    """First the greedy tokens' checksum, and from then on sampling."""
    _, model = megalm_model(f"--init-from {shlex.quote(folder)}")
    sampling = SamplingParams(NEW, TEMPERATURE, greedy=True)
    while True:
        completions = generate(model, list(workload.rows()), range(BATCH), sampling)
        yield checksum(np.stack([completion.tokens for completion in completions]))
        sampling = replace(sampling, greedy=False, seed=sampling.seed + 1)


def theirs(workload: Workload, folder: str) -> Iterator[float]:
    model, prompts = transformers_model(folder).eval(), torch.from_numpy(workload.rows()).to(this_device())
    model = model.bfloat16() if prompts.is_cuda else model
    model.generation_config.eos_token_id = None
    common = dict(attention_mask=torch.ones_like(prompts), max_new_tokens=NEW, use_cache=True, pad_token_id=0)
    options: dict[str, object] = dict(do_sample=False)
    while True:
        yield checksum(model.generate(prompts, **common, **options)[:, PROMPT:].cpu().numpy())
        options = dict(do_sample=True, temperature=TEMPERATURE, top_k=0, top_p=1.0)


def run(repeats: int = 5) -> str:
    on_gpu = torch.cuda.is_available()
    workload = replace(LLAMA_1B if on_gpu else LLAMA, batch=BATCH, length=PROMPT - 1)
    with saved(workload) as folder:
        first, second = Side("megalm", ours, (workload, folder)), Side("transformers", theirs, (workload, folder))
        # In bf16 a random model's likeliest tokens tie, so only fp32 can be asked for the same greedy output.
        race([first, second], repeats, tolerance=None if on_gpu else 0.0)
    rows = [
        [workload.name, side.name, f"{BATCH * NEW / side.median:,.0f}", "" if side is first else speedup(first, side)]
        for side in (first, second)
    ]
    return table(["Model", f"{NEW} tokens after {PROMPT}, batch {BATCH}", "Tokens/s", "megalm's speed"], rows)


if __name__ == "__main__":
    print(run())
