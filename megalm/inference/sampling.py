"""From a TP rank's share of the logits to each row's next token.

A token is drawn by the Gumbel-max trick in two rounds: a block of the vocabulary by its mass, then a token within it.
That takes V / 64 + 64 random numbers where one round takes V. No block is split between ranks, so one small exchange
settles the draw. Unlike a draw by cumulative sums, it changes under rounding only when two scores nearly tie.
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


def sample(logits: Tensor, vocab: VocabShard, keys: Tensor, position: int, sampling: SamplingParams) -> Tensor:
    """float64 [2, rows]: each row's token, and its log-probability before any top-k or top-p. Overwrites `logits`.

    A row's random numbers are a function of its key and `position`.
    """
    logits = logits.float()
    logits[:, vocab.size :] = -torch.inf
    if sampling.temperature != 1:
        logits.div_(sampling.temperature)
    masses = _block_masses(logits)
    log_total = masses.logsumexp(1)
    if sampling.greedy:
        score, column = logits.max(1)
    else:
        if sampling.top_k or (sampling.top_p or 1) < 1:
            masses = _block_masses(logits.masked_fill_(logits < _least_kept(logits, vocab, sampling), -torch.inf))
        counters = torch.arange(BLOCK + masses.shape[1], device=logits.device)
        counters[BLOCK:] += vocab.start // BLOCK
        noise = gumbel(keys, counters + (position << 32))
        score, block = (masses + noise[:, BLOCK:]).max(1)
        within = logits.gather(1, block.unsqueeze(1) * BLOCK + counters[:BLOCK])
        column = block * BLOCK + (within + noise[:, :BLOCK]).argmax(1)
    logit = logits.gather(1, column.unsqueeze(1)).squeeze(1)
    # Only logits that are not numbers could name a filler token, and the log-probability then shows it.
    token = column.clamp(max=vocab.size - 1) + vocab.start
    offer = torch.stack([part.double() for part in (score, token, logit, log_total)])
    if vocab.gather:
        offers = vocab.gather(offer)
        offer = offers.gather(0, offers[:, 0].argmax(0).expand(1, 4, -1))[0]
        offer[3] = offers[:, 3].logsumexp(0)
    return torch.stack([offer[1], offer[2] - offer[3]])


def gumbel(keys: Tensor, counters: Tensor) -> Tensor:
    """float64 [keys, counters] of standard Gumbel noise, from a hash and no generator."""
    bits = keys.unsqueeze(1) + counters * _signed(STEP)
    for shift, factor in MIXER:
        bits = (bits ^ _shifted(bits, shift)) * _signed(factor)
    uniform = _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_()


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & ((1 << 64 - shift) - 1)


def _block_masses(logits: Tensor) -> Tensor:
    """Each block's log-sum-exp, or -inf where it is negligible beside the row's peak."""
    peak = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)  # A rank may hold only filler.
    masses = (logits - peak).mul_(1 / math.log(2)).exp2_()  # On a CPU exp2 is much faster than exp.
    return masses.unflatten(1, (-1, BLOCK)).sum(2).log_().add_(peak)


def _least_kept(logits: Tensor, vocab: VocabShard, sampling: SamplingParams) -> Tensor:
    """[rows, 1]: the lowest logit that top-k and then top-p keep. Its equals are kept too."""
    top_k, top_p = sampling.top_k, sampling.top_p or 1
    best = logits.topk(min(top_k, logits.shape[1]), sorted=False).values if top_k else logits
    if vocab.gather:
        best = vocab.gather(best).transpose(0, 1).flatten(1)
    best = best.contiguous().sort(descending=True).values[:, :top_k]
    if top_p == 1:
        return best[:, -1:]
    short = best.double().softmax(1).cumsum(1)[:, :-1] < top_p
    return best.gather(1, short.sum(1, keepdim=True))
