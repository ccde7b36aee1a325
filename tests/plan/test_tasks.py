"""`megalm plan` for the fine-tuning and RL tasks, against the tensors that the real tasks hold on real ranks."""

import json
import shlex
from dataclasses import replace
from importlib import import_module
from pkgutil import resolve_name

import numpy as np
import pytest
import torch

from benchmarks.plan_probe import LiveTensors
from megalm.cli.main import COMMANDS, main
from megalm.cli.parser import parse
from megalm.distributed.host import host_all_reduce
from megalm.inference.kv_cache import KVCache
from megalm.plan.candidate import Candidate, Problem
from megalm.plan.machine import find_gpu, machine_of
from megalm.plan.phases import Step
from megalm.plan.search import every_candidate
from megalm.plan.tasks import with_task
from megalm.training.model import Model
from megalm.training.trainer import mesh_for
from support.finetuning import write_rows
from support.models import tiny_model
from support.preferences import CLASSIFIER
from support.ranks import run_ranks

LENGTH, NEW = 128, 12
SIZES = dict(hidden_size=64, intermediate_size=176, num_attention_heads=4, num_key_value_heads=4, head_dim=16)
SIZES |= dict(num_hidden_layers=4, vocab_size=1000, max_position_embeddings=LENGTH, eos_token_id=None)
RL = f"--train-data prompts.jsonl --token-column ids --max-new-tokens {NEW} --missing-eos-penalty none "
TASKS = {
    "sft": "--train-data texts.jsonl",
    "dpo": "--train-data pairs.jsonl --pad-token-id 0",
    "ppo": RL + "--reward-model reward --ppo-epochs 1",
    "grpo": RL + "--reward-model reward --num-generations 4",
}
EIGHT_B = "--arch llama --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
EIGHT_B += "--num-query-groups 8 --vocab-size 128256 --seq-length 2048 --global-batch-size 128 --device H100 "
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Models with no end token, and rows that fill --seq-length."""
    folder, generator = tmp_path_factory.mktemp("world"), np.random.default_rng(0)
    tiny_model("llama", folder / "policy", **SIZES)
    tiny_model("llama", folder / "reward", CLASSIFIER, num_labels=1, **SIZES | dict(num_hidden_layers=2))
    first, second = generator.integers(2, 1000, (2, 64, LENGTH)).tolist()
    write_rows(folder / "texts.jsonl", [{"input_ids": ids} for ids in first])
    write_rows(folder / "prompts.jsonl", [{"ids": ids[NEW:]} for ids in first])
    pairs = [
        {"query_chosen_token": [1, *chosen[1:]], "query_rejected_token": [1, *rejected[1:]]}
        for chosen, rejected in zip(first, second, strict=True)
    ]
    write_rows(folder / "pairs.jsonl", pairs)
    return folder


def _measured(run, task_name):
    """The fullest rank's peak in the second step, and its KV cache."""
    caches, build = [0], KVCache.__init__

    def counted(self, *arguments):
        build(self, *arguments)
        caches.append(sum(layer.nbytes for layer in self.layers.values()))

    KVCache.__init__ = counted
    size = run.settings.training.global_batch_size
    with LiveTensors() as live:
        model, task = (
            Model(run.config, run.settings, mesh_for(run, torch.device("cpu"))),
            resolve_name(task_name)(run, None),
        )
        model.initialise()
        task.setup(model, None)
        for step in (1, 2):
            live.peak = live.held
            task.train_step(range((step - 1) * size, step * size), range(0), step, 1e-4, 1.0)
        task.close()
    KVCache.__init__ = build
    return host_all_reduce([live.peak, max(caches)], model.mesh.host, largest=True)


def step_of(run, task):
    settings, layout = run.settings, run.settings.layout
    cpu = replace(machine_of(find_gpu("A100"), 4, 8), gpu=False)
    problem = with_task(Problem(settings, frozenset({"rollout_batch_size"}), run.config, run.seq_length, cpu), task)
    choices = (layout.pipeline_schedule, layout.pipeline_layers, run.micro_batch_size, layout.zero_stage)
    return Step(Candidate(problem, run.layout, *choices, settings.speed.recompute))


@pytest.mark.parametrize(
    ("task", "flags", "fullest"),
    [
        pytest.param("dpo", "", "policy training", marks=slow),
        pytest.param("sft", "--pp 2", None, marks=slow),
        pytest.param("dpo", "--pp 2 --checkpoint-activations", "policy training", marks=slow),
        pytest.param("dpo", "--dp 2 --zero-stage 3", "policy training", marks=slow),
        pytest.param("dpo", "--cp 2 --precompute-ref-log-probs --micro-batch-size 1", "policy training", marks=slow),
        pytest.param("dpo", "--lora-rank 4 --micro-batch-size 1", "policy training", marks=slow),
        pytest.param("ppo", "--minibatches 2 --micro-batch-size 4", "policy training", marks=slow),
        pytest.param("ppo", "--tp 2 --global-batch-size 16 --micro-batch-size 1", "policy rollout", marks=slow),
        pytest.param("ppo", "--dp 2 --zero-stage 3", "policy training", marks=slow),
        pytest.param("grpo", "--pp 2 --kl-coef 0.1 --generations-per-pass 2", "policy training", marks=slow),
        pytest.param("grpo", "--num-generations 16 --checkpoint-activations", "policy rollout", marks=slow),
        pytest.param("grpo", "--cp 2 --num-generations 16 --rollout-batch-size 24", "policy rollout", marks=slow),
    ],
)
def test_within_a_tenth_of_the_measured_peak(world, monkeypatch, task, flags, fullest):
    deepspeed = "--zero-stage 3" in flags
    if deepspeed:
        pytest.importorskip("deepspeed")
    monkeypatch.chdir(world)
    config, data = (import_module(f"{COMMANDS[task].module}.{name}") for name in ("config", "data"))
    common = "--init-from policy --data-cache-path cache --global-batch-size 4 --micro-batch-size 2 --train-iters 2"
    run = data.RECIPE.prepare(parse(config.SETTINGS, f"{common} {TASKS[task]} {flags}".split(), task, ""), None)
    peak, cache = run_ranks(run.layout.world, _measured, run, data.RECIPE.task, preload=("deepspeed",) * deepspeed)[0]
    step = step_of(run, task)
    print(f"predicted / measured = {step.memory().total / peak:.3f}")
    assert step.memory().total == pytest.approx(peak, rel=0.1)
    if fullest:
        assert max(step.costs(), key=lambda cost: cost.memory).name == fullest
        assert max(cost.kv_cache for cost in step.costs()) == cache


@pytest.fixture
def plan(capsys):
    def run(flags, status=0):
        assert main(["plan", *shlex.split(flags)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def test_each_task_holds_its_own_models(plan):
    fixed = f"{EIGHT_B} --gpus 16 --tp 4 --pp 1 --cp 1 --zero-stage 1 --zero-group-size 4 --micro-batch-size 1"
    fixed += " --json --top 1"
    reward = "--reward-function rules:correct"

    def weights(task, flags=""):
        return plan(f"{task} {fixed} {flags}")[0]["memory_bytes"]["weights"]

    one = weights("sft")
    assert one == weights("pretrain") == pytest.approx(2 * 8.03e9 / 4, rel=0.01)
    assert weights("dpo") == weights("grpo", f"{reward} --kl-coef 0.1") == 2 * one
    assert weights("dpo", "--precompute-ref-log-probs") == weights("dpo", "--offload-frozen") == one
    assert weights("grpo", reward) == one and weights("dpo", "--shard-frozen") == 1.25 * one
    assert one < weights("dpo", "--lora-rank 8") < 1.02 * one
    assert weights("ppo", reward) == pytest.approx(3 * one - 2 * 128256 * 4096 / 4, rel=1e-3)  # A value has no LM head.


def test_rollouts_are_as_large_as_fits_and_decoding_is_bound_by_memory_bandwidth(plan):
    flags = f"grpo {EIGHT_B} --gpus 8 --reward-function rules:correct --max-new-tokens 1024 --global-batch-size 512 "
    flags += "--tp 1 --pp 1 --cp 1 --zero-stage 1 --top 1"
    (free,), (small,) = plan(f"{flags} --json"), plan(f"{flags} --json --rollout-batch-size 16")
    rows = int(free["flags"][free["flags"].index("--rollout-batch-size") + 1])
    rollout, _ = free["phases"]
    assert 32 < rows < 512 and rollout["kv_cache_bytes"] == (rows + 1) * 2048 * 32 * 2 * 8 * 128 * 2
    assert sum(phase["time"] for phase in free["phases"]) == pytest.approx(free["step_time"])
    reading_weights = 512 / 16 * 1024 * 2 * 7.5e9 / 3.35e12
    assert 2 * rollout["time"] < small["phases"][0]["time"] and 1 < small["phases"][0]["time"] / reading_weights < 2.5
    *_, command = (text := plan(flags)).splitlines()
    assert "policy rollout" in text and main([*shlex.split(command)[1:], "--print-config"]) == 0


def test_every_candidate_suits_the_reward_model_and_is_no_faster_than_its_bound(world, monkeypatch, tmp_path):
    monkeypatch.chdir(world)
    narrow = SIZES | dict(num_attention_heads=2, num_key_value_heads=2, num_hidden_layers=1)
    tiny_model("llama", tmp_path, CLASSIFIER, num_labels=1, **narrow)
    config, data = (import_module(f"megalm.tasks.rl.ppo.{name}") for name in ("config", "data"))
    words = f"--init-from policy {RL} --reward-model {tmp_path} --global-batch-size 4 --data-cache-path cache"
    settings = parse(config.SETTINGS, f"{words} --micro-batch-size 1 --checkpoint-activations".split(), "ppo", "")
    run, given = data.RECIPE.prepare(settings, None), frozenset({"micro_batch_size"})
    problem = with_task(Problem(settings, given, run.config, LENGTH, machine_of(find_gpu("H100"), 2, 8)), "ppo")
    steps = [Step(candidate) for candidate in every_candidate(problem, 4)]
    assert {step.candidate.layout.tp for step in steps} == {1, 2}
    assert all(0 < step.least_seconds() <= step.seconds() * (1 + 1e-9) for step in steps)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("reward", "Use one of pretrain, sft, dpo, ppo, grpo"),
        ("ppo --init-from policy --reward-model policy --max-new-tokens 8", "does not give one score"),
        ("grpo --init-from policy --reward-model reward", "leaves no room for a prompt"),
        (f"ppo {EIGHT_B} --reward-function a:b", "--gpus 4 would do"),
    ],
)
def test_what_cannot_be_planned_is_refused(world, monkeypatch, plan, flags, cause):
    monkeypatch.chdir(world)
    assert cause in plan(f"{flags} --gpus 1 --device H100", status=2)
