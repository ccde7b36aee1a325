"""Sliding windows against transformers, on rows that are several windows long."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.errors import UserError
from megalm.inference.config import SamplingParams
from megalm.inference.kv_cache import KVCache
from megalm.models.hf_config import from_hf, to_hf
from megalm.models.spec import balanced_layers, model_flops
from megalm.verify.plain import PlainDecoder
from megalm.verify.trial import VerifySettings, prepare_trial
from support.attention import dense_mask
from support.generation import generated, random_prompts, their_greedy, their_log_probs
from support.models import tiny_model
from support.oracle import canonical, logits_of, loss_of, reference_steps
from support.training import assert_same, build_model, on_ranks, random_examples, run_of, run_steps, token_logits

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOWS = {
    "mistral": dict(sliding_window=5),
    "qwen2": dict(sliding_window=5, use_sliding_window=True, max_window_layers=1),
    "qwen3": dict(sliding_window=7, use_sliding_window=True, layer_types=[SLIDING, FULL, SLIDING]),
}
SMALL = "--num-layers 6 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 "
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        return f"--init-from {folder} ", tiny_model(family, folder, **WINDOWS[family])

    return make


@pytest.mark.parametrize("family", WINDOWS)
def test_logits_and_the_plain_model_are_transformers(saved, family):
    flags, theirs = saved(family)
    examples = [*random_examples(1), *random_examples(1, masks=True)]
    (ours,) = on_ranks(run_of(flags), token_logits, examples)
    torch.testing.assert_close(ours, torch.cat([logits_of(theirs, example) for example in examples]), atol=1e-5, rtol=0)
    plain = PlainDecoder(run_of(flags).config, canonical(theirs))
    for example in examples:
        torch.testing.assert_close(plain.loss(example) / example.weights.sum(), loss_of(theirs, [example]))


@pytest.mark.parametrize(
    ("family", "masks", "layout"),
    [
        ("qwen3", True, "--pp 2 --cp 2"),
        slow("mistral", False, "--tp 2 --pp 2 --cp 2 --sequence-parallel"),
        slow("mistral", True, "--dp 2 --checkpoint-activations"),
        slow("qwen2", False, "--tp 2 --pp 3 --pipeline-schedule zero-bubble"),
        slow("qwen2", True, "--cp 4"),
        slow("qwen3", False, "--tp 2 --cp 2 --recompute-granularity selective"),
        slow("qwen3", True, "--compile"),
    ],
)
@pytest.mark.timeout(900)
def test_training_follows_transformers(saved, family, masks, layout):
    flags, theirs = saved(family)
    examples = random_examples(16, masks=masks)
    assert_same(run_steps(flags + layout, examples, timeout=800), reference_steps(theirs, examples), 1e-5)


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3", ""), slow("mistral", "--tp 2 --pp 2"), slow("qwen2", "--cp 2 --pp 2")]
)
def test_generation_follows_transformers(saved, family, layout):
    flags, theirs = saved(family)
    prompts, stops = random_prompts((5, 1, 17, 6, 7, 8, 9)), tuple(range(0, 211, 13))
    # With three rows, the cache's rows are reused and moved.
    sampling = SamplingParams(16, greedy=True, stop_tokens=stops, batch_size=3)
    for prompt, (tokens, log_probs) in zip(prompts, *generated(flags + layout, prompts, sampling), strict=True):
        assert tokens.tolist() == their_greedy(theirs, prompt, 16, stops)
        np.testing.assert_allclose(log_probs, their_log_probs(theirs, prompt, tokens, 1.0), atol=1e-4)


def cache_slots(run):
    return [layer.shape[3] for layer in KVCache(build_model(run), 2, 4096).layers.values()]


def test_the_window_bounds_the_kv_cache(saved):
    assert on_ranks(run_of(saved("qwen3")[0]), cache_slots) == [[7, 4096, 7]]


@pytest.mark.parametrize("family", WINDOWS)
@pytest.mark.parametrize("frequency", [0, 2])
def test_transformers_applies_an_exported_window(saved, tmp_path, family, frequency):
    flags, source = saved(family)
    run = run_of(f"{flags} --sliding-window 4 --window-attn-skip-freq {frequency}")
    source.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(to_hf(run.config, torch.float32)))
    theirs, (example,) = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), random_examples(1)
    assert from_hf(json.loads((tmp_path / "config.json").read_text())) == run.config
    ours = PlainDecoder(run.config, canonical(source)).loss(example) / example.weights.sum()
    torch.testing.assert_close(ours, loss_of(theirs, [example]))


def test_a_mixtral_has_the_window_in_every_layer_or_is_not_exported():
    config = run_of(SMALL + "--arch mixtral --sliding-window 4").config
    assert from_hf(to_hf(config, "float32") | {"layer_types": [FULL] * 6}) == config
    with pytest.raises(UserError, match=r"cannot express.*full_attention_layers"):
        to_hf(replace(config, full_attention_layers=(1,)), "float32")


def windows_of(flags):
    config = run_of(flags).config
    return [config.window_of(layer) for layer in range(config.num_layers)]


def test_the_flags_choose_the_layers(saved):
    qwen = saved("qwen2")[0].replace("--init-from", "--model-config")
    assert windows_of(SMALL + "--sliding-window 9") == [9] * 6
    assert windows_of(SMALL + "--sliding-window 9 --window-attn-skip-freq 3") == [9, 9, None] * 2
    assert windows_of(qwen + "--sliding-window 9") == [None, 9, 9]
    assert windows_of(qwen + "--window-attn-skip-freq 0") == [5] * 3
    assert run_of(qwen + "--sliding-window 0").config == replace(
        run_of(qwen).config, sliding_window=None, full_attention_layers=()
    )
    assert run_of(qwen + "--num-layers 1").config.sliding_window is None
    for flags, message in [
        (SMALL + "--window-attn-skip-freq 2", "needs a window"),
        (SMALL + "--sliding-window 9 --window-attn-skip-freq 1", "no layer"),
        (qwen + "--num-layers 1 --sliding-window 9", "no layer"),
    ]:
        with pytest.raises(UserError, match=message):
            run_of(flags)


def test_flops_count_the_band_and_balance_the_stages():
    full, sliding = (run_of(f"{SMALL} --arch llama --sliding-window {window}").config for window in (0, 50))
    layout = [(400, 0), (30, 0), (51, 0)]
    hidden = int(dense_mask(layout).sum() - dense_mask(layout, 50).sum())
    saved = model_flops(full, [400, 30, 51], 1) - model_flops(sliding, [400, 30, 51], 1)
    assert saved == pytest.approx(6 * 12 * 32 * hidden, rel=0.005)  # The count takes half of the diagonal.
    assert balanced_layers(replace(sliding, full_attention_layers=(4, 5)), 100_000, 2) == (5, 1)


def test_the_planner_gives_a_window_less_time(capsys):
    def seconds(window):
        flags = f"--arch mistral --num-layers 4 --vocab-size 32000 --seq-length 65536 --sliding-window {window}"
        assert main(["plan", *flags.split(), "--gpus", "1", "--device", "h100", "--json"]) == 0
        return json.loads(capsys.readouterr().out)[0]["step_time"]

    assert seconds(512) < 0.5 * seconds(0)


def test_a_shrunk_check_keeps_a_window_that_hides_keys_and_both_kinds_of_layer():
    flags = "--arch qwen3 --num-layers 24 --seq-length 8192 --sliding-window 1024 --window-attn-skip-freq 6 --cpu"
    run = prepare_trial(parse(VerifySettings, flags.split(), "verify", ""), None)
    assert [run.config.window_of(layer) for layer in range(run.config.num_layers)] == [run.seq_length // 4, None]
