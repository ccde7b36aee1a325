"""`megalm grpo` as a whole: layouts, resuming, failing rewards, evaluation and refusals."""

import csv
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from megalm.cli.main import main
from megalm.errors import UserError
from megalm.tasks.rl.grpo.task import GRPO
from megalm.training.trainer import train
from support.grpo import FLAGS, GENERATIONS, UNREWARDED, grpo, grpo_run, write_world
from support.ppo import ROWS
from support.training import metrics_in, on_ranks, stored, this_device

slow = pytest.mark.slow
ROOT = Path(__file__).parents[2]
# In the first step one of two DP ranks has only tied groups, and in the second step all groups are tied.
TIED = f"{UNREWARDED} --reward-function marks:tied_in_step_2 --eval-data rows.jsonl "
WHOLE = (
    f"{FLAGS} --reward-model reward --reward-weights 1 -0.5 2 --kl-coef 0.1 --num-iterations 2 --minibatches 2 "
    "--importance-sampling-level sequence --epsilon 0.05 --mask-truncated-completions --eval-data rows.jsonl "
)
RUNS = {"tied": TIED, "whole": WHOLE}
TIMINGS = ("step_time", "tokens_per_s", "peak_memory_bytes", "tflops", "mfu", "data_wait", "run", "origin")
TROUBLE = """
import os, re, time
from concurrent.futures import ThreadPoolExecutor
import marks

def reward(completion_ids, trainer_state, log_metric, log_extra, row, **kwargs):
    if trainer_state.global_step == int(os.environ.get("FAIL_AT", -1)) and 3 in row:
        if os.environ["HOW"] == "raise":
            1 / 0
        with ThreadPoolExecutor() as pool:
            pool.submit(time.sleep, 1000).result()
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("row", row)
    return marks.tied_in_step_2(completion_ids, trainer_state)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The models, the rows, and the runs in one process."""
    folder = tmp_path_factory.mktemp("grpo")
    write_world(folder)
    (folder / "trouble.py").write_text(TROUBLE)
    with chdir(folder):
        return folder, {name: grpo(f"{RUNS[name]} --save {name} --metrics-file {name}.jsonl") for name in RUNS}


@pytest.fixture
def alone(home, tmp_path, monkeypatch):
    shutil.copytree(home[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return home[1]


def assert_follows(lines, alone, name, tolerance=1e-5):
    assert len(lines) == len(alone[name])
    for line, expected in zip(lines, alone[name], strict=True):
        names = [key for key in expected if key in line and key not in TIMINGS and not isinstance(line[key], str)]
        assert {"loss", "score"} <= {key.removeprefix("eval_") for key in names}
        ours, theirs = ({key: record[key] for key in names} for record in (line, expected))
        assert ours == pytest.approx(theirs, abs=10 * tolerance, rel=10 * tolerance)
    torch.testing.assert_close(stored("run"), stored(name), atol=tolerance, rtol=0)


def test_a_step_of_tied_groups_only_applies_momentum(alone):
    first, second, third, _ = alone["tied"]
    assert 0.5 <= first["frac_reward_zero_std"] < 1 and first["grad_norm"] > 0 and third["grad_norm"] > 0
    assert (second["frac_reward_zero_std"], second["loss"], second["grad_norm"]) == (1, 0, 0)
    assert alone["whole"][0]["policy_clipped"] > 0 and alone["whole"][1]["kl"] > 0


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("whole", "--dp 2 --generations-per-pass 3"),
        pytest.param("whole", "--cp 3", marks=slow),
        pytest.param("tied", "--dp 2 --pp 2 --micro-batch-size 1", marks=slow),
        pytest.param("whole", "--dp 2 --cp 2 --generations-per-pass 3 --rollout-batch-size 3", marks=slow),
        *(
            pytest.param(name, layout, marks=slow)
            for name in RUNS
            for layout in (
                "--tp 2 --pp 2 --dp 2 --sequence-parallel --micro-batch-size 2",
                "--tp 2 --cp 2 --pp 2 --pipeline-schedule zero-bubble --generations-per-pass 1",
                "--cp 3",
                "--dp 8",
                "--dp 2 --zero-stage 3 --checkpoint-activations",
                "--dp 2 --pp 2 --zero-stage 2 --micro-batch-size 1",
            )
        ),
    ],
)
def test_a_layout_follows_one_process(alone, name, layout):
    assert_follows(grpo(f"{RUNS[name]} {layout} --save run --metrics-file run.jsonl"), alone, name)


@slow
@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--num-experts 4 --moe-aux-loss-coeff 0.1 --moe-router-enable-expert-bias", "--tp 2 --dp 2 --ep 4"),
        ("--optimizer muon", "--dp 2 --pp 2"),
    ],
)
def test_experts_and_muon_do_not_depend_on_the_layout(alone, flags, layout):
    one = grpo(f"{TIED} {flags} --save one --metrics-file one.jsonl")
    spread = grpo(f"{TIED} {flags} {layout} --save run --metrics-file run.jsonl")
    for lines in (one, spread):
        assert lines[1]["grad_norm"] == 0
    compared = [[line.get(key, 0) for line in run for key in ("loss", "score", "grad_norm")] for run in (one, spread)]
    assert compared[0] == pytest.approx(compared[1], abs=1e-4)


@slow
@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --loss-scale 128"])
def test_16_bits_stay_near_fp32(alone, precision):
    first, second = grpo(f"{TIED} {precision} --train-iters 2 --metrics-file run.jsonl")[:2]
    assert 0 < first["sampler_gap"] < 0.1 and second["grad_norm"] == 0
    assert first["grad_norm"] == pytest.approx(alone["tied"][0]["grad_norm"], rel=0.3)


@pytest.mark.parametrize(("layout", "tolerance"), [("", 0), pytest.param("--dp 2 --tp 2", 1e-5, marks=slow)])
def test_a_run_resumes_to_the_same_result(alone, layout, tolerance):
    flags = f"{WHOLE} --save run --metrics-file run.jsonl"
    assert len(grpo(f"{flags} --exit-interval 2")) == 2
    with pytest.raises(UserError, match="reward is not the one"):
        grpo_run(f"{flags} --reward-weights 1 1 1")
    assert_follows(grpo(f"{flags} {layout}"), alone, "whole", tolerance)


@slow
def test_without_a_kl_term_the_starting_model_is_not_needed(alone):
    grpo(f"{FLAGS} --save run --train-iters 1")
    shutil.rmtree("policy")
    assert grpo_run(f"{FLAGS} --save run").step == 1
    with pytest.raises(UserError, match="no longer in"):
        grpo_run(f"{FLAGS} --save run --kl-coef 0.1")


def _train(run):
    try:
        train(this_device(), run, GRPO)
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("more", ["", pytest.param("--eval-interval 2", marks=slow)])
def test_a_failing_reward_saves_the_run_and_every_rank_has_one_message(alone, monkeypatch, more):
    flags = f"{TIED} --reward-function trouble:reward --save run --metrics-file run.jsonl --samples-dir samples --dp 2"
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", "2")
        patch.setenv("HOW", "raise")
        first, second = on_ranks(grpo_run(f"{flags} {more}"), _train)
    assert first == second and "trouble.py:9: ZeroDivisionError" in first and "Step 2 is saved in run" in first
    lines = grpo(flags)
    assert_follows(lines, alone, "tied")
    assert [line["custom/progress"] for line in lines[:3]] == [0, 1 / 3, 2 / 3] and lines[3][
        "eval_custom/progress"
    ] == 1
    with open("samples/step-00000003.csv", encoding="utf-8-sig", newline="") as file:
        assert [int(row["custom/row"]) for row in csv.DictReader(file)] == list(range(ROWS))


@slow
@pytest.mark.parametrize("layout", ["", "--dp 2"])
def test_a_hung_reward_ends_the_command_after_saving(alone, layout):
    flags = f"{TIED} --reward-function trouble:reward --reward-timeout-minutes 0.03 --save run --cpu {layout}"
    variables = os.environ | {"FAIL_AT": "1", "HOW": "hang", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"}
    command = [sys.executable, "-m", "megalm", "grpo", *flags.split(), "--metrics-file", "run.jsonl"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2 and "was still running at " in message and "Step 1 is saved" in message
    assert Path("run/step-00000001/index.json").exists() and len(metrics_in("run.jsonl")) == 1


def _held(run):
    held = []

    class Watched(GRPO):
        def learn(self, experience, *rest):
            held.append(sorted(experience.held))
            return super().learn(experience, *rest)

    train(this_device(), run, Watched)
    return held[0]


@slow
def test_a_rank_holds_only_its_own_prompts_completions(alone):
    for rank, rows in enumerate(on_ranks(grpo_run(f"{FLAGS} --dp 2 --train-iters 1"), _held)):
        assert rows == [row for row in range(ROWS * GENERATIONS) if row // GENERATIONS % 2 == rank]


def test_submit_writes_a_job(alone, capsys):
    assert main(["submit", "--dry-run", "grpo", *FLAGS.split(), "--save", "run"]) == 0
    assert "--reward-function marks:spread marks:sparse" in " ".join(capsys.readouterr().out.replace("\\", "").split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-generations 1", "at least 2"),
        ("--loss-type bnpo", "depends on the layout"),
        ("--loss-type sapo --epsilon 0.1", "no effect with --loss-type sapo"),
        ("--vespo-k-pos 1", "no effect with --loss-type dapo"),
        ("--loss-type cispo --epsilon-high 0.28", "must be 1 or more"),
        ("--generations-per-pass 5", "more than a group"),
        ("--minibatches 3", "does not divide"),
        ("--use-bias-correction-kl", "without --kl-coef"),
        ("--offload-frozen", "without --kl-coef or --reward-model"),
        ("--reward-model reward", "marks:spread, marks:sparse, reward, in this order"),
        ("--reward-function marks:spread marks.py:spread", "marks:spread twice"),
        ("--reward-timeout-minutes 40", "Add --distributed-timeout-minutes 50"),
        ("--hidden-dropout 0.1", "Drop --hidden-dropout"),
        ("--init-from reward", "language model"),
    ],
)
def test_refusals(home, flags, message):
    with chdir(home[0]), pytest.raises(UserError, match=message):
        grpo_run(f"{FLAGS} {flags}")
