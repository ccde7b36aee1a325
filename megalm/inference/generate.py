"""Samples completions from a model in its training layout."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from megalm.distributed.collectives import all_reduce
from megalm.distributed.seeds import derive_seed
from megalm.errors import UserError
from megalm.inference.config import SamplingParams, longest_text, prompt_problem
from megalm.inference.decoder import Decoder
from megalm.inference.long_rope import run_in_two_parts
from megalm.inference.scheduler import ENDED, Request, Scheduler, Watcher, capacity_for
from megalm.models.transformer import Transformer
from megalm.training.model import Model


class Completion(NamedTuple):
    tokens: np.ndarray  # int64, with the stop token if there was one.
    log_probs: np.ndarray  # fp32, at the sampling temperature, before any top-k or top-p.


def generate(
    model: Model,
    prompts: Sequence[np.ndarray],
    sample_ids: Sequence[int],
    sampling: SamplingParams,
    watcher: Watcher | None = None,
) -> list[Completion]:
    """All ranks call this together, each with its DP rank's prompts, which may be none, and get their completions.

    Each prompt has `sampling.num_samples` completions in a row, and is prefilled once. A completion depends on its
    prompt, its sample id, its number among the prompt's samples and the seed, and not on the layout or the other
    completions. It ends early at the model's maximum sequence length, or when the `watcher` ends it.
    """
    mesh, lengths = model.mesh, np.array([len(prompt) for prompt in prompts], dtype=np.int64)
    if model.config.num_labels:
        raise UserError("this model gives scores, not text. Use `megalm score`, or a language model.")
    for sample_id, prompt in zip(sample_ids, prompts, strict=True):
        if problem := prompt_problem(prompt, model.config):
            raise UserError(f"row {sample_id}: {problem}.")
    budgets = np.full(len(prompts), sampling.max_new_tokens)
    if limit := longest_text(model.config):
        budgets = np.minimum(budgets, limit - lengths)
    # Sorting lets prompts of similar length run together. CP ranks split the prompts, as DP ranks would.
    count = sampling.num_samples
    requests = [
        Request(row, prompts[row], int(budgets[row]), _seed(sampling, sample_ids[row], n), 1 + row * count + n)
        for row in np.argsort(-lengths, kind="stable")[mesh.cp.rank :: mesh.cp.size].tolist()
        for n in range(count)
    ]
    budgets = budgets.repeat(count)
    sampled = torch.zeros((2, 1 + len(budgets), budgets.max(initial=0)), dtype=torch.float64, device=mesh.device)
    # The graphs and the KV cache last for one call: under ZeRO-3 the weights have other addresses in the next.
    with torch.no_grad(), model.backend.gathered():
        module = model.decoding_module()  # Even a rank with no prompts must help to gather its weights.
        # This skips autograd's bookkeeping as inference mode does, whose tensors gloo's threads could not write to.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            run = partial(_run, model, module, sampling, sampled, watcher)
            if model.config.short_factor_length:
                run_in_two_parts(run, requests, model.config, module, sampled, sampling.stop_tokens)
            else:
                run(requests)
    if not len(prompts):
        return []
    tokens, log_probs = all_reduce(sampled, mesh.cp).wait().cpu().numpy()[:, 1:]
    return [_completion(*row, sampling) for row in zip(tokens, log_probs, budgets, strict=True)]


def _run(
    model: Model,
    module: Transformer,
    sampling: SamplingParams,
    sampled: torch.Tensor,
    watcher: Watcher | None,
    requests: Sequence[Request],
) -> None:
    if requests:
        decoder = Decoder(model, module, sampling, capacity_for(requests, sampling), sampled)
        Scheduler(decoder, requests, watcher).run()


def _seed(sampling: SamplingParams, sample_id: int, number: int) -> int:
    """A prompt's first sample is the one that it gets when it has no others."""
    return derive_seed(sampling.seed, "sample", int(sample_id), *([number] if number else []))


def _completion(tokens: np.ndarray, log_probs: np.ndarray, budget: int, sampling: SamplingParams) -> Completion:
    stops = np.flatnonzero(np.isin(tokens[:budget], sampling.stop_tokens))
    end = min([budget, *np.flatnonzero(tokens == ENDED), *(stops[:1] + 1)])
    if not np.isfinite(log_probs[:end]).all():
        raise UserError("the model's logits are not finite: it has diverged, or it overflows and needs --fp32.")
    return Completion(tokens[:end].astype(np.int64), log_probs[:end].astype(np.float32))
