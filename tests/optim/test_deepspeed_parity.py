"""Each ZeRO stage, with and without offload and on any layout, is held to transformers in one process."""

import functools
import json

import pytest
import torch

from support.models import tiny_model
from support.oracle import reference_steps
from support.training import assert_same, random_examples, run_steps

pytest.importorskip("deepspeed")

CLIP = 0.25
VARIANTS = {
    **{family: (family, {}) for family in ("gpt2", "neox", "llama", "qwen3")},
    "tied": ("llama", dict(tie_word_embeddings=True, num_hidden_layers=5, attention_bias=True, mlp_bias=True)),
    "one-kv": ("llama", dict(num_key_value_heads=1)),
}
PLAIN = ["--deepspeed --zero-stage 1", "--zero-stage 2", "--zero-stage 3"]
OFFLOADED = [
    "--zero-stage 1 --offload-optimizer",
    "--zero-stage 2 --offload-optimizer",
    "--zero-stage 3 --offload-optimizer --offload-parameters",
]
STAGES = ["--deepspeed --zero-stage 0", *PLAIN, *OFFLOADED, "--offload-parameters"]
CUBE = "--tp 2 --pp 2 --dp 2 --sequence-parallel --micro-batch-size 1"


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    @functools.cache
    def reference(variant):
        folder, (family, changes) = tmp_path_factory.mktemp(variant), VARIANTS[variant]
        examples = random_examples(24, masks=True)  # Three steps: stage 3 prefetches only once it has a trace.
        expected = reference_steps(tiny_model(family, folder, **changes), examples, clip=CLIP)
        assert min(expected.norms) > CLIP
        return folder, examples, expected

    def compare(variant, flags, **options):
        folder, examples, expected = reference(variant)
        assert_same(run_steps(f"--init-from {folder} --clip-grad {CLIP} {flags}", examples, **options), expected)

    return compare


@pytest.mark.parametrize("stage", PLAIN + OFFLOADED)
def test_each_stage_under_tensor_pipeline_and_data_parallelism(check, stage):
    check("gpt2", f"{stage} {CUBE}")


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("gpt2", "--zero-stage 3"),
        ("tied", "--deepspeed --zero-stage 0 --dp 2 --pp 2"),
        ("one-kv", "--zero-stage 2 --tp 2 --dp 2"),
        ("tied", "--zero-stage 3 --cp 2 --checkpoint-activations --offload-activations --mlp-tiles 2"),
        ("tied", "--zero-stage 3 --pp 2 --dp 2 --pipeline-schedule interleaved --recompute-granularity selective"),
    ],
)
def test_layouts(check, variant, flags):
    check(variant, flags)


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("neox", "--micro-batch-size 2"),
        ("llama", "--dp 8"),  # One replica has nothing to score.
        ("llama", "--cp 2 --micro-batch-size 2"),
        ("gpt2", "--cp 4 --pp 2"),
        ("llama", "--cp 8 --micro-batch-size 4"),
        ("qwen3", "--tp 4 --dp 2 --micro-batch-size 2 --recompute-granularity selective --mlp-tiles 2"),
        ("tied", f"{CUBE} --pipeline-schedule interleaved --checkpoint-activations"),
        ("tied", "--pp 3 --dp 2 --pipeline-layers 0 5 0 --micro-batch-size 1"),
    ],
)
def test_every_stage_on_every_axis(check, stage, variant, layout):
    check(variant, f"{stage} {layout}")


@pytest.mark.slow
@pytest.mark.parametrize("stage", PLAIN + OFFLOADED)
@pytest.mark.parametrize(
    "tuning",
    [
        dict(overlap_comm=True, round_robin_gradients=True, reduce_bucket_size=5e8, stage3_max_reuse_distance=1e9),
        dict(contiguous_gradients=False, sub_group_size=1e3, stage3_param_persistence_threshold=0),
        dict(reduce_scatter=False, reduce_bucket_size=1000, allgather_bucket_size=100, stage3_max_live_parameters=1),
        dict(use_multi_rank_bucket_allreduce=False, allgather_partitions=False, stage3_prefetch_bucket_size=5e7),
    ],
)
def test_a_files_tuning_does_not_change_the_result(check, tmp_path, stage, tuning):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": tuning}))
    check("gpt2", f"{stage} --pp 2 --dp 2 --micro-batch-size 1 --deepspeed_config {tmp_path}/ds.json")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "flags",
    [
        "--zero-stage 2 --dp 2",
        "--zero-stage 3 --dp 2",
        "--zero-stage 3 --dp 2 --tp 2 --sequence-parallel --tp-comm-chunks 2",
    ],
)
def test_compiled(check, flags):
    check("llama", f"--compile {flags}", timeout=800)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (2, "--dp 2"), (2, "--pp 2"), (2, "--tp 2 --sequence-parallel")]
)
def test_on_gpus(check, stage, ranks, layout):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")
    check("gpt2", f"{stage} {layout} --micro-batch-size 2", device="cuda")
