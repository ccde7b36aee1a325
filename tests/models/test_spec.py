"""What follows from the model spec: layers that differ, frozen parameters, and names that must match the modules."""

from dataclasses import dataclass, replace

import pytest
import torch

from megalm.data.batch import pack
from megalm.distributed.sharding import ParamSpec
from megalm.models.blocks import MLPSpec
from megalm.models.families import families
from megalm.models.spec import model_spec
from megalm.tasks.pretrain.task import NextToken
from megalm.training.step import train_step
from support.training import assemble, build_model, on_ranks, pieces_here, random_examples, run_of

MODEL = "--arch llama --num-layers 4 --hidden-size 16 --num-attention-heads 4 --vocab-size 211 --clip-grad 0 "


@dataclass(frozen=True)
class FrozenMLP(MLPSpec):
    def parameters(self):
        return [replace(param, trainable=False) for param in super().parameters()]


@dataclass(frozen=True)
class MisspeltMLP(MLPSpec):
    def parameters(self):
        return [replace(param, name=param.name.replace("down", "dwon")) for param in super().parameters()]


@dataclass(frozen=True)
class MLPWithSpare(MLPSpec):
    def parameters(self):
        return [*super().parameters(), ParamSpec("spare", (3,))]


def use_in_odd_layers(kind):
    """On a rank. The odd layers get a wider MLP of this kind, and no rotary embedding."""

    def layer(standard, number):
        ffn = kind(16, 50, "swiglu", False, 0.02, 0.02)
        return replace(standard, ffn=ffn, attention=replace(standard.attention, rope=None)) if number % 2 else standard

    families()["llama"] = replace(families()["llama"], layer=layer)
    model_spec.cache_clear()


def one_step(run, kind):
    use_in_odd_layers(kind)
    model, examples = build_model(run), random_examples(4)
    before = pieces_here(model)
    batches = [pack([example], model.mesh) for example in examples[model.mesh.dp.rank :: model.mesh.dp.size]]
    train_step(model, NextToken(32), batches, [100.0], 1, 1e-2)
    return before, pieces_here(model)


def state_around_a_step(flags, kind):
    return [assemble(ranks) for ranks in zip(*on_ranks(run_of(MODEL + flags), one_step, kind), strict=True)]


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --sequence-parallel --pp 2 --pipeline-schedule zero-bubble --dp 2",
        pytest.param("--dp 2 --zero-stage 2", marks=pytest.mark.slow),
        "--dp 2 --zero-stage 3",
    ],
)
def test_frozen_parameters_stay_and_have_no_state_and_the_others_train_as_before(flags):
    if "--zero-stage" in flags:
        pytest.importorskip("deepspeed")
    initial, trained = state_around_a_step("", MLPSpec)
    _, result = state_around_a_step(flags, FrozenMLP)
    frozen = {name for name in initial["weight"] if name.startswith(("layers.1.mlp.", "layers.3.mlp."))}
    assert len(frozen) == 6 and initial["weight"]["layers.1.mlp.up.weight"].shape == (50, 16)
    weights = trained["weight"] | {name: initial["weight"][name] for name in frozen}
    torch.testing.assert_close(result["weight"], weights, atol=1e-6, rtol=0)
    moments = {name: moment for name, moment in trained["exp_avg"].items() if name not in frozen}
    torch.testing.assert_close(result["exp_avg"], moments, atol=1e-7, rtol=0)


def build_error(run, kind):
    use_in_odd_layers(kind)
    with pytest.raises(KeyError) as error:
        build_model(run)
    return str(error.value)


@pytest.mark.parametrize(("kind", "named"), [(MisspeltMLP, "layers.1.mlp.down"), (MLPWithSpare, "layers.1.mlp.spare")])
def test_a_spec_and_a_module_that_disagree_do_not_build(kind, named):
    assert named in on_ranks(run_of(MODEL), build_error, kind)[0]
