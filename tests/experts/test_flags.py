"""The flags of sparse models, the three families' config.json, and where experts lie on the mesh."""

import json
import random
import shlex
from dataclasses import replace

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

from megalm.cli.main import main
from megalm.config.experts import dense_layers
from megalm.config.flags import flag_values
from megalm.distributed.layout import Layout
from megalm.distributed.sharding import EPRank, TPRank
from megalm.errors import UserError
from megalm.models.hf_config import from_hf, to_hf
from megalm.models.spec import active_parameter_count, model_flops, model_spec, parameter_count
from megalm.training.callbacks.checkpoint import changed_settings
from support.training import run_of

DENSE = "--arch llama --num-layers 4 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48 --vocab-size 99 "
SPARSE = DENSE + "--num-experts 12 "


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (SPARSE + "--ep 5", "Use --ep 1, 2, 3, 4, 6 or 12."),
        (SPARSE + "--ep 5 --dp 4", "Use --ep 1, 2 or 4."),
        (SPARSE + "--ep 3 --dp 2 --tp 2 --pp 3", "Use --ep 1, 2 or 4."),
        (DENSE + "--ep 2", "Use --ep 1,"),
        (SPARSE + "--ep 2 --zero-stage 2", "hold different experts. Use --ep 1, or --zero-stage 1"),
        (SPARSE + "--moe-router-topk 13", "Use --moe-router-topk 12 or less."),
        (SPARSE + "--moe-router-topk 1", "Add --moe-router-pre-softmax"),
        (SPARSE + "--arch gpt2", "Add --swiglu"),
        (SPARSE + "--arch gpt2 --swiglu", "Add --disable-bias-linear"),
        (SPARSE + "--moe-layer-freq [0]*4", "Use --moe-layer-freq 1."),
        (SPARSE + "--moe-layer-freq [1]*3", "a list of 4 zeros and ones"),
        (DENSE + "--moe-router-topk 2", "Add --num-experts"),
        (DENSE + "--moe-z-loss-coeff 0.1", "Add --num-experts"),
        (SPARSE + "--moe-router-load-balancing-type none --moe-aux-loss-coeff 0.1", "Drop one."),
        (SPARSE + "--moe-aux-loss-exact-iters 5", "without a balance loss"),
        (SPARSE + "--moe-router-bias-update-rate 0.1", "without --moe-router-enable-expert-bias"),
        (SPARSE + "--moe-router-enable-expert-bias --save run --export-to out", "works only in megalm"),
    ],
)
def test_refusals_name_a_value_that_works(flags, cure):
    with pytest.raises(UserError) as caught:
        run_of(flags)
    assert cure in str(caught.value)


@pytest.mark.parametrize(("flags", "dp"), [("--ep 4", 4), ("--ep 4 --tp 2", 2), ("--ep 2 --tp 4 --pp 2", 1)])
def test_dp_grows_to_fit_ep(flags, dp):
    assert run_of(SPARSE + flags).layout.dp == dp


def test_megatrons_micro_batch_loss_becomes_the_global_one_with_a_notice():
    run = run_of(SPARSE + "--moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 0.01")
    assert run.settings.balancing.balances_global_batch and "the global batch" in run.notices[-1]
    assert "nothing balances" in run_of(SPARSE).notices[-1]
    assert not run_of(SPARSE + "--moe-router-load-balancing-type none").notices


def test_a_balancing_type_without_a_coefficient_gets_a_notice():
    flags = SPARSE + "--moe-router-enable-expert-bias --moe-router-load-balancing-type seq_aux_loss"
    assert "adds no loss without --moe-aux-loss-coeff" in run_of(flags).notices[-1]
    assert not run_of(f"{flags} --moe-aux-loss-coeff 1e-4").notices


def test_a_resume_reports_a_balance_loss_that_was_dropped():
    stored = flag_values(run_of(SPARSE + "--moe-aux-loss-coeff 0.01").settings)
    assert changed_settings(run_of(SPARSE), {"settings": stored}) == ["--moe-aux-loss-coeff 0.01 -> 0.0"]


def test_a_sparse_arch_on_a_dense_start_points_to_upcycling(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    with pytest.raises(UserError, match="--num-experts alone"):
        run_of(f"--model-config {tmp_path} --arch mixtral")


@pytest.mark.parametrize("flags", [DENSE, SPARSE + "--moe-layer-freq 3 --moe-router-enable-expert-bias --ep 2"])
def test_the_printed_config_gives_the_same_run(flags, tmp_path, capsys):
    assert main(["pretrain", *shlex.split(flags), "--seq-length=32", "--global-batch-size=8", "--print-config"]) == 0
    (tmp_path / "run.yaml").write_text(capsys.readouterr().out)
    again, first = run_of(f"--config {tmp_path}/run.yaml"), run_of(flags)
    assert (again.config, again.layout) == (first.config, first.layout)


def test_layer_patterns_mean_what_python_makes_of_them():
    draw = random.Random(0)
    for _ in range(200):
        terms = [f"({draw.choices([0, 1], k=draw.randint(1, 3))}*{draw.randint(1, 4)})" for _ in range(3)]
        text = draw.choice(["{}", "2*({})", "({})*3"]).format("+".join(terms))
        marks = eval(text)
        assert dense_layers(text, len(marks)) == tuple(n for n, mark in enumerate(marks) if not mark)
    assert dense_layers("3", 5) == (1, 2, 4)


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "[2,1]", "[1]+1", "[1]*10**12", "[1]*999999999999", "len('')"])
def test_other_layer_patterns_are_refused(text):
    with pytest.raises(UserError, match="--moe-layer-freq takes"):
        dense_layers(text, 2)


@pytest.mark.parametrize(
    "entries",
    [
        dict(model_type="mixtral", router_jitter_noise=0.1),
        dict(model_type="mixtral", num_experts_per_tok=9),
        dict(model_type="olmoe", clip_qkv=8.0),
        dict(model_type="olmoe", norm_topk_prob="yes"),
        dict(model_type="qwen3_moe", num_experts=0),
        dict(model_type="qwen3_moe", decoder_sparse_step=0),
        dict(model_type="qwen3_moe", mlp_only_layers="0"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(entries):
    with pytest.raises(UserError, match=list(entries)[1]):
        from_hf(entries)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "olmoe"])
def test_a_reward_model_is_exported_only_as_a_class_that_transformers_has(model_type):
    config = replace(from_hf({"model_type": model_type}), num_labels=1)
    if model_type in CLASSIFIERS:
        assert to_hf(config, "float32")["architectures"] == [CLASSIFIERS[model_type]]
    else:
        with pytest.raises(UserError, match="no class with a scalar head"):
            to_hf(config, "float32")


def test_qwen3s_dense_layers_are_those_that_transformers_builds():
    sizes = dict(hidden_size=32, intermediate_size=8, moe_intermediate_size=4, vocab_size=9, num_experts=8)
    theirs = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    config = from_hf(json.loads(theirs.to_json_string()))
    for each in (theirs, transformers.AutoConfig.for_model(**to_hf(config, "float32"))):
        layers = transformers.AutoModel.from_config(each).layers
        assert config.moe_dense_layers == tuple(n for n, one in enumerate(layers) if not hasattr(one.mlp, "experts"))


def test_mfu_counts_the_active_parameters():
    mixtral = from_hf({"model_type": "mixtral"})
    assert (parameter_count(mixtral), active_parameter_count(mixtral)) == (46_702_792_704, 12_879_925_248)
    twice_as_wide = from_hf({"model_type": "mistral", "intermediate_size": 2 * 14336})
    assert model_flops(mixtral, [1], 1) - model_flops(twice_as_wide, [1], 1) == 6 * 32 * 8 * 4096  # The routers.


def test_ep_and_edp_groups_cut_each_stage_both_ways():
    layout = Layout(tp=2, cp=3, dp=2, pp=2, ep=4)
    assert layout.edp == 3
    for groups in (layout.ep_groups(), layout.edp_groups()):
        assert sorted(rank for group in groups for rank in group) == list(range(24))
        assert all(len({layout.coordinates(rank)["pp"] for rank in group}) == 1 for group in groups)
    places = {rank: place for group in layout.ep_groups() for place, rank in enumerate(group)}
    assert all(len({places[rank] for rank in group}) == 1 for group in layout.edp_groups())


@pytest.mark.parametrize("ep", [2, 3, 12])
def test_a_rank_holds_one_in_ep_of_the_experts(ep):
    spec = model_spec(run_of(SPARSE).config)
    held = [spec.parameters(TPRank(), [spec.single_stage], EPRank(rank, ep)).values() for rank in range(ep)]
    assert {sum(each.numel for each in specs if each.param.expert) for specs in held} == {4 * 12 * 3 * 32 * 48 // ep}
    names = [part.param.name for specs in held for each in specs if each.param.expert for part in each.slices]
    assert sorted(names) == sorted(name for name in spec.global_shapes if ".experts." in name)
