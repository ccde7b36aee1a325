"""Gemma 3, OLMo 2 and 3, Phi-3 and SmolLM3 against transformers, on rows that are longer than their windows."""

import functools

import numpy as np
import pytest
import torch
import transformers

from megalm.checkpoint.hf.export import export
from megalm.checkpoint.load import open_model
from megalm.inference.config import SamplingParams
from megalm.verify.plain import PlainDecoder
from support.generation import generated, random_prompts, their_greedy, their_log_probs
from support.models import RECENT_FAMILIES, tiny_model
from support.oracle import canonical, logits_of, loss_of, reference_steps
from support.training import assert_same, on_ranks, random_examples, run_of, run_steps, token_logits

VARIANTS = {
    **{family: (family, {}) for family in RECENT_FAMILIES},
    "gemma3-capped": ("gemma3", dict(final_logit_softcapping=1.5)),
    "phi3-long": ("phi3", dict(original_max_position_embeddings=12)),  # Every row is longer than that.
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(variant):
        folder, (family, changes) = tmp_path_factory.mktemp(variant), VARIANTS[variant]
        return folder, tiny_model(family, folder, **changes)

    return make


def rows(variant, count):
    """Packed documents restart their positions, and transformers picks LongRoPE's factors by the last position."""
    return random_examples(count, masks=variant != "phi3-long")


@pytest.fixture(scope="module")
def reference(saved):
    return functools.cache(lambda variant: reference_steps(saved(variant)[1], rows(variant, 16)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_the_plain_model_are_transformers(saved, variant):
    folder, theirs = saved(variant)
    run, examples = run_of(f"--init-from {folder}"), [*random_examples(1), *rows(variant, 1)]
    (ours,) = on_ranks(run, token_logits, examples)
    if cap := run.config.final_logit_softcapping:
        ours = cap * (ours / cap).tanh()
    torch.testing.assert_close(ours, torch.cat([logits_of(theirs, example) for example in examples]), atol=1e-5, rtol=0)
    plain = PlainDecoder(run.config, canonical(theirs))
    for example in examples:
        torch.testing.assert_close(plain.loss(example) / example.weights.sum(), loss_of(theirs, [example]))


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("gemma3", "--tp 2 --recompute-granularity selective"),
        ("olmo3", "--tp 4"),  # Two ranks hold each KV head, and so the same part of its norm.
        *(slow(variant, "--tp 2 --pp 2 --cp 2 --sequence-parallel") for variant in VARIANTS),
        slow("gemma3", "--dp 2 --checkpoint-activations --mlp-tiles 2"),
        slow("gemma3", "--dp 2 --zero-stage 3"),
        slow("gemma3", "--cp 3"),
        slow("olmo2", "--recompute-granularity selective"),
        slow("olmo2", "--pp 3 --pipeline-schedule zero-bubble --micro-batch-size 1"),
        slow("olmo3", "--dp 2 --zero-stage 3"),
        slow("gemma3", "--compile"),
        slow("olmo2", "--tp 2 --compile"),
    ],
)
@pytest.mark.timeout(900)
def test_training_follows_transformers(saved, reference, variant, layout):
    if "--zero-stage" in layout:
        pytest.importorskip("deepspeed")
    result = run_steps(f"--init-from {saved(variant)[0]} {layout}", rows(variant, 16), timeout=800)
    assert_same(result, reference(variant))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("gemma3-capped", ""), *(slow(family, "--tp 2 --pp 2 --cp 2") for family in RECENT_FAMILIES)],
)
def test_generation_follows_transformers(saved, family, layout):
    folder, theirs = saved(family)
    prompts, stops = random_prompts((5, 1, 17, 8)), tuple(range(0, 211, 23))
    sampling = SamplingParams(12, greedy=True, stop_tokens=stops, batch_size=3)
    (completions,) = generated(f"--init-from {folder} {layout}", prompts, sampling)
    for prompt, (tokens, log_probs) in zip(prompts, completions, strict=True):
        assert tokens.tolist() == their_greedy(theirs, prompt, 12, stops)
        np.testing.assert_allclose(log_probs, their_log_probs(theirs, prompt, tokens, 1.0), atol=1e-4)


@pytest.mark.parametrize("layout", ["", slow("--tp 2 --pp 2")])
def test_each_completion_changes_to_longropes_long_factors_at_its_own_length(saved, layout):
    folder, theirs = saved("phi3-long")
    prompts, stops = random_prompts((2, 7, 12, 13, 20, 9, 10, 11)), tuple(range(0, 211, 23))
    greedy = SamplingParams(8, greedy=True, stop_tokens=stops, batch_size=3)
    drawn = SamplingParams(8, stop_tokens=stops, batch_size=3, num_samples=2)
    best, samples = generated(f"--init-from {folder} --seq-length 12 {layout}", prompts, greedy, drawn)
    assert [tokens.tolist() for tokens, _ in best] == [their_greedy(theirs, prompt, 8, stops) for prompt in prompts]
    assert any(
        len(prompt) < 12 < len(prompt) + len(tokens) - 1 for prompt, (tokens, _) in zip(prompts, best, strict=True)
    )
    for number, (tokens, log_probs) in enumerate(samples):
        text = torch.from_numpy(np.concatenate([prompts[number // 2], tokens]))
        assert len(tokens) == 8 or tokens[-1] in stops
        for end, log_prob in enumerate(log_probs, len(text) - len(tokens)):
            expected = theirs(text[None, :end]).logits[0, -1].log_softmax(0)[text[end]]
            assert log_prob == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_an_export_computes_the_same_in_transformers(saved, tmp_path, family):
    folder, source = saved(family)
    export(open_model(str(folder)), tmp_path / "out")
    exported, (example,) = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), random_examples(1)
    torch.testing.assert_close(exported.state_dict(), source.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(logits_of(exported, example), logits_of(source, example), atol=0, rtol=0)
