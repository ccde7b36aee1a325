import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from megalm.distributed.seeds import derive_seed
from megalm.inference.config import SamplingParams
from megalm.inference.sampling import gumbel, sample
from megalm_kernels import VocabShard

VOCAB, PADDED, ROWS, POSITIONS = 150, 192, 500, 40
KEYS = torch.tensor([derive_seed(row) for row in range(ROWS)])


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(temperature=0.7),
        dict(top_k=20),
        dict(top_p=0.6, temperature=2),
        dict(top_k=30, top_p=0.8),
        dict(top_k=1000),
        dict(top_p=1e-9),
    ],
)
def test_frequencies_match_the_softmax(options):
    sampling = SamplingParams(1, **options)
    logits = torch.randn(PADDED, generator=torch.Generator().manual_seed(0))
    logits[VOCAB:] = 50  # Filler would win every draw.
    kept = scaled = logits[None, :VOCAB] / sampling.temperature
    kept = TopKLogitsWarper(sampling.top_k)(None, kept) if sampling.top_k else kept
    kept = TopPLogitsWarper(sampling.top_p)(None, kept) if sampling.top_p else kept
    positions = torch.arange(POSITIONS).unsqueeze(1).expand(-1, ROWS)
    draws = [sample(logits.repeat(ROWS, 1), VocabShard(0, VOCAB), KEYS, at, sampling) for at in positions]
    tokens, log_probs = torch.cat(draws, 1)
    counts, expected = torch.bincount(tokens.long(), minlength=VOCAB), kept[0].softmax(0) * ROWS * POSITIONS
    assert len(counts) == VOCAB and not counts[expected == 0].any() and counts[expected > 20].all()
    freedom = int((expected > 0).sum())
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < freedom + 4 * (2 * freedom) ** 0.5
    torch.testing.assert_close(log_probs.float(), scaled[0].log_softmax(0)[tokens.long()])


def test_the_noise_is_uncorrelated_between_rows_and_positions():
    counters = torch.arange(200)
    noise, later = gumbel(KEYS, counters), gumbel(KEYS, counters + (1 << 32))
    assert abs(noise.mean() - 0.5772) < 0.02 and abs(noise.var() - torch.pi**2 / 6) < 0.05
    others = torch.stack([other.flatten() for other in (noise, later, noise.roll(1, 0), noise.roll(1, 1))])
    assert (others.corrcoef() - torch.eye(4)).abs().max() < 0.015


@pytest.mark.parametrize("options", [dict(temperature=0), dict(top_k=0), dict(top_p=1.5), dict(batch_size=0)])
def test_impossible_settings_are_refused(options):
    with pytest.raises(ValueError, match="positive"):
        SamplingParams(1, **options)
