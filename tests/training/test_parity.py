"""The layout changes speed and memory, never the result: each is held to transformers in one process."""

import functools

import pytest
import torch

from support.models import FAMILIES, tiny_model
from support.oracle import reference_steps
from support.training import assert_same, random_examples, run_steps

VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "tied": ("llama", dict(tie_word_embeddings=True, num_hidden_layers=5, attention_bias=True, mlp_bias=True)),
    "deep": ("gpt2", dict(n_layer=8)),
    "one-kv": ("llama", dict(num_key_value_heads=1)),
    "thirds": ("llama", dict(num_attention_heads=9, num_key_value_heads=3, hidden_size=45)),
    "wide": ("llama", dict(num_attention_heads=16, hidden_size=48)),
    "serial": ("neox", dict(use_parallel_residual=False)),
    "linear": ("llama", dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=500.0))),
    "llama3": (
        "llama",
        dict(
            head_dim=16,
            rope_parameters=dict(rope_type="llama3", factor=8.0, rope_theta=100.0, original_max_position_embeddings=32)
            | dict(low_freq_factor=1.0, high_freq_factor=4.0),
        ),
    ),
    "yarn": (
        "llama",
        dict(
            head_dim=16,
            rope_parameters=dict(rope_type="yarn", factor=2.0, original_max_position_embeddings=32, rope_theta=100.0),
        ),
    ),
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    @functools.cache
    def reference(variant, masks, clip):
        folder, (family, changes) = tmp_path_factory.mktemp(variant), VARIANTS[variant]
        examples = random_examples(16, masks=masks)
        return folder, examples, reference_steps(tiny_model(family, folder, **changes), examples, clip=clip)

    def compare(variant, flags, masks=True, clip=1.0, tolerance=1e-5, **options):
        folder, examples, expected = reference(variant, masks, clip)
        result = run_steps(f"--init-from {folder} --clip-grad {clip} {flags}", examples, **options)
        assert_same(result, expected, tolerance)
        return result

    return compare


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_process(check, variant):
    check(variant, "", masks=False, clip=1e6)


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("gpt2", "--micro-batch-size 1 --logit-block-size 7"),
        ("gpt2", "--tp 2"),
        ("gpt2", "--tp 8 --sequence-parallel"),  # Half of the ranks hold only filler vocabulary.
        ("neox", "--tp 4 --sequence-parallel --checkpoint-activations"),
        ("llama", "--tp 4"),
        ("one-kv", "--tp 2 --dp 2 --sequence-parallel"),
        ("thirds", "--tp 3 --sequence-parallel"),
        ("qwen3", "--tp 4 --micro-batch-size 4"),
        ("gpt2", "--pp 3 --micro-batch-size 1"),
        ("tied", "--pp 4 --micro-batch-size 4"),  # Fewer micro-batches than stages.
        ("tied", "--pp 3 --pipeline-layers 0 5 0"),
        ("gpt2", "--dp 4 --zero-stage 0 --micro-batch-size 1"),
        ("llama", "--dp 8"),  # One replica has nothing to score.
        ("gpt2", "--tp 2 --pp 2 --dp 2 --sequence-parallel --micro-batch-size 1"),
        ("neox", "--tp 2 --pp 2 --dp 2 --sequence-parallel"),
        ("tied", "--tp 2 --pp 2 --dp 2 --sequence-parallel --checkpoint-activations"),
        ("qwen2", "--tp 2 --pp 2 --dp 2 --zero-stage 0"),
    ],
)
def test_layouts(check, variant, flags):
    check(variant, flags)


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("deep", "--pp 4 --pipeline-schedule interleaved --micro-batch-size 1"),
        ("tied", "--pp 2 --dp 2 --tp 2 --sequence-parallel --pipeline-schedule interleaved --micro-batch-size 1"),
        ("deep", "--pp 3 --pipeline-schedule interleaved --micro-batch-size 2"),
        ("deep", "--pp 4 --pipeline-schedule zero-bubble --micro-batch-size 1"),
        ("tied", "--pp 2 --dp 2 --tp 2 --sequence-parallel --pipeline-schedule zero-bubble --micro-batch-size 1"),
        ("one-kv", "--pp 2 --tp 2 --pipeline-schedule zero-bubble --checkpoint-activations --mlp-tiles 2"),
        ("gpt2", "--tp 2 --sequence-parallel --recompute-granularity selective"),
        ("neox", "--recompute-granularity selective --mlp-tiles 3"),
        ("llama", "--pp 2 --pipeline-schedule zero-bubble --recompute-granularity selective"),
    ],
)
def test_schedules_and_recomputation(check, variant, flags):
    check(variant, flags)


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("llama", "--cp 2"),
        ("gpt2", "--cp 4 --micro-batch-size 1"),
        ("llama", "--cp 8 --micro-batch-size 1"),  # Fewer KV heads than ranks, and ranks with nothing to score.
        ("qwen3", "--cp 2 --tp 2"),
        ("llama", "--cp 4 --tp 2 --sequence-parallel"),
        ("tied", "--cp 2 --tp 2 --pp 2 --sequence-parallel"),
        ("neox", "--cp 4 --pp 2 --zero-stage 0"),
        ("gpt2", "--cp 2 --dp 2 --pp 2 --pipeline-schedule zero-bubble"),
        ("llama", "--cp 4 --dp 2 --checkpoint-activations --offload-activations --mlp-tiles 3"),
    ],
)
def test_context_parallelism(check, variant, flags):
    check(variant, flags)


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("tied", "--tp 2 --dp 2 --sequence-parallel --checkpoint-activations --mlp-tiles 2"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gpt2", "--tp 4"),
                ("gpt2", "--tp 8 --sequence-parallel --recompute-granularity selective"),
                ("thirds", "--tp 3 --sequence-parallel --mlp-tiles 3"),
                ("deep", "--tp 2 --cp 2 --pp 2 --sequence-parallel --pipeline-schedule interleaved"),
                ("tied", "--tp 2 --pp 2 --dp 2 --sequence-parallel --pipeline-schedule zero-bubble"),
                ("llama", "--tp 2 --pp 2 --pipeline-schedule zero-bubble --checkpoint-activations"),
                ("tied", "--tp 2 --dp 2 --sequence-parallel --zero-stage 3 --checkpoint-activations"),
                ("tied", "--tp 2 --dp 2 --sequence-parallel --zero-stage 2"),
            ]
        ),
    ],
)
def test_chunked_collectives(check, variant, flags):
    check(variant, f"--tp-comm-chunks 3 {flags}")


@pytest.mark.slow
@pytest.mark.parametrize("partner", ["--tp 2 --sequence-parallel", "--tp 2", "--pp 2", "--dp 2"])
def test_eight_context_ranks_with_a_partner(check, partner):
    check("wide", f"--cp 8 {partner}")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("gpt2", "--tp 2 --checkpoint-activations"),
        ("tied", "--tp 2 --pp 2 --cp 2 --sequence-parallel --pipeline-schedule interleaved"),
        ("neox", "--dp 2 --mlp-tiles 2"),
        ("llama", "--pp 2 --micro-batch-size 1 --checkpoint-activations --offload-activations"),
        ("gpt2", "--tp 2 --sequence-parallel --tp-comm-chunks 3 --mlp-tiles 2"),
        ("llama", "--tp 2 --sequence-parallel --no-tp-comm-overlap"),
    ],
)
def test_compiled(check, variant, flags):
    check(variant, f"--compile {flags}", timeout=800)


@pytest.mark.parametrize("flags", ["--tp 2 --pp 2 --dp 2 --sequence-parallel", "--dp 2 --zero-stage 0"])
def test_a_tiny_limit_really_clips(check, flags):
    result = check("gpt2", flags, clip=1e-3)
    assert torch.cat([tensor.flatten() for tensor in result.gradients.values()]).norm() == pytest.approx(1e-3, rel=1e-4)


def needs_gpus(ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "variant", "flags"),
    [
        (1, "gpt2", "--kernels triton"),
        (1, "neox", "--kernels triton --checkpoint-activations --offload-activations"),
        (1, "qwen3", "--kernels triton"),
        (2, "tied", "--pp 2 --pipeline-schedule zero-bubble"),
        (2, "gpt2", "--tp 2 --sequence-parallel"),
        (2, "gpt2", "--tp 2 --sequence-parallel --tp-comm-chunks 3"),
        (2, "llama", "--cp 2"),
    ],
)
def test_on_gpus(check, ranks, variant, flags):
    needs_gpus(ranks)
    check(variant, flags, device="cuda")


@pytest.mark.parametrize(
    ("device", "ranks", "flags"),
    [
        ("cpu", 8, "--tp 2 --pp 2 --dp 2 --sequence-parallel"),
        *(
            pytest.param("cuda", *case, marks=pytest.mark.gpu)
            for case in [(1, "--kernels triton"), (1, "--compile"), (2, "--cp 2")]
        ),
    ],
)
def test_bf16_follows_fp32_and_keeps_updates_too_small_for_it(tmp_path, device, ranks, flags):
    needs_gpus(ranks * (device == "cuda"))
    oracle, examples = tiny_model("llama", tmp_path), random_examples(8, masks=True)
    result = run_steps(f"--init-from {tmp_path} --bf16 --lr 1e-5 {flags}", examples, device=device)
    expected = reference_steps(oracle, examples)
    # bf16 rounds by up to 2**-8, and a gradient passes through a few dozen roundings of either sign.
    assert result.losses == pytest.approx(expected.losses, rel=2**-8)
    for name, gradient in expected.gradients.items():
        assert (result.gradients[name] - gradient).norm() < 8 * 2**-8 * gradient.norm(), name
    moved = (result.weights["norm.weight"] - oracle.model.norm.weight).abs()
    assert 0 < moved.max() < 2e-5
