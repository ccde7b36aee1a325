from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from megalm.errors import UserError
from megalm.inference import decoder, scheduler
from megalm.inference.config import SamplingParams
from megalm.inference.generate import generate
from megalm.tasks.pretrain.task import NextToken
from megalm.training.callbacks.checkpoint import find_source
from megalm.training.loader import Loader
from megalm.training.model import Model
from megalm.training.step import train_step
from megalm.training.trainer import mesh_for
from support.generation import generated, random_prompts, their_greedy, their_log_probs
from support.models import FAMILIES, tiny_model
from support.training import build_model, on_ranks, random_examples, run_of

PROMPTS = random_prompts()
STOPS = tuple(range(0, 211, 9))
GREEDY = SamplingParams(10, greedy=True, stop_tokens=STOPS)
SAMPLED = SamplingParams(10, temperature=0.7, stop_tokens=STOPS, seed=3)
TRUNCATED = replace(SAMPLED, top_k=150, top_p=0.8, batch_size=2)
SEVERAL = replace(SAMPLED, num_samples=3, batch_size=8, max_new_tokens=4)


def here(flags):
    run = run_of(flags)
    model = Model(run.config, run.settings, mesh_for(run, torch.device("cpu")))
    model.load(find_source(run, None, model.mesh.host)[0], moments=False)
    return model


def tokens_of(completions):
    return [completion.tokens.tolist() for completion in completions]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        layers = {"n_layer" if family == "gpt2" else "num_hidden_layers": 4}
        theirs = tiny_model(family, folder, **layers)
        return f"--init-from {folder}", theirs, [their_greedy(theirs, prompt, 10, STOPS) for prompt in PROMPTS]

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_one_process_agrees_with_transformers(saved, family):
    flags, theirs, expected = saved(family)
    model, rows = here(flags), range(len(PROMPTS))
    assert tokens_of(generate(model, PROMPTS, rows, GREEDY)) == expected
    for prompt, (tokens, log_probs) in zip(PROMPTS, generate(model, PROMPTS, rows, TRUNCATED), strict=True):
        np.testing.assert_allclose(log_probs, their_log_probs(theirs, prompt, tokens, 0.7), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "--tp 8"),  # More ranks than KV heads, and some hold only filler.
        ("llama", "--pp 2 --pipeline-schedule interleaved"),
        ("gpt2", "--tp 2 --pp 2 --sequence-parallel --hidden-dropout 0.5 --attention-dropout 0.5"),
        ("gpt2", "--dp 4 --zero-stage 0"),
        ("neox", "--tp 2 --cp 2 --sequence-parallel --checkpoint-activations"),
        ("mistral", "--pp 3 --pipeline-layers 0 4 0"),
        ("qwen2", "--cp 2 --pp 2"),
        ("qwen3", "--tp 2 --dp 2"),
    ],
)
def test_the_layout_changes_nothing(saved, family, layout):
    flags, _, expected = saved(family)
    greedy, *sampled = generated(f"{flags} {layout}", PROMPTS, GREEDY, SAMPLED, TRUNCATED, SEVERAL)
    assert tokens_of(greedy) == expected
    for completions, sampling in zip(sampled, (SAMPLED, TRUNCATED, SEVERAL), strict=True):
        alone = generate(here(flags), PROMPTS, range(len(PROMPTS)), sampling)
        assert tokens_of(completions) == tokens_of(alone)
        for ours, reference in zip(completions, alone, strict=True):
            np.testing.assert_allclose(ours.log_probs, reference.log_probs, atol=1e-4)


def _between_steps(run):
    model, objective, examples = build_model(run), NextToken(run.seq_length), random_examples(8)
    load = Loader(model, objective, lambda indices: [examples[index] for index in indices]).load(range(8))
    rows, seen = range(len(PROMPTS) * model.mesh.dp.rank if model.mesh.dp.size > 1 else len(PROMPTS)), []
    for step in (1, 2):
        train_step(model, objective, load.batches, load.totals, step, 1e-2)
        seen.append(generate(model, PROMPTS[: len(rows)], rows, SAMPLED))
    return [np.concatenate([c.log_probs for c in completions]) for completions in seen if completions]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_rollouts_between_steps_see_the_new_weights(saved, stage):
    if stage > 1:
        pytest.importorskip("deepspeed")
    flags = saved("qwen2")[0]
    (expected,) = on_ranks(run_of(flags), _between_steps)
    results = on_ranks(run_of(f"{flags} --dp 2 --pp 2 --zero-stage {stage}"), _between_steps)
    assert expected[0].tolist() != expected[1].tolist() and [len(result) for result in results] == [0, 2, 0, 2]
    for ours, reference in zip(results[1], expected, strict=True):
        np.testing.assert_allclose(ours, reference, atol=1e-3)


def test_a_sample_depends_on_seed_and_row_and_not_on_the_batch(saved, monkeypatch):
    model, rows = here(saved("llama")[0]), [10, 3, 2**40, 7, 0, 1, 99]
    together = tokens_of(generate(model, PROMPTS, rows, SAMPLED))
    assert len({len(tokens) for tokens in together}) > 2
    assert together == [tokens_of(generate(model, [p], [r], SAMPLED))[0] for p, r in zip(PROMPTS, rows, strict=True)]
    assert together == tokens_of(generate(model, PROMPTS, rows, replace(SAMPLED, batch_size=3)))
    assert together != tokens_of(generate(model, PROMPTS, rows, replace(SAMPLED, seed=4)))
    assert together != tokens_of(generate(model, PROMPTS, rows[::-1], SAMPLED))
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 8)
    rng = np.random.default_rng(0)
    for fewest_rows in (None, None, None, 1, 1, 2, 64, 64):
        pace = scheduler.Pace(int(rng.integers(1, 9)), rng.uniform(0.01, 1), fewest_rows)
        monkeypatch.setitem(scheduler.PACES, "cpu", pace)
        order, sampling = rng.permutation(len(rows)), replace(SAMPLED, batch_size=int(rng.integers(2, 8)))
        shuffled = generate(model, [PROMPTS[at] for at in order], [rows[at] for at in order], sampling)
        assert tokens_of(shuffled) == [together[at] for at in order], (pace, sampling)


@pytest.mark.parametrize("window", [None, 6])
def test_a_prompts_samples_share_one_prefill_whatever_the_batch(tmp_path, monkeypatch, window):
    theirs = tiny_model("mistral", tmp_path, sliding_window=window)
    model, rows, sampling = here(f"--init-from {tmp_path}"), range(len(PROMPTS)), replace(SAMPLED, num_samples=5)
    completions = generate(model, PROMPTS, rows, sampling)
    expected = tokens_of(completions)
    assert expected[::5] == tokens_of(generate(model, PROMPTS, rows, SAMPLED))
    assert expected[10:13] == tokens_of(generate(model, PROMPTS[2:3], [2], replace(SAMPLED, num_samples=3)))
    assert all(len(set(map(tuple, expected[start : start + 5]))) > 2 for start in range(0, len(expected), 5))
    for place, (tokens, log_probs) in enumerate(completions):
        np.testing.assert_allclose(log_probs, their_log_probs(theirs, PROMPTS[place // 5], tokens, 0.7), atol=1e-4)

    prefill, lengths, rng = decoder.Decoder.prefill, [], np.random.default_rng(0)

    def counted(self, texts, rows):
        lengths.extend(len(text) + 1 for text in texts)
        prefill(self, texts, rows)

    monkeypatch.setattr(decoder.Decoder, "prefill", counted)
    for batch_size, fewest_rows in ((3, None), (7, 2), (13, 64)):
        pace = scheduler.Pace(int(rng.integers(1, 5)), rng.uniform(0.01, 1), fewest_rows)
        monkeypatch.setitem(scheduler.PACES, "cpu", pace)
        lengths.clear()
        assert tokens_of(generate(model, PROMPTS, rows, replace(sampling, batch_size=batch_size))) == expected, pace
        assert sorted(lengths) == sorted(map(len, PROMPTS))


@pytest.mark.parametrize("batch_size", [3, None])
def test_finished_rows_are_refilled_and_then_leave_the_batch(saved, monkeypatch, batch_size):
    model, step, widths = here(saved("llama")[0]), decoder.Decoder.step, []
    monkeypatch.setattr(decoder.Decoder, "step", lambda self, shape: widths.append(shape.rows) or step(self, shape))
    completions = generate(model, PROMPTS, range(len(PROMPTS)), replace(SAMPLED, batch_size=batch_size))
    assert sum(widths) == sum(len(tokens) for tokens, _ in completions)
    assert widths[0] == (batch_size or len(PROMPTS)) and widths == sorted(widths, reverse=True)
    assert all(len(t) == 10 or t[-1] in STOPS for t in tokens_of(completions))
    assert not any(token in STOPS for tokens in tokens_of(completions) for token in tokens[:-1])


def test_learned_positions_end_a_completion(saved):
    flags, theirs, _ = saved("gpt2")
    prompts = random_prompts((60, 4, 63))
    completions = generate(here(flags), prompts, range(3), SamplingParams(8, greedy=True))
    assert tokens_of(completions) == [their_greedy(theirs, p, n) for p, n in zip(prompts, (4, 8, 1), strict=True)]


@pytest.mark.parametrize(("prompt", "words"), [([], "no tokens"), ([1] * 64, "at most 63"), ([211], "vocabulary")])
def test_a_prompt_that_cannot_be_continued_is_refused(saved, prompt, words):
    with pytest.raises(UserError, match=f"row 5: .*{words}"):
        generate(here(saved("gpt2")[0]), [np.array(prompt)], [5], GREEDY)


def test_a_diverged_model_is_refused(saved):
    model = here(saved("llama")[0])
    model.backend.module.norm.weight.data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        generate(model, PROMPTS, range(len(PROMPTS)), TRUNCATED)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("precision", "tolerance"), [("--fp32", 1e-4), ("--bf16", 0.15), ("--fp16", 0.03)])
def test_each_precision_samples_from_the_model(saved, device, precision, tolerance):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    flags, theirs, _ = saved("llama")
    (completions,) = generated(f"{flags} {precision}", PROMPTS, SAMPLED, device=device)
    for prompt, (tokens, log_probs) in zip(PROMPTS, completions, strict=True):
        np.testing.assert_allclose(log_probs, their_log_probs(theirs, prompt, tokens, 0.7), atol=tolerance)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tp"), [("HuggingFaceTB/SmolLM2-135M", 3), ("EleutherAI/pythia-70m", 2), ("openai-community/gpt2", 2)]
)
def test_real_models_agree_with_transformers(name, tp):
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompts = [np.array(tokenizer.encode(text)) for text in ("The capital of France is", "def fibonacci(n):\n    if n")]
    expected = [their_greedy(theirs, prompt, 12) for prompt in prompts]
    for layout in ("", f"--tp {tp}", "--pp 2"):
        (completions,) = generated(f"--init-from {name} {layout}", prompts, SamplingParams(12, greedy=True))
        assert tokens_of(completions) == expected, layout
