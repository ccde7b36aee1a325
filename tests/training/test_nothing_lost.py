"""A run's checkpoints and records survive a lost log, other commands, damage and a full disk."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from megalm.checkpoint.lock import Lease
from megalm.cli.main import main
from megalm.metrics.reporter import entries_in
from support.corpora import write_pair
from support.finetuning import byte_tokenizer, write_rows
from support.training import metrics_in

MODEL = "--cpu --num-layers 1 --hidden-size 16 --num-attention-heads 2 --global-batch-size 2 --log-interval 1"
PRETRAIN = f"pretrain {MODEL} --vocab-size 64 --data-path data --split 70,30,0 --seq-length 8 --eval-iters 1"
ROWS = f"{MODEL} --tokenizer-model tokenizer --train-data rows.jsonl --seq-length 32"
SFT = f"sft {ROWS} --eval-data rows.jsonl --eval-new-tokens 2 --eval-interval 1"
RELEASE = Path(__file__).parents[1] / "release" / "3a7d1e6"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (tmp_path / "work" / "tokenizer").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_pair(Path("data"), np.random.default_rng(0).integers(0, 64, (20, 12)).tolist())
    byte_tokenizer(Path("tokenizer"))
    row = {"prompt": "the", "completion": " one", "chosen": " one", "rejected": " not"}
    write_rows(Path("rows.jsonl"), [{name: row[name] for name in ("prompt", "completion")}] * 4)
    write_rows(Path("pairs.jsonl"), [{name: row[name] for name in ("prompt", "chosen", "rejected")}] * 4)


@pytest.fixture
def megalm(capfd):
    def run(command, status=0):
        found = main(shlex.split(command))
        said = "".join(capfd.readouterr())
        assert found == status, said
        return said

    return run


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def saved_steps(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("step-????????"))


def flip_a_bit(step):
    path = Path(f"run/step-{step:08d}/rank-00000.safetensors")
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def start(command, *launcher, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen([sys.executable, *launcher, "-m", "megalm", *command.split()], env=environment, **options)


TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


@pytest.mark.parametrize("layout", [pytest.param("", marks=slow), "--dp 2"])
def test_a_signal_that_also_ends_the_reader_of_the_log_still_saves(layout):
    command = f"{PRETRAIN} --train-iters 100000 --eval-iters 0 --save run {layout}"
    with start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert any(line.startswith(b"step") for line in process.stdout)
        process.stdout.close()
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 0 and len(saved_steps()) == 1


@slow
@pytest.mark.parametrize("log", ["closed", "full"])
def test_a_run_whose_log_cannot_be_written_finishes(log):
    with open("/dev/full", "w") as full:
        options = {"preexec_fn": lambda: os.closerange(0, 3)} if log == "closed" else {"stdout": full, "stderr": full}
        assert start(f"{PRETRAIN} --train-iters 3 --save run --dp 2", **options).wait() == 0
    assert saved_steps() == [3] and Path("run/finished.json").exists()


def test_requeue_requeues_without_a_log_and_gives_torchrun_time_to_save(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> calls\necho JobState=RUNNING\n')
    stop = json.dumps({"stop": {"reason": "SIGUSR1", "step": 3, "saved": True}})
    (tmp_path / "job").write_text(
        f"#!/bin/sh\necho $TORCH_ELASTIC_SHUTDOWN_TIMEOUT > grace\necho '{stop}' > $MEGALM_MAILBOX/stop.json\n"
    )
    for name in ("scontrol", "job"):
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with start("requeue job", stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == 75
    assert Path("calls").read_text() == "show job 7\nrequeue 7\n" and Path("grace").read_text() == "1800\n"


RECORDS = {"--metrics-file": "m.jsonl", "--tensorboard-dir": "board", "--samples-dir": "samples"}
ALL_RECORDS = " ".join(f"{flag} {path}" for flag, path in RECORDS.items())


@pytest.mark.parametrize("lost", [[2], [1, 2]], ids=["after a save", "before the first save"])
def test_skip_train_leaves_a_live_runs_records_alone(megalm, lost):
    command = f"{SFT} --train-iters 9 --save run --save-interval 1 --exit-interval 2 --overwrite {ALL_RECORDS}"
    megalm(command)
    for step in lost:  # As if the run had logged these steps but not saved them.
        shutil.rmtree(f"run/step-{step:08d}")
    before = files()
    said = megalm(f"{command} --skip-train")
    assert files() == before and "validation at step" in said
    assert all(f"{flag} belongs to the training run" in said for flag in RECORDS)


def test_evaluations_of_a_run_collect_in_a_file_of_their_own(megalm):
    megalm(f"{PRETRAIN} --train-iters 2 --save run --save-interval 1")
    for step in (2, 1, 2):
        megalm(f"{PRETRAIN} --skip-train --load run/step-{step:08d} --metrics-file evaluations")
    assert [line["step"] for line in metrics_in("evaluations")] == [1, 2]


def test_evaluations_of_several_runs_share_a_folder_unless_one_would_be_replaced(megalm):
    for name, steps in (("a", 1), ("b", 2), ("c", 2)):
        megalm(f"{PRETRAIN} --train-iters {steps} --save {name} --metrics-file {os.devnull}")
    for name, status in (("a", 0), ("b", 0), ("c", 2)):
        megalm(f"{PRETRAIN} --skip-train --load {name} --tensorboard-dir board", status)
    assert [entry.step for entry in entries_in("tensorboard_dir", Path("board")) if entry.kind == "eval"] == [1, 2]


def test_values_that_stand_for_no_end_are_within_the_limits(megalm):
    megalm(f"{SFT} --epochs 999999999 --distributed-timeout-minutes 99999999 --exit-interval 1 --save run")
    assert saved_steps() == [1]


def test_another_runs_records_are_taken_only_with_overwrite(megalm):
    megalm(f"{SFT} --train-iters 3 --save first {ALL_RECORDS}")
    megalm(f"{SFT} --train-iters 1 --save second")
    before = files()
    for flag, path in RECORDS.items():
        for start in ("--save second", "--save new", "--load second --save new"):
            said = megalm(f"{SFT} --train-iters 4 {start} {flag} {path}", status=2)
            assert f"{flag} {path} holds an earlier run (`megalm sft`" in said
    assert files() == before

    megalm(f"{SFT} --train-iters 2 --save second {ALL_RECORDS} --overwrite")
    run = json.loads(Path("second/finished.json").read_text())["run"]
    lines = [(line["step"], line.get("run"), line.get("task")) for line in metrics_in("m.jsonl")]
    assert lines == [(2, run, "sft"), (2, None, None)]
    assert [path.name for path in Path("samples").glob("*.csv")] == ["step-00000002.csv"]
    assert "holds an earlier run" in megalm(f"{SFT} --train-iters 4 --save first --tensorboard-dir board", status=2)


@contextmanager
def running(folder):
    lease = Lease(Path(folder))
    try:
        yield
    finally:
        lease.release()


def evaluated_steps():
    """The steps in the metrics file, the TensorBoard folder and the samples folder."""
    records = [entries_in(flag[2:].replace("-", "_"), Path(path)) for flag, path in RECORDS.items()]
    return [sorted(entry.step for entry in entries if entry.kind == "eval") for entries in records]


def test_a_run_continues_the_records_of_the_run_in_load_if_nothing_is_cut(megalm):
    parent = f"{SFT} --train-iters 2 --save run --save-interval 1 {ALL_RECORDS}"
    child = f"{SFT} --train-iters 3 --load run --save next {ALL_RECORDS}"
    megalm(parent)
    before, history = files(), metrics_in("m.jsonl")
    for flag, path in RECORDS.items():
        said = megalm(f"{SFT} --train-iters 3 --load run/step-00000001 --save next {flag} {path}", status=2)
        assert "--overwrite to replace what follows step 1" in said
    with running("run"):
        assert "still running" in megalm(child, status=2)
    assert files() == before

    megalm(child)
    shutil.rmtree("next/step-00000003")  # As if it had been killed before its first save.
    megalm(child)
    assert metrics_in("m.jsonl")[: len(history)] == history and evaluated_steps() == [[1, 2, 3]] * 3

    before = files()
    assert "finished at step 2" in megalm(parent) and "finished at step 3" in megalm(child)
    assert "holds an earlier run" in megalm(f"{parent} --train-iters 4", status=2)
    assert files() == before


def test_a_run_that_has_not_logged_a_step_yet_resumes_in_its_parents_file(megalm):
    command = f"{PRETRAIN} --metrics-file m.jsonl --eval-iters 0"
    megalm(f"{command} --train-iters 1 --save run")
    history = Path("m.jsonl").read_bytes()
    megalm(f"{command} --train-iters 3 --load run --save next --exit-interval 2")
    Path("m.jsonl").write_bytes(history)
    megalm(f"{command} --train-iters 3 --load run --save next")
    assert [line["step"] for line in metrics_in("m.jsonl")] == [1, 3]


def test_skip_train_leaves_the_records_of_the_run_in_load_alone(megalm):
    megalm(f"{SFT} --train-iters 2 --save run --save-interval 1 {ALL_RECORDS}")
    before = files()
    for load in ("run", "run/step-00000001"):
        said = megalm(f"{SFT} --skip-train --load {load} {ALL_RECORDS}")
        assert "validation at step" in said and all(f"{flag} belongs to the training run" in said for flag in RECORDS)
    assert files() == before


def test_a_samples_folder_without_tables_is_taken_only_while_its_run_is_running(megalm):
    command = f"{SFT} --train-iters 1 --samples-dir samples"
    table = Path("samples/step-00000001.csv")
    megalm(f"{command} --save run")
    table.unlink()
    with running("run"):
        assert "holds an earlier run" in megalm(f"{command} --save other", status=2)
    megalm(f"{command} --save other")
    table.unlink()
    shutil.rmtree("other")
    megalm(f"{command} --save other")
    assert table.exists()


def test_overwrite_keeps_the_history_of_the_run_in_load(megalm):
    megalm(f"{PRETRAIN} --train-iters 2 --save run --save-interval 1 --metrics-file m.jsonl")
    before = metrics_in("m.jsonl")
    branch = f"{PRETRAIN} --train-iters 3 --load run/step-00000001 --metrics-file m.jsonl --overwrite"
    megalm(f"{branch} --skip-train")
    assert metrics_in("m.jsonl") == before
    megalm(f"{branch} --save branch")
    first, *later = metrics_in("m.jsonl")
    assert first == before[0] and [line["step"] for line in later] == [2, 3, 3] and later[0]["run"] != first["run"]


def test_records_that_have_moved_are_still_their_runs(megalm):
    megalm(f"{PRETRAIN} --train-iters 1 --save run --metrics-file m.jsonl")
    shutil.copy("m.jsonl", "copy.jsonl")
    os.rename("run", "moved")
    megalm(f"{PRETRAIN} --train-iters 2 --save moved --metrics-file copy.jsonl")
    assert [line["step"] for line in metrics_in("copy.jsonl") if "loss" in line] == [1, 2]


def test_a_kill_before_the_first_save_does_not_block_the_same_command(megalm):
    command = f"{SFT} --train-iters 2 --save run {ALL_RECORDS}"
    megalm(command)
    shutil.rmtree("run/step-00000002")
    other_task = f"reward {ROWS} --train-data pairs.jsonl --train-iters 1 --save run --metrics-file m.jsonl"
    assert "holds an earlier run" in megalm(other_task, status=2)
    megalm(command)
    assert [line["step"] for line in metrics_in("m.jsonl")] == [1, 1, 2, 2] and saved_steps() == [2]


def test_a_folder_is_not_taken_by_another_task(megalm):
    megalm(f"{SFT} --train-iters 1 --save run")
    index = json.loads(Path("run/step-00000001/index.json").read_text())
    assert index["state"]["task"] == "sft"
    before = files()
    ppo = f"ppo {ROWS} --reward-function os:getcwd --max-new-tokens 2 --allow-data-change --train-iters 2 --save run"
    assert "holds a run of `megalm sft`" in megalm(f"submit --dry-run {ppo}", status=2)
    assert files() == before


def test_the_releases_unmarked_runs_keep_their_folders_and_records(megalm, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "files", tmp_path / "release"))
    command = json.loads((RELEASE / "runs.json").read_text())["sft resumed on one rank"]["command"]
    command = command.removeprefix("megalm ")
    before = files()
    for flags, cause in [
        ("--save ppo --allow-data-change --metrics-file new.jsonl", "holds a run of `megalm ppo`"),
        ("--metrics-file metrics/reward.jsonl", "holds an earlier run"),
        ("--samples-dir samples/ppo", "holds an earlier run"),
    ]:
        assert cause in megalm(f"{command} {flags}", status=2)
    megalm(f"{command} --skip-train")
    assert "belongs to the training run" in megalm(f"{command} --skip-train --load sft --save new")
    assert files() == before


@pytest.mark.parametrize("damage", [flip_a_bit, lambda step: shutil.rmtree(f"run/step-{step:08d}")])
def test_a_run_is_finished_only_if_its_last_checkpoint_is_intact(megalm, damage):
    command = f"{PRETRAIN} --train-iters 2 --save run --save-interval 1"
    megalm(command)
    assert megalm(command) == "the run is finished at step 2; to go on, make it longer\n"
    weights = Path("run/step-00000002/rank-00000.safetensors").read_bytes()
    damage(2)
    assert "finished at step 2, but that checkpoint is damaged" in megalm("export --load run --to-hf out", status=2)
    assert "damaged" in megalm(f"{PRETRAIN} --skip-train --init-from run", status=2)
    assert not Path("out").exists()
    assert "resuming from run/step-00000001" in megalm(command)
    assert Path("run/step-00000002/rank-00000.safetensors").read_bytes() == weights
    assert "step-00000002" in megalm("export --load run --to-hf out")


@slow
def test_a_launchers_ranks_verify_a_finished_run_together():
    def rerun():
        process = start(f"{PRETRAIN} --train-iters 2 --save run --save-interval 1", *TORCHRUN, stdout=subprocess.PIPE)
        said = process.communicate()[0].decode()
        assert process.returncode == 0
        return said

    rerun()
    assert rerun() == "the run is finished at step 2; to go on, make it longer\n"
    flip_a_bit(2)
    assert "resuming from run/step-00000001" in rerun() and saved_steps() == [1, 2]


@pytest.mark.parametrize(
    ("victim", "safe"), [("lease.json", 1), ("run.json", 1), ("tfevents", 1), ("index.json", 1), ("finished.json", 2)]
)
def test_a_full_disk_says_what_is_safe_and_the_same_run_goes_on(megalm, monkeypatch, victim, safe):
    command = f"{PRETRAIN} --train-iters 2 --save run --tensorboard-dir board"
    megalm(f"{command} --exit-interval 1")
    open_file = Path.open

    def filling(path, mode="r", *args, **options):
        if victim in path.name and "r" not in mode:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return open_file(path, mode, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", filling)
        message = megalm(command, status=2).splitlines()[-1]
    assert f"No space left on device. The run is safe up to step {safe}. Free some space" in message
    assert f"resuming from run/step-{safe:08d}" in megalm(command) and saved_steps() == [1, 2]
