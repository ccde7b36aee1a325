"""DeepSpeed's flags, and its configuration files as people save them."""

import json
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.config.deepspeed import notices, tuning_in
from megalm.config.flags import as_yaml, flag_values
from megalm.config.model import resolve_model
from megalm.config.settings import Settings
from megalm.config.validation import resolve_settings
from megalm.errors import UserError
from megalm.optim.lr_schedule import build_lr_schedule

pytest.importorskip("deepspeed")

MODEL = "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --train-iters 40 "


def asked(flags):
    return parse(Settings, shlex.split(flags), "pretrain", "")


def settled(flags):
    before = asked(MODEL + flags)
    model = resolve_model(before.model, None, 100, 16)
    after = resolve_settings(before, model, 16, None)
    assert resolve_settings(after, model, 16, None) == after
    return after


def rates(flags, steps):
    after = settled(flags)
    schedule = build_lr_schedule(after.optimizer, after.training, 40, 40 * 32)
    return [schedule.at(step, step * 32) for step in range(steps)]


def assert_has(after, **expected):
    assert {name: flag_values(after)[name] for name in expected} == expected


@pytest.fixture(scope="module")
def using(tmp_path_factory):
    def write(config, encoding="utf-8"):
        path = tmp_path_factory.mktemp("config") / "ds.json"
        path.write_text(config if isinstance(config, str) else json.dumps(config, indent=1), encoding, newline="\r\n")
        return f"--deepspeed_config {path} "

    return write


@pytest.mark.parametrize(
    ("flags", "stage", "deepspeed"),
    [
        ("", 0, False),
        ("--dp 2", 1, False),
        ("--deepspeed --cp 2", 1, True),
        ("--zero-stage 2", 2, True),
        ("--offload-optimizer", 1, True),
        ("--offload-parameters", 3, True),
    ],
)
def test_what_implies_deepspeed(flags, stage, deepspeed):
    assert_has(settled(flags), zero_stage=stage, deepspeed=deepspeed)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--zero-stage 2 --offload-parameters", "Use --zero-stage 3"),
        ("--zero-stage 0 --offload-optimizer", "Use --zero-stage 1"),
        ("--zero-stage 2 --pp 2 --pipeline-schedule zero-bubble", "Use --pipeline-schedule 1f1b"),
        ("--deepspeed_config absent.json", "cannot read"),
        ("--lr-warmup-init 1e-5", "Give --lr-warmup-iters"),
        ("--lr-lag --lr-warmup-samples 64", "Use --lr-warmup-iters"),
    ],
)
def test_flags_that_cannot_work(flags, cure):
    with pytest.raises(UserError, match=cure):
        rates(flags, 1)


def test_a_missing_package_is_refused_unless_only_printing(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main(["pretrain", "--zero-stage", "3", "--print-config"]) == 0
    assert "deepspeed: true" in capsys.readouterr().out
    for command in ("pretrain", "sft", "verify"):
        assert main([command, "--zero-stage", "3"]) == 2 and "pip install" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_wins_auto_leaves_the_flag_and_both_are_reported(using, tmp_path, encoding):
    config = {
        "train_batch_size": 6.4e1,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 1.0,
        "steps_per_print": 10,
        "optimizer": {"type": "adam", "params": {"lr": "auto", "betas": [0.8, "auto"], "weight_decay": 0}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 5, "cos_min_ratio": 0.5}},
        "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 12},
        "zero_optimization": {"stage": 2, "cpu_offload": True, "allgather_size": 2e8, "reduce_bucket_size": "auto"},
        "tensorboard": {"enabled": False, "output_path": "somewhere"},
    }
    flags = using(config, encoding) + "--dp 2 --lr 0.01 --clip-grad 3 --loss-scale 12 --bf16 --zero-stage 1"
    after = settled(flags)
    assert_has(after, global_batch_size=64, micro_batch_size=8, clip_grad=1, lr=0.01, min_lr=0.005, weight_decay=0)
    assert_has(after, adam_beta1=0.8, adam_beta2=0.999, zero_stage=2, offload_optimizer=True, deepspeed=True)
    assert_has(after, fp16=True, bf16=False, loss_scale=None, initial_loss_scale=4096)
    assert tuning_in(after.layout.deepspeed_config) == {"allgather_bucket_size": 200_000_000}
    overruled, set_here, idle = notices(asked(flags), 2)
    assert overruled.endswith("overrules --zero-stage 1, --bf16, --loss-scale 12, --clip-grad 3.")
    assert "--global-batch-size 64" in set_here and "--clip-grad 1" in set_here and idle.endswith("steps_per_print.")
    (tmp_path / "printed.yaml").write_text(as_yaml(flag_values(after)))
    assert settled(f"--config {tmp_path}/printed.yaml") == after


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({"gradient_accumulation_steps": 3}, "--micro-batch-size 2 --dp 2", dict(global_batch_size=12)),
        ({"gradient_accumulation_steps": 4}, "--dp 2", dict(global_batch_size=32, micro_batch_size=4)),
        ({"fp16": {"enabled": "auto", "hysteresis": 5}}, "", dict(fp16=False, hysteresis=2)),
        ({"fp16": {"enabled": "auto", "hysteresis": 5}}, "--fp16", dict(fp16=True, hysteresis=5)),
        ({"fp16": {"enabled": True, "loss_scale": 8, "hysteresis": 5}}, "", dict(loss_scale=8, hysteresis=2)),
        ({"fp16": {"enabled": False}}, "--fp16 --hysteresis 5", dict(fp16=False, hysteresis=2)),
        ({"bfloat16": {"enabled": True}}, "--fp32", dict(bf16=True, fp32=False)),
        ({"zero_optimization": True}, "", dict(zero_stage=1)),
        ({"zero_optimization": {"offload_param": {"device": "none"}}}, "--offload-parameters", dict(zero_stage=0)),
        ({}, "--zero-stage 3", dict(zero_stage=3)),
    ],
)
def test_translations(using, config, flags, expected):
    assert_has(settled(using(config) + flags), **expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"a": 1,}', "not valid JSON.*line 1"),
        ([], "must hold a JSON object"),
        ({"gradient_cliping": 1}, "Did you mean gradient_clipping"),
        ({"gradient_clipping": -1}, "gradient_clipping must be at least 0"),
        ({"train_batch_size": 2.5}, "train_batch_size takes a whole number"),
        ({"train_batch_size": 10, "gradient_accumulation_steps": 4}, "is not the global batch of 10"),
        ({"optimizer": {"type": "Lamb"}}, "Use AdamW or Adam"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "always decoupled"),
        ({"optimizer": {"params": {"betas": 0.9}}}, "takes two numbers"),
        ({"scheduler": {"type": "OneCycle"}}, "Use WarmupLR or"),
        ({"scheduler": {"params": {"warmup_num_steps": 4}}}, "needs a scheduler.type"),
        ({"scheduler": {"type": "WarmupLR", "params": {"total_num_steps": 4}}}, "not a parameter of WarmupLR"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "exclude each other"),
        ({"zero_optimization": {"stage": 4}}, "stage cannot be '4'"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "Use cpu or none"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "quantizing"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "takes a number"),
        ({"gradient_allreduce_op": "sum"}, "always a mean"),
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2**22}, "beyond megalm's limit"),
        pytest.param('{"a":' * 5000 + "1" + "}" * 5000, "nested too deeply", id="deep"),
        ({"amp": {"enabled": True}}, "amp.enabled is not supported"),
    ],
)
def test_files_that_cannot_be_honoured(using, config, message):
    with pytest.raises(UserError, match=f"ds.json.*{message}"):
        settled(using(config))


REAL_KEYS = {
    "_comment": "from a colleague",
    "compile": {"deepcompile": True},
    "comms_config": {"enabled": True, "verbose": False},
    "elastic_checkpoint": True,
    "communication_data_type": "bf16",
    "data_types": {"grad_accum_dtype": "bf16"},
    "tensorboard": {"enabled": True, "output_path": "logs"},
    "activation_checkpointing": {"partition_activations": True, "number_checkpoints": 4},
    "aio": {"block_size": 1048576},
    "bfloat16": {"enabled": True, "loss_scale": 0},
    "optimizer": {"type": "Adam", "params": {"max_grad_norm": 0.5}},
    "zero_optimization": {
        "stage": 3,
        "sub_group_size": 0,
        "gather_16bit_weights_on_model_save": True,
        "zero_hpz_partition_size": 8,
        "offload_optimizer": {"device": "cpu", "buffer_count": 4, "nvme_path": "/local", "pipeline": True},
        "grad_hooks": True,
    },
}


def test_keys_for_speed_memory_and_logging_are_accepted_and_named_in_one_line(using):
    flags = using(REAL_KEYS)
    assert_has(settled(flags), zero_stage=3, offload_optimizer=True, clip_grad=0.5, bf16=True)
    assert tuning_in(flags.split()[1]) == {"sub_group_size": 0}
    (line,) = [line for line in notices(asked(flags), 1) if "no effect" in line]
    named = "compile comms_config elastic_checkpoint gather_16bit buffer_count hpz grad_accum_dtype tensorboard aio"
    assert all(key in line for key in named.split()) and "_comment" not in line


@pytest.mark.parametrize(("size", "dp", "expected"), [(2, 8, 2), (8, 4, 4), (3, 8, 4), (6, 16, 8), (-1, 8, None)])
def test_mics_is_hybrid_sharding(using, size, dp, expected):
    flags = using({"zero_optimization": {"stage": 3, "mics_shard_size": size}})
    assert settled(f"{flags} --dp {dp}").layout.zero_group_size == expected


def test_every_key_of_deepspeeds_zero_section_is_accepted_at_its_default(using):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    zero = DeepSpeedZeroConfig(stage=3, offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"})
    for by_alias in (True, False):
        section = zero.model_dump(mode="json", by_alias=by_alias)
        assert_has(settled(using({"zero_optimization": section})), zero_stage=3, offload_parameters=True)


def test_all_faults_of_a_file_are_refused_together(using, capsys):
    config = {
        "amp": {"enabled": True},
        "optimizer": {"type": "Lamb"},
        "scheduler": {"type": "OneCycle", "params": {"warmup_num_steps": 1}},
        "train_batch_size": 2.5,
        "zero_optimization": {"stage": 4},
    }
    assert main(["pretrain", *shlex.split(MODEL + using(config)), "--print-config"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in ("amp.enabled", "Lamb", "OneCycle", "train_batch_size", "stage cannot", "(5)"))
    assert main(["pretrain", *shlex.split(MODEL + using(config)), "--fp8-format", "hybrid"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "--fp8-format" in line and "Lamb" in line


def deepspeed_rates(kind, params, steps):
    """What its engine does: each update uses the current rate, and then steps the scheduler."""
    import torch
    from deepspeed.runtime import lr_schedules

    groups = type("Groups", (torch.optim.Optimizer,), {"__init__": lambda self: None})()
    groups.param_groups = [{"lr": 3e-4}]
    scheduler, used = getattr(lr_schedules, kind)(groups, **params), []
    for _ in range(steps):
        used.append(groups.param_groups[0]["lr"])
        scheduler.step()
    return used


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]),
    warmup=st.integers(1, 12),
    decay=st.integers(0, 20),
    style=st.sampled_from([{}, {"warmup_type": "linear"}, {"warmup_type": "log"}]),
    low=st.sampled_from([0.0, 0.1]),
)
def test_rates_equal_deepspeeds_own(using, kind, warmup, decay, style, low):
    params = {"warmup_num_steps": warmup, **style} | ({} if kind == "WarmupLR" else {"total_num_steps": warmup + decay})
    if kind == "WarmupCosineLR":
        params |= {"warmup_min_ratio": low, "cos_min_ratio": 0.01}
    else:
        params |= {"warmup_min_lr": low * 1e-3, "warmup_max_lr": 1e-3}
    ours = rates(using({"scheduler": {"type": kind, "params": params}}), 40)
    assert ours == pytest.approx(deepspeed_rates(kind, params, 40), abs=1e-15)


def test_a_warm_up_from_a_rate_of_its_own():
    flags = "--lr 1 --lr-warmup-init 0.2 --lr-warmup-iters 4 --lr-decay-style constant"
    assert rates(flags, 6) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1])


@pytest.mark.parametrize(("name", "stage"), [("zero2", 2), ("zero3", 3), ("zero3-offload", 3)])
def test_our_own_files(name, stage):
    path = Path(__file__).parents[2] / "configs" / "deepspeed" / f"{name}.json"
    assert_has(settled(f"--deepspeed_config {path}"), zero_stage=stage, offload_optimizer="offload" in name)


@pytest.mark.shared
@pytest.mark.parametrize(("stage", "power"), [(2, 32), (3, 16)])
def test_bigsciences_files(shared, stage, power):
    flags = f"--deepspeed_config {shared}/data/deepspeed/ds_zero{stage}.json --lr 5e-5"
    assert_has(settled(flags), zero_stage=stage, offload_optimizer=True, offload_parameters=stage == 3, fp16=True)
    assert_has(settled(flags), initial_loss_scale=2**power)
    params = {"warmup_max_lr": 5e-5, "warmup_num_steps": 1, "total_num_steps": 40}
    assert rates(flags, 40) == pytest.approx(deepspeed_rates("WarmupDecayLR", params, 40), abs=1e-15)


@pytest.mark.shared
def test_the_file_that_the_prefix_lm_script_writes(shared, using):
    script = (shared / "launch-scripts" / "prefix-lm-350M.slurm").read_text()
    variables = {"MICRO_BATCH_SIZE": "4", "GLOBAL_BATCH_SIZE": "512", "ZERO_STAGE": "1"}
    text = re.sub(r"\$(\w+)", lambda name: variables[name[1]], re.search(r"<<EOT.*?\n(.*?)EOT", script, re.S)[1])
    after = settled(using(text) + "--fp16 --loss-scale 12 --dp 8 --rampup-batch-size 32 32 2_000_000")
    assert_has(after, global_batch_size=512, micro_batch_size=4, zero_stage=1, deepspeed=True)
    assert_has(after, loss_scale=None, initial_loss_scale=4096, loss_scale_window=500)
