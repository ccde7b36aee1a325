"""Released models' config.json, and the model flags on every family."""

import copy
import json
from dataclasses import asdict, replace

import pytest
import torch
import transformers

from megalm.checkpoint.hf.names import their_tensors
from megalm.checkpoint.load import open_model
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.families import families
from megalm.models.hf_config import from_hf, to_hf
from megalm.models.rope import Rotary
from megalm.models.spec import model_spec
from support.models import RECENT_FAMILIES, tiny_model
from support.oracle import canonical
from support.training import assemble, build_model, on_ranks, pieces_here, run_of, stored
from support.verify import SMALL, trial_of, verdict

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=8192, attention_factor=1.2079441541679836)
OLMO_3 = dict(model_type="olmo3", vocab_size=100278, max_position_embeddings=65536, rms_norm_eps=1e-6)
# The published settings, less those that are transformers' defaults. LongRoPE's factors are made up.
PUBLISHED = {
    "gemma-3-270m": dict(model_type="gemma3_text", hidden_size=640, intermediate_size=2048, num_hidden_layers=18)
    | dict(num_attention_heads=4, num_key_value_heads=1, sliding_window=512, vocab_size=262144)
    | dict(layer_types=([SLIDING] * 5 + [FULL]) * 3, use_bidirectional_attention=False, attn_logit_softcapping=None)
    | dict(rope_parameters={FULL: dict(rope_type="default", rope_theta=1e6), SLIDING: dict(rope_theta=1e4)}),
    "gemma-3-27b": dict(model_type="gemma3_text", hidden_size=5376, intermediate_size=21504, num_hidden_layers=62)
    | dict(num_attention_heads=32, num_key_value_heads=16, head_dim=128, query_pre_attn_scalar=168, sliding_window=1024)
    | dict(rope_scaling=dict(factor=8.0, rope_type="linear"), rope_local_base_freq=10000, sliding_window_pattern=6),
    "OLMo-2-1B": dict(model_type="olmo2", hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    | dict(num_attention_heads=16, rms_norm_eps=1e-6, rope_scaling=None, rope_theta=500000, vocab_size=100352),
    "Olmo-3-7B": OLMO_3 | dict(rope_theta=500000, rope_scaling=YARN | dict(beta_fast=32, beta_slow=1)),
    "Phi-3-mini-4k": dict(model_type="phi3", sliding_window=2047, rope_scaling=None, attention_bias=False),
    "Phi-4-mini": dict(model_type="phi3", num_attention_heads=24, num_key_value_heads=8, partial_rotary_factor=0.75)
    | dict(max_position_embeddings=131072, original_max_position_embeddings=4096, sliding_window=262144)
    | dict(tie_word_embeddings=True, vocab_size=200064, full_attn_mod=1, interpolate_factor=1, lm_head_bias=False)
    | dict(rope_scaling=dict(type="longrope", short_factor=[1.0] * 48, long_factor=[1 + n for n in range(48)])),
    "SmolLM3-3B": dict(model_type="smollm3", max_position_embeddings=65536, rope_theta=5e6, pretraining_tp=2)
    | dict(layer_types=[FULL] * 36, no_rope_layers=[1, 1, 1, 0] * 9, max_window_layers=28, use_sliding_window=False),
}
PHI = PUBLISHED["Phi-4-mini"]
SIZES = "--num-layers 7 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 "
slow = pytest.mark.slow


def assert_described_alike(config, entries):
    """transformers' model of this config.json has the tensors, windows, scales and angles of megalm's `config`."""
    settings = transformers.CONFIG_MAPPING[entries["model_type"]].from_dict(copy.deepcopy(entries))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert {name: tensor.shape for name, tensor in their_tensors(config).items()} == shapes
    rotary, positions = type(model.model.rotary_emb)(settings), torch.tensor([1, 7])
    for number, (ours, theirs) in enumerate(zip(model_spec(config).layers, model.model.layers, strict=True)):
        ours, theirs = ours.attention, theirs.self_attn
        assert ours.window == getattr(theirs, "sliding_window", getattr(settings, "sliding_window", None))
        assert (ours.scale or ours.head_size**-0.5) == theirs.scaling
        assert bool(ours.rope) == bool(getattr(theirs, "use_rope", True))
        kind = [settings.layer_types[number]] if isinstance(rotary.rope_type, dict) else []
        if ours.rope:
            angles = [table[0].chunk(2, 1)[0] for table in rotary(torch.zeros(1), positions[None], *kind)]
            torch.testing.assert_close(list(Rotary(ours.rope, "cpu")(positions)), angles, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_and_its_export_describe_transformers_model(name):
    config = from_hf(PUBLISHED[name])
    assert_described_alike(config, PUBLISHED[name])
    assert_described_alike(config, json.loads(json.dumps(to_hf(config, "float32"))))
    assert ModelConfig.from_json(json.loads(json.dumps(asdict(config)))) == config


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "allenai/OLMo-2-0425-1B-Instruct"])
def test_configs_on_the_hub(name):
    source = open_model(name, weights=False)
    assert_described_alike(source.config, json.loads((source.folder / "config.json").read_text()))


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--arch {family}" for family in RECENT_FAMILIES),
        "--arch gemma3 --sliding-window 0 --final-logit-softcapping 30",
        "--arch gemma3 --window-attn-skip-freq 0 --rotary-base 1e6",
        "--arch gemma3 --window-attn-skip-freq 2 --rotary-base 500",
        "--arch olmo3 --window-attn-skip-freq 0 --rotary-base 500",
        "--arch olmo3 --rotary-base 500 --rotary-scaling yarn --rotary-scaling-factor 2",
        "--arch phi3 --sliding-window 5 --rotary-percent 0.5",
        "--arch smollm3 --sliding-window 5",
    ],
)
def test_a_new_model_is_exported_as_it_was_trained(flags):
    config = run_of(SIZES + flags).config
    assert_described_alike(config, to_hf(config, "float32"))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma3", "--rotary-base 500"),
        ("gemma3", "--rotary-scaling linear --rotary-scaling-factor 2"),
        ("olmo3", "--rotary-scaling yarn --rotary-scaling-factor 2"),
    ],
)
def test_a_rope_flag_that_no_layer_would_use_is_refused(family, flags):
    with pytest.raises(UserError, match=f"{flags.split()[0]} applies only to layers without"):
        run_of(f"{SIZES} --arch {family} --window-attn-skip-freq 0 {flags}")


def test_other_spellings():
    flat = dict(rope_theta=None, rope_scaling=None, rope_parameters=YARN | dict(rope_theta=500000))
    assert from_hf(OLMO_3 | flat) == from_hf(PUBLISHED["Olmo-3-7B"])
    for name in ("su", "yarn"):
        assert from_hf(PHI | dict(rope_scaling=PHI["rope_scaling"] | dict(type=name))) == from_hf(PHI)


@pytest.mark.parametrize(
    ("entries", "key"),
    [
        (dict(model_type="gemma2"), "model_type"),
        (dict(model_type="gemma3_text", attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (dict(model_type="gemma3_text", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (dict(model_type="gemma3_text", hidden_activation="gelu"), "hidden_activation"),
        (dict(model_type="gemma3_text", sliding_window_pattern=0), "sliding_window_pattern"),
        (dict(model_type="gemma3_text", query_pre_attn_scalar=-1), "query_pre_attn_scalar"),
        (dict(model_type="gemma3", text_config=dict(model_type="llama")), "text_config"),
        (dict(model_type="gemma3", quantization_config=dict(bits=4)), "quantization_config"),
        (dict(model_type="gemma3_text", final_logit_softcapping="30"), "final_logit_softcapping"),
        (OLMO_3 | dict(rope_parameters={SLIDING: YARN}), SLIDING),
        (OLMO_3 | dict(rope_parameters=YARN | {FULL: {}}), "rope_parameters"),
        (dict(model_type="olmo2", clip_qkv=8), "clip_qkv"),
        (PHI | dict(lm_head_bias=True), "lm_head_bias"),
        (PHI | dict(partial_rotary_factor=0.5), "short_factor"),
        (PHI | dict(rope_scaling=PHI["rope_scaling"] | dict(long_factor=[0] * 48)), "long_factor"),
        (PHI | dict(rope_scaling=PHI["rope_scaling"] | dict(long_mscale=1.2)), "long_mscale"),
        (PHI | dict(rope_scaling=dict(type="linear", factor=2)), "rope_type"),
        (dict(model_type="smollm3", no_rope_layers=[1, 0]), "no_rope_layers"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(entries, key):
    with pytest.raises(UserError, match=f'"{key}"'):
        from_hf(entries)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--arch phi3 --rotary-scaling yarn --rotary-scaling-factor 2", "rotary_scaling yarn"),
        ("--arch phi3 --sliding-window 5 --window-attn-skip-freq 2", "full_attention_layers"),
        ("--arch olmo2 --no-qk-layernorm", "qk_norm"),
        ("--arch gemma3 --position-embedding-type learned_absolute", "learned positions"),
    ],
)
def test_a_model_that_its_family_cannot_express(flags, named):
    with pytest.raises(UserError, match=f"cannot express.*{named}"):
        to_hf(run_of(SIZES + flags).config, "float32")


def described_by(entries, folder):
    (folder / "config.json").write_text(json.dumps(entries))
    return f"--model-config {folder} "


def test_more_or_fewer_layers_keep_the_familys_pattern(tmp_path):
    gemma = described_by(PUBLISHED["gemma-3-270m"], tmp_path)
    assert run_of(gemma + "--num-layers 25").config.full_attention_layers == (5, 11, 17, 23)
    assert run_of(gemma + "--num-layers 7").config.full_attention_layers == (5,)
    assert run_of(SIZES + "--arch smollm3 --num-layers 9").config.no_rope_layers == (3, 7)
    assert run_of(described_by(PUBLISHED["SmolLM3-3B"], tmp_path) + "--num-layers 5").config.no_rope_layers == (3,)


def test_the_sequence_length_alone_picks_longropes_factors(tmp_path):
    flags, published = described_by(PHI, tmp_path), from_hf(PHI)
    short, long = (run_of(f"{flags} --seq-length {length}") for length in (4096, 4097))
    assert short.config == published and published.attention_span == 4096 and not short.notices
    assert long.config.rotary_scaling.short_factor == published.rotary_scaling.long_factor
    assert "long factors" in long.notices[0]
    assert_described_alike(
        long.config, to_hf(long.config, "float32")
    )  # transformers then has them for short texts too.
    with pytest.raises(UserError, match="LongRoPE factors are for 96"):
        run_of(flags + "--rotary-percent 0.5")


def test_a_new_scaling_factor_reaches_all_that_follows_from_it(tmp_path):
    def scaling(entries, factor):
        return run_of(f"{described_by(entries, tmp_path)} --rotary-scaling-factor {factor}").config.rotary_scaling

    olmo = PUBLISHED["Olmo-3-7B"]
    assert scaling(olmo, 8) == from_hf(olmo).rotary_scaling
    assert scaling(olmo, 16) == replace(scaling(olmo, 8), factor=16, attention_factor=None)
    assert scaling(OLMO_3 | dict(rope_scaling=YARN | dict(attention_factor=1.5)), 16).attention_factor == 1.5
    with pytest.raises(UserError, match="cannot extend LongRoPE"):
        scaling(PHI, 64)


def test_a_shrunk_check_keeps_every_kind_of_layer(tmp_path):
    def shrunk(name, flags=""):
        return model_spec(trial_of(f"{described_by(PUBLISHED[name], tmp_path)} --cpu {flags}").config)

    assert len(shrunk("gemma-3-27b").ropes) == 2
    assert [bool(layer.attention.rope) for layer in shrunk("SmolLM3-3B").layers] == [True, False]
    (rope,) = shrunk("Phi-4-mini", "--seq-length 8192").ropes
    assert rope.scaling.short_factor == (1, 9, 17, 25, 33, 41) and rope.channels == 12


def fresh(run):
    return pieces_here(build_model(run))


def test_a_new_gemmas_norms_have_a_gain_of_one():
    weights = assemble(on_ranks(run_of(SIZES + "--arch gemma3"), fresh))["weight"]
    norms = [tensor for name, tensor in weights.items() if "norm" in name]
    assert len(norms) == 6 * 7 + 1 and not any(tensor.any() for tensor in norms)


@pytest.mark.parametrize("save_original_format", [True, False])
def test_the_language_model_of_a_multimodal_gemma(tmp_path, save_original_format):
    text = tiny_model("gemma3")
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    settings = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, eos_token_id=[1, 7])
    whole = transformers.Gemma3ForConditionalGeneration(settings)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=save_original_format)
    source = open_model(str(tmp_path))
    assert source.config == replace(from_hf(text.config.to_dict()), eos_token_ids=(1, 7))
    assert "no vision tower" in source.notices[0]
    torch.testing.assert_close(stored(tmp_path, ["weight"])["weight"], canonical(text), atol=0, rtol=0)


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_a_scalar_head_has_transformers_class(family):
    entries = to_hf(replace(run_of(f"{SIZES} --arch {family}").config, num_labels=1), "float32")
    mapping = transformers.models.auto.modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    assert entries["architectures"] == [mapping[entries["model_type"]]]


ON = "--qk-layernorm --disable-bias-linear --add-qkv-bias --position-embedding-type rope --sliding-window 4"
ON += " --final-logit-softcapping 2 --z-loss-coeff 0.01"
OFF = "--no-qk-layernorm --no-disable-bias-linear --position-embedding-type learned_absolute --sliding-window 0"


@pytest.mark.parametrize("arch", families())
def test_each_model_flag_reaches_every_familys_layers(arch):
    spec = model_spec(run_of(f"{SIZES} --arch {arch} {ON}").config)
    on = spec.layers[0].attention
    assert spec.head.softcap == 2
    assert on.qk_norm and on.qkv_bias and not on.output_bias and on.rope and on.window == 4
    if "num_experts" not in families()[arch].preset:  # Experts have no biases.
        off = model_spec(run_of(f"{SIZES} --arch {arch} {OFF}").config).layers[0].attention
        assert not off.qk_norm and off.qkv_bias and off.output_bias and not off.rope and not off.window


@slow
@pytest.mark.parametrize(
    "flags",
    [
        f"--arch gpt2 {ON} --tp 2",
        f"--arch neox {ON} --cp 2",
        f"--arch olmo2 {ON} --tp 2 --sequence-parallel --bf16",
        f"--arch gemma3 {OFF} --tp 2 --normalization LayerNorm --parallel-residual",
        f"--arch olmo3 {OFF} --parallel-residual --num-experts 4 --disable-bias-linear --ep 2",
        "--arch gemma3 --sliding-window 4 --window-attn-skip-freq 2 --bf16 --tp 2",
        "--arch gemma3 --sliding-window 4 --optimizer muon --dp 2",
    ],
)
def test_unusual_models_follow_the_plain_one(flags):
    assert not verdict(SMALL + flags)
