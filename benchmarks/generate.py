"""Sampling from the whole vocabulary, beside transformers' `generate` and its continuous batching."""

import itertools
import shlex
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import LLAMA, LLAMA_1B, megalm_model, saved, transformers_model
from megalm.inference.config import SamplingParams
from megalm.inference.generate import generate

BATCH, TEMPERATURE = 16, 0.7
CHECKED_TOKENS = 12  # The sides first decode this many tokens greedily, and must agree on them.

Sampler = Callable[[Sequence[np.ndarray], SamplingParams], list[Sequence[int]]]


class Case(NamedTuple):
    name: str
    prompt_lengths: Sequence[int]
    new_tokens: int
    stop_every: int | None  # One id in this many is a stop token. A random model samples all ids about equally.


CASES = (
    Case("64 prompts, uneven", np.linspace(32, 96, 64).round().astype(int).tolist(), 96, 64),
    Case("One batch, even", [64] * BATCH, 53, None),
)


def ours(folder: str) -> Sampler:
    _, model = megalm_model(f"--init-from {shlex.quote(folder)}")
    return lambda prompts, sampling: [tokens for tokens, _ in generate(model, prompts, range(len(prompts)), sampling)]


def in_batches(folder: str) -> Sampler:
    """The prompts are in order of length, which spares it most of the padding."""
    model = _their_model(folder)

    def sampler(prompts: Sequence[np.ndarray], sampling: SamplingParams) -> list[Sequence[int]]:
        completions = []
        for start in range(0, len(prompts), BATCH):
            batch = prompts[start : start + BATCH]
            width = max(map(len, batch))
            padded = torch.tensor(np.array([np.pad(prompt, (width - len(prompt), 0)) for prompt in batch]))
            padded = padded.to(this_device())
            texts = model.generate(padded, _their_config(sampling), attention_mask=(padded != 0).long())
            for tokens in texts[:, width:].cpu().numpy():
                ends = np.flatnonzero(np.isin(tokens, sampling.stop_tokens)) + 1
                completions.append(tokens[: ends.min(initial=len(tokens))])
        return completions

    return sampler


def continuously(folder: str) -> Sampler:
    import transformers

    model = _their_model(folder)
    batching = dict(max_requests_per_batch=BATCH, max_batch_tokens=1024, page_size=32, num_blocks=256)

    def sampler(prompts: Sequence[np.ndarray], sampling: SamplingParams) -> list[Sequence[int]]:
        inputs, config = [prompt.tolist() for prompt in prompts], transformers.ContinuousBatchingConfig(**batching)
        results = model.generate_batch(inputs, _their_config(sampling), config)
        by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
        return [by_prompt[tuple(prompt)] for prompt in inputs]

    return sampler


def _their_model(folder: str) -> Any:
    model = transformers_model(folder).eval()
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    return model.bfloat16() if torch.cuda.is_available() else model


def _their_config(sampling: SamplingParams) -> Any:
    import transformers

    options = {} if sampling.greedy else dict(do_sample=True, temperature=sampling.temperature, top_k=0, top_p=1.0)
    stops = list(sampling.stop_tokens) or None
    return transformers.GenerationConfig(
        max_new_tokens=sampling.max_new_tokens, eos_token_id=stops, use_cache=True, pad_token_id=0, **options
    )


def work(build: Callable[[str], Sampler], folder: str, vocabulary: int, cases: Sequence[Case]) -> Iterator[float]:
    """First the checksum of greedy completions. Then the number of tokens sampled, for each case in turn."""
    sampler, rng, jobs = build(folder), np.random.default_rng(0), []
    torch.manual_seed(0)
    for case in cases:
        stops = tuple(range(1, vocabulary, case.stop_every)) if case.stop_every else ()
        sampling = SamplingParams(case.new_tokens, TEMPERATURE, stop_tokens=stops, batch_size=BATCH)
        jobs.append(([rng.integers(1, vocabulary, length) for length in case.prompt_lengths], sampling))
    prompts, sampling = jobs[0]
    greedy = sampler(prompts[::2], replace(sampling, greedy=True, max_new_tokens=CHECKED_TOKENS))
    yield zlib.crc32(np.concatenate(greedy).astype(np.int64).tobytes())
    for seed, (prompts, sampling) in enumerate(itertools.cycle(jobs)):
        yield sum(map(len, sampler(prompts, replace(sampling, seed=seed))))


def run(repeats: int = 3, cases: Sequence[Case] = CASES) -> str:
    on_gpu = torch.cuda.is_available()
    workload = LLAMA_1B if on_gpu else LLAMA
    builders = {"megalm": ours, "transformers, generate": in_batches, "transformers, generate_batch": continuously}
    with saved(workload) as folder:
        given = (folder, workload.sizes["vocab_size"], cases)
        sides = [Side(name, work, (build, *given)) for name, build in builders.items()]
        # In bf16 a random model's likeliest tokens tie, so only fp32 can be asked for the same greedy output.
        race(sides, repeats * len(cases), tolerance=None if on_gpu else 0.0)
    rows = []
    for index, case in enumerate(cases):
        # Each side draws its own samples, so they are compared by their seconds for each token.
        rounds = slice(index, None, len(cases))
        timed = [replace(side, seconds=np.divide(side.seconds, side.values)[rounds].tolist()) for side in sides]
        for side in timed:
            length = np.mean(side.values[rounds]) / len(case.prompt_lengths)
            ratio = "" if side is timed[0] else speedup(timed[0], side)
            rows.append([case.name, side.name, f"{length:.0f}", f"{1 / side.median:,.0f}", ratio])
    return table([f"{workload.name}, batch {BATCH}", "Sampler", "Mean completion", "Tokens/s", "megalm's speed"], rows)


if __name__ == "__main__":
    print(run())
