"""Upstream's spellings, defaults and environment, and what they become."""

import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megalm.cli.parser import parse
from megalm.compat.run import main
from megalm.compat.table import read
from megalm.config.flags import flag_values, flags_by_name
from megalm.errors import UserError
from support.compat import flags, isolate, program, resolved

COMMON = "--do_train --output_dir out --report_to none "
LEAST = {
    "prefix_lm": "--data-path data --num-layers 2 --hidden-size 64 --train-iters 5",
    "run_clm": COMMON + "--model_type gpt2 --tokenizer_name gpt2 --dataset_name some/text --max_steps 5",
    "prolong": COMMON + "--model_name some/model --max_steps 5 --per_device_max_tokens 64 --tokenized_mds_train a b",
    "qurater": COMMON + "--model_name_or_path some/model --train_datasets some/rows --eval_split_size_train 0.1",
    "tldr_sft": "",
    "tldr_reward": "",
    "tldr_ppo": "--reward_model_path=reward",
}


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


def printed(name, words=""):
    return flags(name, f"{LEAST[name]} {words} --print-config")


@pytest.mark.parametrize("name", LEAST)
def test_the_printed_yaml_is_the_same_run(name, capsys, tmp_path):
    assert {option.to for option in program(name).options.values()} - {None} <= set(
        flags_by_name(program(name).settings)
    )
    assert main(program(name), shlex.split(f"{LEAST[name]} --dp 2 --print-config")) == 0
    (tmp_path / "run.yaml").write_text(capsys.readouterr().out)
    again = flag_values(parse(program(name).settings, ["--config", "run.yaml"], name, ""))
    wanted = {key: value for key, value in printed(name, "--dp 2").items() if value is not None and value != ()}
    assert {key: again[key] for key in wanted} == wanted | {"print_config": False}
    assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]
    assert main(program(name), ["--help"]) == 0 and "--print-config" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("qurater", "", dict(seed=42, lr=5e-5, weight_decay=0, global_batch_size=8, epochs=3, fp32=True)),
        ("qurater", "", dict(save="out/checkpoints", save_interval=500, export_links="out", weight_decay_on="all")),
        ("qurater", "--bf16 false --gradient_checkpointing True", dict(bf16=False, checkpoint_activations=True)),
        ("qurater", "--learning 1e-3 --learning_rate=2e-3 --config_overrides ''", dict(lr=2e-3)),
        ("qurater", "--label_field a b --max_length 9", dict(label_field=("a", "b"), seq_length=9)),
        ("qurater", "--do_eval --load_best --metric_for_best_mode eval_validation_acc", dict(keep_best="accuracy")),
        (
            "qurater",
            "--do_eval --eval_datasets some/test --eval_split_size 1 --load_best --metric_for_best_model test_loss",
            dict(keep_best="loss/test", eval_data=("test=some/test@train",), eval_share=0.1),
        ),
        ("qurater", "--bf16 --fp32 --train-iters 7", dict(bf16=None, fp32=True, epochs=None, train_iters=7)),
        ("qurater", "--push_to_hub", dict(push_to_hub="out", hub_public=False)),
        ("qurater", "--push-to-hub me/rater", dict(push_to_hub="me/rater")),
        ("qurater", "--local_rank=1 --local-rank 1 --fsdp 'shard_grad_op auto_wrap'", dict(zero_stage=2)),
        ("qurater", "--lora", dict(lora_rank=8, lora_alpha=16, lora_dropout=0.05, lora_targets=("q_proj", "v_proj"))),
        ("qurater", "--lora true --lora_r 4 --lora_target_modules o_proj", dict(lora_rank=4, lora_targets=("o_proj",))),
        ("qurater", "--lora-rank 2 --lora_alpha 3 --lora_modules_to_save score", dict(lora_rank=2, lora_alpha=3)),
        ("qurater", "--lora_path some/adapter", dict(init_from="some/adapter", lora_base="some/model", lora_rank=None)),
        ("tldr_ppo", "--ppo.kl_coef=0.2 --world_size 8", dict(kl_coef=0.2)),
        ("tldr_ppo", "--reward.kl_coef=0.3", dict(kl_coef=0.3)),
        ("tldr_sft", "--run_eval --temperature 0.5 --truncate_token eos", dict(eval_temperature=0.5)),
        ("prefix_lm", "--overlap-grad-reduce --recompute-activations", dict(recompute_granularity="selective")),
        ("prolong", "--warmup_ratio 0.1 --train-iters 11", dict(lr_warmup_iters=2)),
        ("prolong", "--min_lr_ratio 0.1 --lr 1e-3", dict(lr=1e-3, min_lr=1e-4)),
        ("prolong", "--tokenized_mds_train a@0.25 b@c@.75", dict(train_data_path=("0.25", "a", ".75", "b@c"))),
        ("prolong", "--seq_parallel_size 4 --dp 3", dict(cp=4, global_batch_size=24, reset_attention_mask=True)),
        ("prolong", "--resume_from_checkpoint old", dict(init_from="old", init_optimizer=True, load=None)),
        ("prolong", "--resume_from_checkpoint .", dict(init_from=".", init_optimizer=False)),
        (
            "prolong",
            """--config_overrides rope_theta=5 --config_overrides_json '{"rope_theta": 7, "rope_scaling": null}'""",
            dict(rotary_base=7, rotary_scaling="none"),
        ),
        ("run_clm", "--n_embd 96", dict(hidden_size=96, num_attention_heads=12, eval_iters=0, split="95,5")),
        ("run_clm", "--do_eval --max_val_samples 17 --deepspeed ''", dict(eval_iters=3, deepspeed=False)),
        ("prefix_lm", "--micro-batch-size 3 --tp 2 --dp 4 --fp16", dict(global_batch_size=12, fp32=False)),
        ("prefix_lm", "--train-samples 1_000 --clip-grad 2 --clip_grad 3", dict(train_samples=1000, clip_grad=3)),
        ("tldr_sft", "--task.query-dataset=a/b --no_cuda", dict(train_data=("a/b@train",), eval_data=(), cpu=True)),
        ("tldr_sft", "--push_to_hub --hf_entity me", dict(push_to_hub="me/EleutherAI_pythia-160m__sft__tldr__1")),
        ("tldr_reward", "--base_model=a/b --sft_model_path=c/d", dict(init_from="c/d", adam_eps=1e-5, clip_grad=0)),
        ("tldr_reward", "--total_episodes=92832 --dp 8", dict(train_iters=1450, epochs=None)),
        ("tldr_ppo", "--ppo.whiten_rewards --ppo.no_whiten_rewards", dict(whiten_rewards=False)),
        (
            "tldr_ppo",
            "--ppo.whiten-rewards --no-non-eos-penalty",
            dict(whiten_rewards=True, missing_eos_penalty="none"),
        ),
        ("tldr_ppo", "--task.response_length=8 --penalty_reward_value -2", dict(seq_length=520, max_new_tokens=8)),
        ("tldr_ppo", "--nminibatches=2 --reward.use_adaptive_kl", dict(global_batch_size=128, kl_target=6)),
    ],
)
def test_translations(name, words, expected):
    values = printed(name, words)
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("qurater", "--lerning_rate 1", "unknown flag --lerning_rate. Did you mean --learning_rate?"),
        ("qurater", "--adam_beta 1", "--adam_beta is ambiguous. Use --adam_beta1 or --adam_beta2"),
        ("qurater", "--max_steps many", "--max_steps takes a whole number"),
        ("qurater", "--bf16 perhaps", "--bf16 takes true or false"),
        ("qurater", "--seed 1 2", "--seed takes one value, not '1 2'"),
        ("qurater", "--gradient_accumulation_steps 0", "--gradient_accumulation_steps is 0"),
        ("qurater", "--load_best --greater_is_better true", "worst loss"),
        ("qurater", "--load_best --metric_for_best_model f1", "cannot be f1"),
        ("qurater", "--config_name other/model", "--config_name must be"),
        ("qurater", "--optim adafactor", "--optim cannot be 'adafactor'"),
        ("qurater", "--lora --lora_modules_to_save score embed_tokens", "--lora_modules_to_save embed_tokens is not"),
        ("qurater", "--config run.yaml", "Use `megalm rater --config`"),
        ("prolong", "--config_overrides rope=1", "cannot change 'rope'"),
        ("prolong", "--tokenized_mds_train a@0.5 b#2", "after every folder"),
        ("qurater", "--lerning_rate 1 --use_lora", "Did you mean --learning_rate? (2) unknown flag --use_lora"),
        ("prefix_lm", "--data-imp mmap", "unknown flag --data-imp"),
        ("prefix_lm", "--optimizer sgd", "--optimizer cannot be 'sgd'"),
        ("tldr_sft", "--base=x", "unknown flag --base"),
        ("tldr_reward", "--local_eval_batch_size=", "takes a whole number"),
        ("tldr_reward", "--base_model=", "cannot be empty"),
    ],
)
def test_refusals(name, words, message, capsys):
    assert main(program(name), shlex.split(f"{LEAST[name]} {words} --print-config")) == 2
    shown = capsys.readouterr()
    assert message in shown.err and shown.err.count("\n") == 1 and not shown.out


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.text(min_size=1), st.integers(len("run_"), len("run_name")), st.integers(0, 10**12))
def test_values_arrive_whole_under_any_unique_prefix(text, length, number):
    call = read(program("run_clm"), [f"--{'run_name'[:length]}={text}", "--max_steps", f"{number:_}"])
    assert call.given == {"run_name": text, "max_steps": number} and not call.native


def test_idle_flags_share_one_line_and_depend_on_the_others():
    words = f"{LEAST['prolong']} --cuda_empty_cache --disable_tqdm true --run_name r"
    assert resolved("prolong", words)[1] == [
        "these flags change nothing here: --cuda_empty_cache --disable_tqdm --run_name"
    ]
    assert "--run_name" not in resolved("prolong", words + " --report_to wandb")[1][0]


def test_the_environment(monkeypatch):
    variables = dict(FSDP_SHARDING_STRATEGY="4", LOGIT_BLOCK_SIZE="512", WANDB_PROJECT="p", RANK="3", WORLD_SIZE="16")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert printed("prolong")["zero_stage"] is None
    chosen, notes = resolved("prolong", LEAST["prolong"] + " --fsdp auto_wrap --report_to wandb --tp 2")
    assert (chosen.layout.zero_stage, chosen.speed.logit_block_size, chosen.reports.wandb_project) == (3, 512, "p")
    assert chosen.training.global_batch_size == 8 * 16 and "launcher does not count its nodes" in notes[0]
    with pytest.raises(UserError, match="Start a multiple of 3"):
        printed("prolong", "--seq_parallel_size 3")


@pytest.mark.parametrize(
    ("strategy", "nodes", "words", "expected"),
    [
        ("4", 2, "", (3, 8)),
        ("5", 4, "--seq_parallel_size 2", (2, 4)),
        ("_hybrid_shard_zero2", 2, "--tp 2", (2, 4)),
        ("5", 16, "", (2, 1)),
        ("5", 1, "", (2, None)),
        ("5", 2, "--pp 2", (2, None)),  # Each stage is one node.
        ("5", 3, "", (2, None)),
        ("5", 2, "--zero-group-size 2", (2, 2)),
        ("5", 2, "--num-distributed-optimizer-instances 4", (2, None)),
        ("5", 2, "--zero-stage 0", (0, None)),
        ("1", 2, "", (3, None)),
    ],
)
def test_hybrid_strategies_shard_inside_a_node(monkeypatch, strategy, nodes, words, expected):
    variables = dict(FSDP_SHARDING_STRATEGY=strategy, RANK="3", WORLD_SIZE="16", GROUP_WORLD_SIZE=str(nodes))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    chosen, notes = resolved("prolong", f"{LEAST['prolong']} --fsdp auto_wrap {words}")
    assert (chosen.layout.zero_stage, chosen.layout.zero_group_size) == expected
    assert any("shards over all ranks" in note for note in notes) == (nodes == 3)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (dict(SLURM_PROCID="3", SLURM_STEP_NUM_TASKS="24", SLURM_STEP_NUM_NODES="3"), 8),
        (dict(OMPI_MCA_orte_num_nodes="3", SLURM_STEP_NUM_NODES="2"), 8),
        (dict(SLURM_STEP_NUM_NODES="2"), None),  # The step is that of mpirun's daemons, on the other two nodes.
    ],
)
def test_a_nodes_ranks_come_from_the_launcher_that_started_them(monkeypatch, variables, expected):
    mpirun = {} if "SLURM_PROCID" in variables else dict(OMPI_COMM_WORLD_RANK="11", OMPI_COMM_WORLD_SIZE="24")
    for name, value in dict(FSDP_SHARDING_STRATEGY="5", **variables, **mpirun).items():
        monkeypatch.setenv(name, value)
    chosen, _ = resolved("prolong", f"{LEAST['prolong']} --fsdp auto_wrap")
    assert chosen.layout.zero_group_size == expected


def test_accelerates_configuration(monkeypatch):
    variables = dict(USE_DEEPSPEED="true", MIXED_PRECISION="bf16", DEEPSPEED_ZERO_STAGE="3", GRADIENT_CLIPPING="0.5")
    variables |= dict(DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE="none", DEEPSPEED_OFFLOAD_PARAM_DEVICE="cpu")
    for name, value in variables.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    expected = dict(bf16=True, zero_stage=3, clip_grad=0.5, offload_optimizer=False, offload_parameters=True)
    assert printed("tldr_sft").items() >= expected.items()
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "nvme")
    with pytest.raises(UserError, match="Use cpu or none"):
        printed("tldr_sft")
