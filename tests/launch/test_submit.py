"""The sbatch file, with bash as the judge of its quoting, and the rules for a requeue."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.cli.main import main, training_commands
from megalm.launch.environment import gpus_bound_to_tasks
from megalm.launch.rendezvous import cross_node_tp_warning
from megalm.launch.slurm.options import Stage, minutes_of, stages_of
from megalm.launch.slurm.requeue import requeue_obstacle
from megalm.launch.slurm.sbatch import per_seed, script
from megalm.training.mailbox import JOB_WARNING, SIGTERM, STOP_FILE, Stop
from support.commands import succeeds
from support.corpora import write_pair


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text):
        status = main(["submit", "--dry-run", *shlex.split(text)])
        assert not list(tmp_path.glob("*.sbatch"))
        return status, *capsys.readouterr()

    return run


def training_words(text, task=0):
    """What bash passes to the training command."""
    echo = text.replace(f"exec {shlex.quote(sys.executable)}", "printf '%s\\0'")
    out = subprocess.check_output(["bash", "-c", echo], env=os.environ | {"SLURM_ARRAY_TASK_ID": str(task)})
    words = out.decode().split("\0")[:-1]
    return words[words.index(sys.executable) + 3 :]


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from([*" '\"\\$`*#;!~\né", "--", "a", "{seed}"])).map("".join), max_size=6))
def test_any_word_survives_the_shell(words):
    text = script(Stage("sft", tuple(words), {}), 1, [5, 77], saves=True)
    assert training_words(text, task=1) == ["sft", *(word.replace("{seed}", "77") for word in words)]


def test_options_are_sorted_wherever_they_stand():
    first, second = stages_of(
        shlex.split("-J sft --site=x -N2 -d afterok:1 reward --lr -1e-4 --exclusive --then ppo -N 4 --a"),
        training_commands(),
    )
    shared = {"job-name": "sft", "site": "x", "exclusive": None}
    assert first == Stage("reward", ("--lr", "-1e-4"), shared | {"nodes": "2", "dependency": "afterok:1"})
    assert second == Stage("ppo", ("--a",), shared | {"nodes": "4"})


def test_the_file_has_a_task_for_each_gpu_and_a_warning(dry_run):
    status, out, err = dry_run("--nodes 2 --gpus-per-node a100:4 -t 2:00:00 -c 6 --tp 2 --save run --warn-minutes 10")
    assert status == 0 and "has no --save-interval" in err
    assert training_words(out) == ["pretrain", "--tp", "2", "--save", "run"]
    expected = "nodes=2 ntasks-per-node=4 gpus-per-node=a100:4 time=2:00:00 signal=B:USR1@600 requeue open-mode=append"
    assert {f"#SBATCH --{option}" for option in expected.split()} <= set(out.splitlines())
    assert "srun --kill-on-bad-exit --cpus-per-task=6" in out


def test_set_up_lines_run_before_the_command(dry_run):
    status, out, _ = dry_run("--setup 'name=$UNSET_NAME-x' --setup 'export SLURM_ARRAY_TASK_ID=1' --seeds 5 6 --tp 2")
    assert status == 0 and training_words(out, task=0)[-2:] == ["--seed", "6"]
    with pytest.raises(subprocess.CalledProcessError):
        training_words(dry_run("--setup false --tp 2")[1])


@pytest.mark.parametrize(
    ("options", "flags", "warnings"),
    [
        ("--gpus-per-node 8", "--zero-stage 1 --tp 2 --sequence-parallel", []),
        ("--gpus-per-node 8", "--zero-stage 0", ["and one H100 has", "name it in --device"]),
        ("--gres gpu:a100_40gb:8", "--zero-stage 1", ["one A100-40GB has"]),
        ("--gpus-per-node 8 --device B200", "--zero-stage 0", []),
        ("--ntasks-per-node 8", "--train-iters 41", ["reads data 4.1 times"]),
    ],
)
def test_warnings_of_memory_and_of_repeated_data(dry_run, options, flags, warnings):
    write_pair("data", [[1] * 1024] * 80 + [[1]])
    model = "--arch llama --num-layers 32 --hidden-size 4096 --vocab-size 32000 --seq-length 1024 --global-batch-size 8"
    run = "--data-path data --split 1 --train-iters 40 --save run --save-interval 10"
    status, _, err = dry_run(f"{options} {model} {run} {flags}")
    assert status == 0 and err.count("warning") == bool(warnings) and all(warning in err for warning in warnings), err


def test_each_seed_has_its_own_outputs_and_feeds_its_own_next_stage(dry_run, tmp_path):
    (tmp_path / "a.yaml").write_text(
        json.dumps(
            {"save": "a", "tensorboard_dir": "a/tb", "export-to": "hf", "init-from": "./base", "train-data": "d.jsonl"}
        )
    )
    status, out, err = dry_run(
        "--seeds 7 8 -d afterok:1 sft --config a.yaml --metrics_file=m.jsonl --push-to-hub me/m "
        "--then sft --init-from ./hf --train-data d.jsonl --save b-{seed}"
    )
    assert status == 0, err
    first, second = (" ".join(training_words(text, task=1)) for text in out.split("#!/bin/bash")[1:])
    assert "--array=0-1" in out and "--dependency=aftercorr" in out
    assert first == (
        "sft --config a.yaml --seed 8 --save a/seed-8 --tensorboard-dir a/seed-8/tb --export-to hf/seed-8 "
        "--metrics-file seed-8/m.jsonl --push-to-hub me/m-seed-8"
    )
    assert second == "sft --train-data d.jsonl --seed 8 --init-from hf/seed-8 --save b-8"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--trian-iters 3", "Did you mean --train-iters"),
        ("--gpus-per-node 3 --tp 3", "does not divide"),
        ("--nodes 3 --gpus-per-node 1 --tensor-model-parallel-size 2", "not a multiple"),
        ("--gpus-per-node 4 --dp 2", "4 replicas"),
        ("--gpus-per-node 3", "--global-batch-size"),
        ("--data-path ./absent --train-iters 3 --num-layers 2 --hidden-size 8 --num-attention-heads 2", "absent"),
        ("--save a --then sft --init-from a --lr fast", "takes a number"),
        ("--save a --then pretrain --init-from ./elsewhere", "elsewhere"),
        ("--save a --then pretrain --save a", "two stages"),
        ("--save a --time 5", "no time to train"),
        ("--array 0-3", "--seeds"),
        ("--seeds 1 1", "differ"),
        ("--seeds 1 2 --seed 3", "Drop one"),
        ("--save a-{seed}", "needs --seeds"),
        ("--ntasks 4", "cannot take"),
        ("--job-name 'a\nb'", "line break"),
        ("--nodes", "needs a value"),
        ("stf --lr 1", "not a task"),
        ("--push-to-hub me/m", "--export-to"),
    ],
)
def test_what_cannot_run_is_not_submitted(dry_run, words, cause):
    status, out, err = dry_run(words)
    assert (status, out) == (2, "") and cause in err


def test_slurms_times():
    times = {"90": 90, "2:30": 2.5, "1:02:00": 62, "1-2": 1560, "1-0:30": 1470, "0": None, "UNLIMITED": None}
    assert {text: minutes_of(text) for text in times} == times


@pytest.mark.parametrize(
    ("reason", "saved", "terminated", "job", "requeues"),
    [
        (JOB_WARNING, True, False, "RUNNING None", True),
        ("--exit-interval", True, False, "RUNNING None", True),
        (SIGTERM, True, False, "RUNNING 2030-01-01T00:00:00", True),
        (SIGTERM, True, False, "RUNNING None", False),
        (JOB_WARNING, True, True, "RUNNING None", False),
        (JOB_WARNING, True, False, "COMPLETING None", False),
        (JOB_WARNING, False, False, "RUNNING None", False),
        (STOP_FILE, True, False, "RUNNING None", False),
    ],
)
def test_only_a_saved_run_that_nobody_stopped_requeues(reason, saved, terminated, job, requeues):
    fields = dict(zip(("JobState", "PreemptTime"), job.split(), strict=True))
    assert (requeue_obstacle(Stop(reason, 3, saved), terminated, fields) is None) == requeues


def test_tp_groups_that_span_nodes_are_found():
    assert cross_node_tp_warning("aabb", 2) is cross_node_tp_warning("abab", 1) is None
    assert "ranks 2 to 3 spans the nodes a, b" in cross_node_tp_warning("aaab", 2) and cross_node_tp_warning("abab", 2)


@pytest.mark.parametrize("gres", ["gpu:4", "gpu:a100:4"])
def test_gpus_asked_for_as_gres_get_a_task_each(dry_run, gres):
    status, out, err = dry_run(f"--nodes 2 --gres {gres} --save run")
    assert status == 0 and "--ntasks-per-node=4" in out, err


def test_seeds_share_no_samples_and_no_stop_file():
    changes = per_seed({"samples-dir": "samples", "stop-file": "halt"}, {})
    assert (changes["samples-dir"], changes["stop-file"]) == ("samples/seed-{seed}", "seed-{seed}/halt")


@pytest.mark.parametrize(("binding", "bound"), [("", True), ("none", False)])
def test_binding_can_be_turned_off(monkeypatch, binding, bound):
    for name, value in dict(GPUS_PER_TASK="1", GPU_BIND=binding, STEP_TASKS_PER_NODE="4").items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert gpus_bound_to_tasks() == bound


def test_seeds_of_a_branch_get_its_note_once(dry_run):
    succeeds("pretrain --train-iters 1 --save old --metrics-file old.jsonl")
    status, _, err = dry_run("--seeds 1 2 --config old --save new")
    assert status == 0 and err.count("left out: --metrics-file old.jsonl") == 1, err
