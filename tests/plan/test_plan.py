import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.cli.plan import given_values
from megalm.distributed.pipeline.schedules import schedule
from megalm.distributed.pipeline.simulator import simulate
from megalm.metrics.devices import recognise
from megalm.plan.candidate import Problem
from megalm.plan.config import PlanSettings
from megalm.plan.machine import BANDWIDTH_EFFICIENCY, FRAGMENTATION, GPU_RESERVE
from megalm.plan.memory import _fullest_passes
from megalm.plan.problem import find_machine, find_model
from megalm.plan.search import best_plans, every_candidate, plan_of
from megalm.plan.timing import least_step_time
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import outline
from megalm.training.start import find_start

LLAMA_405B = (
    "--arch llama --num-layers 126 --hidden-size 16384 --ffn-hidden-size 53248 --num-attention-heads 128 "
    "--num-query-groups 8 --vocab-size 128256 --seq-length 8192 --global-batch-size 2048 --train-iters 1000 "
)
LLAMA_7B = "--arch llama --num-layers 32 --hidden-size 4096 --vocab-size 32000 --seq-length 4096 "


@pytest.fixture
def plan(capsys):
    def run(flags, status=0):
        assert main(["plan", *shlex.split(flags)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def run_for(record, world):
    settings = parse(PretrainSettings, [*record["flags"], "--print-config"], "pretrain", "")
    return outline(settings, find_start(settings), world)


def test_a_sparse_model_is_spread_by_ep(plan):
    mixtral = LLAMA_7B + "--ffn-hidden-size 14336 --num-experts 8 --global-batch-size 256 --gpus 32 --device H100 "
    records = plan(mixtral + "--json")
    assert all(run_for(record, 32).layout.ep > 1 and 0.2 < record["mfu"] < 0.7 for record in records)
    fixed = mixtral + "--tp 1 --pp 4 --cp 1 --zero-stage 1 --json --top 1 --device B200 --ep "
    weights = [plan(fixed + ep)[0]["memory_bytes"]["weights"] for ep in "248"]
    assert weights[0] - weights[1] == 2 * (weights[1] - weights[2]) == 2 * 8 * 2 * 3 * 4096 * 14336


def test_a_long_sequence_is_split_over_more_ranks_than_it_has_heads(plan):
    flags = LLAMA_7B + "--num-attention-heads 32 --num-query-groups 8 --seq-length 1048576 --global-batch-size 1 "
    flags += "--gpus 128 --device H100 --json "
    best = run_for(plan(flags)[0], 128).layout
    assert best.tp * best.cp > 32 and best.ring > 1 and best.tp * best.ulysses <= 8
    records = plan(flags + "--tp 1 --cp 128 --zero-stage 3 --checkpoint-activations --top 50")
    assert {run_for(record, 128).layout.ring for record in records} == {4, 8, 16, 32, 64, 128}
    assert {run_for(record, 128).layout.ulysses for record in plan(flags + "--cp-comm-type p2p")} == {1}


def test_every_plan_for_405b_is_valid_and_keeps_the_batch(plan):
    records = plan(LLAMA_405B + "--gpus 16384 --device H100 --json")
    assert len(records) == 5 and records == sorted(records, key=lambda record: record["step_time"])
    for record in records:
        run = run_for(record, 16384)
        assert (run.layout.world, run.settings.training.global_batch_size, run.config.num_layers) == (16384, 2048, 126)
        assert 0 < record["peak_memory_bytes"] < 75 * 2**30 and 0.2 < record["mfu"] < 0.7
        assert record["days"] == pytest.approx(record["step_time"] * 1000 / 86400)


@pytest.mark.parametrize(
    "fixed",
    [
        "--tp 1",
        "--tensor_model_parallel_size=2 --no-sequence-parallel",
        "--pipeline-schedule zero-bubble --micro-batch-size 1",
        "--pipeline-layers 10 8 8 6",
        "--zero-stage 3 --no-checkpoint-activations",
        "--zero-group-size 4",
        "--num-distributed-optimizer-instances 2",
        "--offload-optimizer --offload-activations",
        "--rampup-batch-size 2 2 100 --compile --fp16",
    ],
)
def test_given_flags_stay(plan, fixed):
    given = given_values(fixed.split())
    for record in plan(f"{LLAMA_7B} {fixed} --gpus 8 --device a100 --json"):
        assert given_values(record["flags"]).items() >= given.items() and run_for(record, 8).layout.world == 8


def test_a_mics_size_that_does_not_divide_is_planned_as_it_would_run(plan, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3, "mics_shard_size": 3}}')
    cluster = LLAMA_7B + "--gpus 8 --device H100 --tp 1 --pp 1 --cp 1 --top 1 --json "
    (fitted,) = plan(f"{cluster} --deepspeed-config {tmp_path}/ds.json")
    (given,) = plan(cluster + "--zero-stage 3 --zero-group-size 4")
    assert run_for(fitted, 8).layout.shards == 4 and fitted["memory_bytes"] == given["memory_bytes"]


def test_a_slow_network_makes_zero_3_shard_inside_a_node(plan):
    cluster = LLAMA_7B + "--gpus 32 --device H100 --tp 1 --pp 1 --cp 1 --zero-stage 3 --global-batch-size 512 --top 1 "
    cluster += "--micro-batch-size 1 "
    slow = cluster + "--inter-node-bandwidth 2 "
    (hybrid,), (flat,) = plan(slow + "--json"), plan(slow + "--json --num-distributed-optimizer-instances 1")
    assert run_for(hybrid, 32).layout.shards == 8 and run_for(flat, 32).layout.shards == 32
    assert hybrid["step_time"] < flat["step_time"] / 2
    assert hybrid["memory_bytes"]["optimizer"] == pytest.approx(4 * flat["memory_bytes"]["optimizer"])
    assert re.search(r"ZeRO +group .*\n( +\d+){4} +3 +8 ", plan(slow))
    assert plan(slow + "--json --intra-node-bandwidth 10")[0]["step_time"] > hybrid["step_time"]
    # Once the network is the limit, a step pays for one all-reduce of a rank's fp32 shard over the four nodes.
    times = [plan(f"{cluster} --json --zero-group-size 8 --inter-node-bandwidth {rate}")[0] for rate in (0.1, 0.05)]
    sent = 2 * (1 - 1 / 4) * hybrid["memory_bytes"]["gradients"]
    assert times[1]["step_time"] - times[0]["step_time"] == pytest.approx(sent / (0.1e9 * BANDWIDTH_EFFICIENCY))


def test_the_command_is_quoted_and_only_a_config_is_read(plan, tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    sizes = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=96, vocab_size=99)
    (folder / "config.json").write_text(json.dumps(dict(model_type="llama", **sizes)))
    (tmp_path / "run.yaml").write_text("tp: 1\ngpus: 2\ndevice: H200\n")
    text = plan(f"--config {tmp_path}/run.yaml --init-from '{folder}' --data-path 'no such; $data' --save=-out")
    given = given_values(shlex.split(text.splitlines()[-1])[2:])
    assert given.items() >= dict(init_from=str(folder), data_path=("no such; $data",), save="-out", tp=1).items()
    assert "estimates" in text and "--gpus" not in text


def test_a_deepspeed_file_fixes_its_values(plan, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text('{"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 1, "train_batch_size": 64}')
    for record in plan(f"{LLAMA_7B} --deepspeed_config {path} --gpus 8 --device H100 --json"):
        assert not {"--zero-stage", "--micro-batch-size"} & {*record["flags"]}
        assert run_for(record, 8).settings.layout.zero_stage == 2


def test_when_nothing_fits_it_names_a_number_of_gpus_that_does(plan):
    error = plan(LLAMA_7B + "--gpus 1 --device V100 --fp16", 2)
    assert "nothing fits" in error and "(optimizer " in error
    enough = int(re.search(r"--gpus (\d+) would do", error)[1])
    assert plan(f"{LLAMA_7B} --gpus {enough} --device V100 --fp16 --json")
    assert "nothing fits" in plan(f"{LLAMA_7B} --gpus {enough // 2} --device V100 --fp16", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 8 --device H900", "Use V100, A100"),
        ("--device H100", "needs --gpus"),
        ("--gpus 8 --device V100 --bf16", "no bf16"),
        ("--gpus 6 --device H100 --tp 3", "--tp 3 does not divide"),
        ("--gpus 8 --device H100 --zero-group-size 3", "--zero-group-size 3 does not divide"),
        ("--gpus 37 --device H100", "not a multiple of 37 replicas"),
        ("--gpus 8 --device H100 --zero-stage 2 --pipeline-schedule zero-bubble", "cannot defer"),
    ],
)
def test_refusals(plan, flags, message):
    assert message in plan(LLAMA_7B + flags, 2)


@pytest.mark.parametrize("nodes", ["", "--gpus-per-node 2 --inter-node-bandwidth 1 --tp 1 --pp 1"])
def test_the_search_finds_what_trying_everything_does(nodes):
    words = f"{LLAMA_7B} --num-layers 9 --global-batch-size 12 --gpus 4 --device V100 --fp16 {nodes}".split()
    settings = parse(PlanSettings, words, "plan", "")
    machine, _ = find_machine(settings.plan, settings.training)
    problem = Problem(settings, frozenset(given_values(words)), *find_model(settings)[:2], machine)
    everything = list(map(plan_of, every_candidate(problem, 4)))
    fitting = [plan.cost for plan in everything if plan.memory.total <= machine.room]
    assert 0 < len(fitting) < len(everything) and best_plans(problem, 4, 1)[0].cost == min(fitting)
    assert all(least_step_time(plan.candidate) <= plan.step_time * (1 + 1e-9) for plan in everything)


@pytest.mark.parametrize(("name", "chunks"), [("1f1b", 1), ("zero-bubble", 1), ("interleaved", 3)])
@pytest.mark.parametrize("count", [2, 7, 30])
def test_three_rounds_hold_as_much_as_the_whole_schedule(name, chunks, count):
    held = [
        max(sum(counts) for _, counts in _fullest_passes(name, 4, min(count, 12), chunks, rank)) for rank in range(4)
    ]
    assert held == simulate(schedule(name, 4, count, chunks)).peaks


def test_an_assumed_rate_is_named_and_has_a_range(plan):
    flags = LLAMA_7B + "--global-batch-size 64 --train-tokens 1e12 --gpus 8 --device "
    (fitted, *_), (assumed, *_) = plan(flags + "A100 --json"), plan(flags + "H100 --json")
    assert not fitted["rate_assumed"] and "assumed" not in plan(flags + "A100")
    fast, slow = assumed["step_time_range"]
    assert assumed["step_time"] / 1.25 < fast < assumed["step_time"] < slow < assumed["step_time"] / 0.75
    assert assumed["tokens_per_s_per_gpu"] == pytest.approx(64 * 4096 / 8 / assumed["step_time"])
    assert assumed["days"] == pytest.approx(1e12 / 8 / assumed["tokens_per_s_per_gpu"] / 86400, rel=1e-5)
    table = plan(flags + "H100")
    assert "rate is assumed" in table and f" {assumed['tokens_per_s_per_gpu']:,.0f} " in table


def test_a_layout_with_room_outranks_one_that_is_barely_faster():
    words = f"{LLAMA_7B} --global-batch-size 64 --gpus 8 --device H100".split()
    settings = parse(PlanSettings, words, "plan", "")
    machine, _ = find_machine(settings.plan, settings.training)
    problem = Problem(settings, frozenset(given_values(words)), *find_model(settings)[:2], machine)
    (fastest,) = best_plans(replace(problem, machine=replace(machine, memory=1e12)), 8, 1)
    just_enough = replace(machine, memory=GPU_RESERVE + fastest.memory.total / (1 - FRAGMENTATION) + 1e6)
    (best,) = best_plans(replace(problem, machine=just_enough), 8, 1)
    assert best.memory.total < 0.95 * fastest.memory.total and 1 <= best.step_time / fastest.step_time < 1.08


def test_driver_names():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "Tesla V100-SXM2-32GB", "AMD Instinct MI300X"]
    assert [recognise(name).tflops for name in names] == [989, 756, 125, 1307] and recognise("GeForce") is None


def test_planning_loads_no_torch():
    words = f"plan {LLAMA_7B} --gpus 8 --device H100".split()
    code = f"import sys; from megalm.cli.main import main; sys.exit(main({words}) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.slow
def test_this_machine_is_measured(plan):
    records = plan("--num-layers 2 --hidden-size 128 --vocab-size 512 --seq-length 64 --gpus 2 --device cpu --json")
    assert len(records) == 5 and all(run_for(record, 2).settings.training.cpu for record in records)
    assert all(0 < record["mfu"] < 1 for record in records)
