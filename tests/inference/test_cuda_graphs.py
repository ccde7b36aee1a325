"""The decoding step as a GPU runs it. Without a GPU, its graphs are those of `support.cuda_graphs`."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from megalm.inference.config import SamplingParams
from megalm.inference.decoder import Decoder
from megalm.inference.generate import generate
from megalm.tasks.pretrain.task import NextToken
from megalm.training.loader import Loader
from megalm.training.step import train_step
from support.cuda_graphs import NoHostReads, Recording, as_on_a_gpu
from support.generation import random_prompts
from support.kernel_backends import NEEDS_GPU
from support.training import build_model, on_ranks, random_examples, run_of

PROMPTS, IDS = random_prompts(), range(7)
SAMPLED = SamplingParams(10, temperature=0.7, stop_tokens=tuple(range(0, 211, 9)), seed=3, batch_size=4)
TINY = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 --seq-length 32 --init-method-std 0.3"
LLAMA = f"--arch llama --num-query-groups 2 {TINY}"


def assert_same(completions, expected):
    assert [tokens.tolist() for tokens, _ in completions] == [tokens.tolist() for tokens, _ in expected]
    for ours, reference in zip(completions, expected, strict=True):
        np.testing.assert_allclose(ours.log_probs, reference.log_probs, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (LLAMA, dict(num_samples=3)),
        (f"--arch gpt2 {TINY}", dict(greedy=True)),
        (f"--arch qwen3 {TINY}", dict(top_k=50, top_p=0.8)),
    ],
    ids=["llama", "gpt2", "qwen3"],
)
def test_steps_issue_the_same_operations_on_the_same_buffers_and_read_nothing(monkeypatch, flags, options):
    model, step, traces = build_model(run_of(flags)), Decoder.step, []

    def traced(decoder, shape):
        if decoder.shape is None:
            decoder._prepare(shape)
        with NoHostReads(), Recording() as recording:
            step(decoder, shape)
        traces.append(recording.trace())

    monkeypatch.setattr(Decoder, "step", traced)
    with as_on_a_gpu(model):
        model.cuda_graphs = False
        completions = generate(model, PROMPTS[:5], IDS[:5], replace(SAMPLED, max_new_tokens=4, **options))
    assert len(traces) > max(len(tokens) for tokens, _ in completions)  # They span a refill.
    assert sum("attention" in line for line in traces[0]) == 2
    for trace in traces[1:]:
        assert trace == traces[0]


def _rollouts(run, graphs):
    """Completions before and after a training step, which under ZeRO-3 moves the weights."""
    model, objective, examples = build_model(run), NextToken(run.seq_length), random_examples(8)
    load = Loader(model, objective, lambda indices: [examples[index] for index in indices]).load(range(8))
    completions = []
    for step in (1, 2):
        if graphs:
            with as_on_a_gpu(model, fewest_rows=2) as replays:
                completions += generate(model, PROMPTS, IDS, SAMPLED)
            assert model.cuda_graphs and len(replays) > 10
        else:
            completions += generate(model, PROMPTS, IDS, SAMPLED)
        train_step(model, objective, load.batches, load.totals, step, 1e-3)
    return completions


def test_graphs_give_the_uncaptured_samples_under_a_sliding_window():
    model = build_model(run_of(f"{LLAMA} --sliding-window 6"))
    expected = generate(model, PROMPTS, IDS, SAMPLED)
    with as_on_a_gpu(model, fewest_rows=2) as replays:
        assert_same(generate(model, PROMPTS, IDS, SAMPLED), expected)
    assert model.cuda_graphs and len(replays) > 10


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "--tp 2 --pp 2 --sequence-parallel", "--dp 2 --zero-stage 3"])
def test_graphs_give_the_uncaptured_samples_between_training_steps(layout):
    if "zero" in layout:
        pytest.importorskip("deepspeed")
    (expected,) = on_ranks(run_of(LLAMA), _rollouts, False)
    for completions in on_ranks(run_of(f"{LLAMA} {layout}"), _rollouts, True):
        assert_same(completions, expected)


def _reads_on_the_host(mlp, inputs, output):
    return output if output.isfinite().all() else 0 * output


def _differs_when_captured(mlp, inputs, output):
    return output * (1.01 if torch._C._len_torch_dispatch_stack() else 1)


def _with_a_faulty_block(run, hook):
    model = build_model(run)
    expected, build = generate(model, PROMPTS, IDS, SAMPLED), model.decoding_module

    def faulty():
        module = build()
        if model.mesh.tp.rank == model.mesh.tp.size - 1:
            module.layers["1"].mlp.register_forward_hook(hook)
        return module

    model.decoding_module = faulty
    with as_on_a_gpu(model):
        for _ in range(2):
            assert_same(generate(model, PROMPTS, IDS, SAMPLED), expected)
    return model.cuda_graphs


@pytest.mark.parametrize(
    ("hook", "cause"), [(_reads_on_the_host, "synchronizing"), (_differs_when_captured, "differs")]
)
def test_a_faulty_graph_falls_back_with_one_notice(capsys, hook, cause):
    assert not _with_a_faulty_block(run_of(LLAMA), hook)
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith("Decoding without CUDA graphs") and cause in notice


@pytest.mark.slow
@pytest.mark.parametrize("hook", [_reads_on_the_host, _differs_when_captured])
def test_tp_ranks_fall_back_together(hook):
    assert list(on_ranks(run_of(f"{LLAMA} --tp 2"), _with_a_faulty_block, hook)) == [False, False]


def test_the_cache_is_freed_without_garbage_collection(monkeypatch):
    model, step, caches = build_model(run_of(LLAMA)), Decoder.step, []
    monkeypatch.setattr(
        Decoder, "step", lambda self, shape: caches.append(weakref.ref(self.cache)) or step(self, shape)
    )
    gc.disable()
    try:
        with as_on_a_gpu(model):
            generate(model, PROMPTS[:2], IDS[:2], replace(SAMPLED, max_new_tokens=3))
        assert caches[0]() is None
    finally:
        gc.enable()


def _on_a_gpu(run):
    model = build_model(run)
    return generate(model, PROMPTS, IDS, SAMPLED), model.cuda_graphs


@pytest.mark.parametrize("tp", [pytest.param(tp, marks=NEEDS_GPU) for tp in (1, 2)])
def test_real_graphs_and_kernels_give_the_cpus_samples(tp):
    if torch.cuda.device_count() < tp:
        pytest.skip(f"needs {tp} GPUs")
    expected = generate(build_model(run_of(LLAMA)), PROMPTS, IDS, SAMPLED)
    for completions, captured in on_ranks(
        run_of(f"{LLAMA} --fp32 --kernels triton --tp {tp}"), _on_a_gpu, device="cuda"
    ):
        assert captured
        assert_same(completions, expected)
