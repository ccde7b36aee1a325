"""`megalm verify` on sparse models, and the silent faults of other trainers that it must catch."""

import pytest
import torch

from megalm.models.moe import router
from megalm.optim import grad_sync, zero
from megalm.training import balancer
from megalm.verify.plain import PlainDecoder
from support.models import SPARSE_FAMILIES, tiny_model
from support.oracle import canonical, loss_of
from support.training import random_examples, run_of
from support.verify import SMALL, trial_of, verdict

pytestmark = pytest.mark.slow
SPARSE = SMALL + "--arch mixtral --moe-ffn-hidden-size 9 --moe-aux-loss-coeff 0.01 "
BIASED = "--moe-router-enable-expert-bias --moe-router-score-function sigmoid --moe-shared-expert-intermediate-size 7 "


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_the_plain_model_is_transformers(family, tmp_path):
    model, examples = tiny_model(family, tmp_path), random_examples(1, masks=True)
    plain = PlainDecoder(run_of(f"--init-from {tmp_path}").config, canonical(model))
    torch.testing.assert_close(plain.loss(examples[0]) / examples[0].weights.sum(), loss_of(model, examples))


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --dp 2 --ep 4 --moe-z-loss-coeff 0.01 --checkpoint-activations --moe-aux-loss-exact-iters 1",
        BIASED + "--cp 2 --pp 2 --ep 2 --moe-router-load-balancing-type seq_aux_loss --moe-layer-freq 2",
        BIASED + "--ep 2 --bf16",
        BIASED + "--tp 2 --dp 2 --ep 2 --optimizer muon",
        "--tp 2 --dp 2 --optimizer muon",
        "--arch olmoe --num-experts 16 --tp 2 --ep 2 --sequence-parallel --fp16 --initial-loss-scale 1e7",
        BIASED + "--dp 2 --deepspeed --zero-stage 3 --bf16",
    ],
)
def test_sound_layouts_agree(flags):
    assert verdict(SPARSE + flags) == 0


def test_a_large_model_shrinks_to_few_experts():
    small = trial_of("--arch qwen3_moe --num-layers 48 --hidden-size 2048 --vocab-size 151936 --ep 8 --cpu").config
    assert (small.num_experts, small.moe_router_topk, small.num_layers) == (16, 4, 2)


def expert_gradients_times_ep():
    start = zero.FlatBucket.start_reduction

    def scaled(self):
        self.gradients.mul_(2 if self.group.role == "edp" else 1)
        start(self)

    zero.FlatBucket.start_reduction = scaled


def experts_left_out_of_the_norm():
    init = grad_sync.GradSync.__init__
    grad_sync.GradSync.__init__ = lambda self, gradients, mesh: init(
        self, [each._replace(owned=each.owned and not each.spec.param.expert) for each in gradients], mesh
    )


def balance_gradient_times_tp():
    start = balancer.Balancer.start_step
    balancer.Balancer.start_step = lambda self, batches, step, scale, forward: start(
        self, batches, step, scale * self.mesh.tp.size, forward
    )


def padding_counted():
    count = router.Router._count

    def with_padding(self, logits, probabilities, picks, routing):
        return count(self, logits, probabilities, logits.topk(self.spec.top_k).indices, routing)

    router.Router._count = with_padding


def counts_without_the_bias():
    """The counts are not those of the real routes."""
    padding_counted()


def bias_ignored():
    init = router.Router.__init__

    def unbiased(self, *arguments):
        init(self, *arguments)
        self.expert_bias = None

    router.Router.__init__ = unbiased


def load_of_this_rank_alone():
    def local(self):
        sums = self.sums.clone()
        self.sums.zero_()
        return sums

    balancer.Balancer._reduced_sums = local


@pytest.mark.parametrize(
    ("fault", "flags", "named"),
    [
        (expert_gradients_times_ep, "--ep 2", "First, the gradient of layers.2.mlp.experts."),
        (experts_left_out_of_the_norm, "--ep 2", "First, the gradient norm "),
        (balance_gradient_times_tp, "--tp 2 --ep 2", "First, the gradient of layers.2.mlp.router.weight "),
        (padding_counted, "--tp 2", "First, the gradient of layers.2.mlp.router.weight "),
        (counts_without_the_bias, BIASED, "First, the gradient of layers.2.mlp.router.weight "),
        (bias_ignored, BIASED, "First, the routing of layers.0 "),
        (load_of_this_rank_alone, "--ep 2", "First, the gradient of layers.2.mlp.router.weight "),
    ],
)
def test_silent_faults_are_caught(fault, flags, named):
    assert named in verdict(SPARSE + flags, fault)
