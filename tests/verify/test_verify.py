from dataclasses import replace

import numpy as np
import pytest
import torch

from megalm.distributed import tensor_parallel as layers
from megalm.distributed.sharding import ParamSpec
from megalm.models.initialization import initialise
from megalm.models.spec import parameter_count
from megalm.optim import grad_sync, zero
from megalm.optim.optimizers import Muon
from megalm.training import loader
from megalm.verify.plain import PlainDecoder
from megalm_kernels import Segments
from support.models import tiny_model
from support.oracle import canonical, loss_of
from support.training import random_examples, run_of
from support.verify import SMALL, trial_of, verdict

LLAMA_405B = (
    "--arch llama --num-layers 126 --hidden-size 16384 --ffn-hidden-size 53248 --num-attention-heads 128 "
    "--num-query-groups 8 --vocab-size 128256 --seq-length 8192 --global-batch-size 2048 "
)


YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=100.0)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)


@pytest.mark.parametrize(
    ("family", "rope"), [("gpt2", None), ("neox", None), ("qwen2", YARN), ("qwen3", None), ("llama", LLAMA3)]
)
def test_the_plain_model_is_transformers(family, rope, tmp_path):
    model = tiny_model(family, tmp_path, **({"rope_parameters": dict(rope)} if rope else {}))
    plain = PlainDecoder(run_of(f"--init-from {tmp_path}").config, canonical(model))
    examples = random_examples(1, masks=True)
    torch.testing.assert_close(plain.loss(examples[0]) / examples[0].weights.sum(), loss_of(model, examples))


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --pp 2 --sequence-parallel --pipeline-schedule zero-bubble --clip-grad 0.01",
        "--arch qwen3 --num-query-groups 1 --cp 2 --dp 2 --prefix-lm --reset-attention-mask --checkpoint-activations",
        "--arch neox --tp 2 --bf16",
        "--arch phi3 --tp 2 --lora-rank 3 --lora-alpha 5 --bf16",
        pytest.param(
            "--arch mixtral --lora-rank 3 --optimizer muon --dp 2 --ep 2 "
            "--moe-router-enable-expert-bias --moe-router-score-function sigmoid",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "--arch llama --cp 3 --prefix-lm --reset-attention-mask --sliding-window 9 --bf16", marks=pytest.mark.slow
        ),
        "--pp 2 --fp16 --initial-loss-scale 1e7",
        pytest.param("--arch llama --dp 2 --deepspeed --zero-stage 3", marks=pytest.mark.slow),
        pytest.param("--arch llama --dp 4 --zero-group-size 2", marks=pytest.mark.slow),
        pytest.param("--cp 2 --dp 2 --deepspeed --zero-stage 3 --zero-group-size 2", marks=pytest.mark.slow),
    ],
)
def test_sound_layouts_agree(flags):
    if "--deepspeed" in flags:
        pytest.importorskip("deepspeed")
    assert verdict(SMALL + flags) == 0


def skip_all_reduces_over(group_name):
    init = grad_sync.GradSync.__init__

    def skipping(self, gradients, mesh):
        init(self, gradients, mesh)
        self.all_reduces = [each for each in self.all_reduces if each.group is not getattr(mesh, group_name)]

    grad_sync.GradSync.__init__ = skipping


def replicas_drift():
    skip_all_reduces_over("tp")


def tied_embeddings_part():
    skip_all_reduces_over("embedding")


def norm_counts_copies():
    init = grad_sync.GradSync.__init__

    def counting_twice(self, gradients, mesh):
        init(self, gradients, mesh)
        self.counted += [view for view in self.counted if view.dim() == 1]

    grad_sync.GradSync.__init__ = counting_twice


def gradients_not_cleared():
    step = zero.NativeBackend.step

    def keeping(self, lr, scale):
        kept = self.gradients["layers.1.mlp.down.weight"].clone()
        norm = step(self, lr, scale)
        self.gradients["layers.1.mlp.down.weight"].copy_(kept)
        return norm

    zero.NativeBackend.step = keeping


def mean_of_means():
    load = loader.Loader.load

    def by_replica(self, *arguments):
        result = load(self, *arguments)
        return replace(result, totals=[2 * sum(float(batch.weights.sum()) for batch in result.batches)])

    loader.Loader.load = by_replica


def mask_dropped():
    build = Segments.build
    Segments.build = lambda offsets, *_: build(np.array([0, offsets[-1]]))


def bias_added_on_every_rank():
    forward = layers.RowParallelLinear.forward
    layers.RowParallelLinear.forward = lambda self, *inputs: forward(self, *inputs) + self.bias.detach()


def everything_decays():
    ParamSpec.optimizer_group = "matrices"


def muon_scales_by_the_shard():
    factor = Muon.factor
    build = zero.ShardedMuon.__init__

    def with_halved_shapes(self, *arguments):
        Muon.factor = lambda rule, shape: factor(rule, (shape[0] // 2, shape[1]))
        build(self, *arguments)
        Muon.factor = factor

    zero.ShardedMuon.__init__ = with_halved_shapes


def streams_depend_on_the_rank():
    from megalm.training.model import Model

    def by_rank(self):
        initialise((p for p in self.backend.shards() if p.kind == "weight"), self.specs, 1234 + self.mesh.pp.rank)

    Model.initialise = by_rank


@pytest.mark.parametrize(
    ("fault", "flags", "named"),
    [
        (replicas_drift, "--tp 2 --sequence-parallel", "step 1. First, the gradient of norm.bias "),
        (replicas_drift, "--tp 2 --sequence-parallel --bf16", "step 1. First, the gradient of norm.bias "),
        (tied_embeddings_part, "--pp 2", "step 1. First, the gradient of embedding.weight "),
        (norm_counts_copies, "--tp 2", "step 1. First, the gradient norm "),
        (gradients_not_cleared, "", "step 2. First, the gradient of layers.1.mlp.down.weight "),
        (mean_of_means, "--dp 2", "step 1. First, the gradient of norm.bias "),
        (mask_dropped, "--reset-attention-mask", "step 1. First, the gradient of norm.bias "),
        (bias_added_on_every_rank, "--tp 2", "step 1. First, the gradient of norm.bias "),
        (everything_decays, "", "step 1. First, the update of layers.0.attention_norm.weight "),
        (muon_scales_by_the_shard, "--tp 2 --optimizer muon", "step 1. First, the update of layers.0.mlp.up.weight "),
        pytest.param(
            muon_scales_by_the_shard,
            "--optimizer muon --bf16",
            "the update of layers.0.mlp.up.weight ",
            marks=pytest.mark.slow,
        ),
        (streams_depend_on_the_rank, "--pp 2", "before the first step. First, the ranks' copies of embedding.weight "),
    ],
)
def test_faults_are_named(fault, flags, named):
    assert named in str(verdict(SMALL + flags, fault))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --pp 2 --dp 2",
        "--arch mixtral --num-query-groups 2 --num-experts 4 --ep 2 --tp 2 --dp 2",
        "--arch llama --bf16 --tp 2 --no-muon-nesterov --muon-scale-mode unit_rms_norm",
        "--fp16 --dp 2 --deepspeed --zero-stage 3 --muon-momentum 0.5",
    ],
)
def test_muon_agrees(flags):
    if "--deepspeed" in flags:
        pytest.importorskip("deepspeed")
    assert verdict(f"{SMALL} --optimizer muon {flags}") == 0


@pytest.mark.slow
def test_a_start_and_data_are_used_and_nothing_is_written(tmp_path, capfd):
    from megalm.data.builtin_corpus import write_bytes

    tiny_model("gpt2", tmp_path / "model", vocab_size=257, resid_pdrop=0.1)
    data = write_bytes(tmp_path / "text")
    flags = f"--init-from {tmp_path}/model --data-path {data} --data-cache-path {tmp_path}/cache --seq-length 16 "
    flags += f"--global-batch-size 2 --tp 2 --cpu --save {tmp_path}/out/run --metrics-file {tmp_path}/out/metrics"
    assert verdict(flags) == 0
    out = capfd.readouterr().out
    assert "dropout is turned off" in out and "--save, --metrics-file" in out and "agrees" in out
    assert "random tokens" not in out and "shrunk" not in out and not (tmp_path / "out").exists()


def test_shrinking_keeps_the_layout_and_what_is_awkward():
    flags = LLAMA_405B + "--tp 16 --pp 4 --cp 2 --dp 2 --ffn-hidden-size 53251 --seq-length 8191"
    real, small = trial_of(flags + " --no-shrink"), trial_of(flags)
    assert parameter_count(real.config) > 4e11 and "shrunk" in small.notices[-1]
    assert small.layout == real.layout and small.config.num_layers < 9 and small.config.hidden_size <= 2048
    assert (small.config.num_attention_heads, small.config.num_query_groups) == (128, 8)
    assert (small.config.ffn_hidden_size % 16, small.config.vocab_size % 1024, small.seq_length % 32) == (3, 256, 31)
    assert len(set(small.settings.layout.pipeline_layers)) > 1


def test_shrinking_keeps_the_strategy_that_the_length_chose():
    small = trial_of(LLAMA_405B + "--cp 32 --seq-length 1048576")
    assert small.seq_length < 1000 and (small.layout.ulysses, small.layout.ring) == (8, 4)


def test_a_shrunk_model_runs():
    assert (
        verdict("--arch neox --hidden-size 4096 --num-layers 33 --vocab-size 50277 --pp 2 --verify-steps 1 --cpu") == 0
    )
