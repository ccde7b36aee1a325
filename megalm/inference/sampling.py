"""Samples each row's next token from vocabulary-parallel logits.

A token is drawn by the Gumbel-max trick in two rounds: a block of the vocabulary by its total probability, then a
token within the block. That takes V / 64 + 64 random numbers, not V. No block spans two TP ranks, so one small
all-gather picks the winner. Unlike sampling by cumulative sums, rounding matters only when two scores nearly tie.
"""

import math

import torch
from torch import Tensor

from megalm.distributed.sharding import VOCABULARY_MULTIPLE as BLOCK
from megalm.inference.config import SamplingParams
from megalm_kernels import VocabShard

# SplitMix64's step, and the shifts and factors of its mixer.
STEP = 0x9E3779B97F4A7C15
MIXER = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def sample(logits: Tensor, vocab: VocabShard, seeds: Tensor, positions: Tensor, sampling: SamplingParams) -> Tensor:
    """float64 [2, rows]: each row's token, and its log-probability before any top-k or top-p. Overwrites `logits`.

    A row's random numbers are a function of its seed and its position in the completion, so they need no generator.
    """
    logits = logits.float()
    logits[:, vocab.size :].fill_(-torch.inf)
    if sampling.temperature != 1:
        logits.div_(sampling.temperature)
    block_lse = _block_logsumexp(logits)
    log_total = block_lse.logsumexp(1)
    if sampling.greedy:
        score, column = logits.max(1)
    else:
        if sampling.top_k or (sampling.top_p or 1) < 1:
            block_lse = _block_logsumexp(
                logits.masked_fill_(logits < _logit_threshold(logits, vocab, sampling), -torch.inf)
            )
        counters = torch.arange(BLOCK + block_lse.shape[1], device=logits.device)
        counters[BLOCK:] += vocab.start // BLOCK
        noise = gumbel(seeds, counters + (positions.unsqueeze(1) << 32))
        score, block = (block_lse + noise[:, BLOCK:]).max(1)
        within = logits.gather(1, block.unsqueeze(1) * BLOCK + counters[:BLOCK])
        column = block * BLOCK + (within + noise[:, :BLOCK]).argmax(1)
    logit = logits.gather(1, column.unsqueeze(1)).squeeze(1)
    # Only NaN logits can select a column of vocabulary padding, and the log-probability is then NaN too.
    token = column.clamp(max=vocab.size - 1) + vocab.start
    candidate = torch.stack([part.double() for part in (score, token, logit, log_total)])
    if vocab.gather:
        candidates = vocab.gather(candidate)
        candidate = candidates.gather(0, candidates[:, 0].argmax(0).expand(1, 4, -1))[0]
        candidate[3] = candidates[:, 3].logsumexp(0)
    return torch.stack([candidate[1], candidate[2] - candidate[3]])


def gumbel(seeds: Tensor, counters: Tensor) -> Tensor:
    """float64 [seeds, counters] of standard Gumbel noise, from a hash. Each seed may have its own row of counters."""
    bits = seeds.unsqueeze(1) + counters * _signed(STEP)
    for shift, factor in MIXER:
        bits = (bits ^ _logical_shift(bits, shift)) * _signed(factor)
    uniform = _logical_shift(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_()


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _logical_shift(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & ((1 << 64 - shift) - 1)


def _block_logsumexp(logits: Tensor) -> Tensor:
    """Each vocabulary block's log-sum-exp, or -inf where it is negligible beside the row's maximum."""
    row_max = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)  # A TP rank may hold only padding.
    weights = (logits - row_max).mul_(1 / math.log(2)).exp2_()  # On a CPU exp2 is much faster than exp.
    return weights.unflatten(1, (-1, BLOCK)).sum(2).log_().add_(row_max)


def _logit_threshold(logits: Tensor, vocab: VocabShard, sampling: SamplingParams) -> Tensor:
    """[rows, 1]: the lowest logit that top-k and then top-p keep. Ties with it are kept too."""
    top_k, top_p = sampling.top_k, sampling.top_p or 1
    best = logits.topk(min(top_k, logits.shape[1]), sorted=False).values if top_k else logits
    if vocab.gather:
        best = vocab.gather(best).transpose(0, 1).flatten(1)
    best = best.contiguous().sort(descending=True).values[:, :top_k]
    if top_p == 1:
        return best[:, -1:]
    below_p = best.double().softmax(1).cumsum(1)[:, :-1] < top_p
    return best.gather(1, below_p.sum(1, keepdim=True))
