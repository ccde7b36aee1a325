"""Whole runs: reports, evaluation, stopping, and resuming."""

import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megalm.checkpoint.load import open_model
from megalm.errors import UserError
from megalm.tasks.pretrain.data import open_corpus, prepare
from megalm.tasks.pretrain.task import Pretrain
from support.corpora import write_pair
from support.models import tiny_model
from support.oracle import loss_of
from support.ranks import RankFailure
from support.training import metrics_in, pretrain, settings_of, stored

MODEL = "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --vocab-size 211"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


def documents(seed, count=40):
    rng = np.random.default_rng(seed)
    return [[*rng.integers(1, 60, length), 0] for length in rng.integers(2, 24, count)]


@pytest.fixture
def flags(tmp_path):
    """A run of about 25 samples an epoch, so that a few steps cross several."""
    data = write_pair(tmp_path / "data", documents(0))

    def flags(name, extra="", model=MODEL):
        return (
            f"{model} --data-path {data} --split 70,30,0 --eod-token 0 --seq-length 16 --global-batch-size 8 --lr 1e-2 "
            f"--adam-eps 1e-3 --lr-warmup-iters 2 --train-iters 8 --log-interval 1 --save {tmp_path / name} "
            f"--metrics-file {tmp_path / name}.jsonl {extra}"
        )

    return flags


def column(lines, name):
    return [line[name] for line in lines if name in line]


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("step-*"))


def test_the_metrics_file(flags):
    lines = pretrain(flags("a", "--rampup-batch-size 4 2 16 --eval-interval 3 --log-interval 2 --train-iters 5 --dp 2"))
    assert [(line["step"], "eval_loss" in line) for line in lines] == [(2, 0), (3, 1), (4, 0), (5, 0), (5, 1)]
    assert column(lines, "samples") == [8, 20, 28] and column(lines, "tokens") == [128, 320, 448]
    assert column(lines, "lr") == pytest.approx([5e-3, 1e-2 * 2 / 3, 1e-2 / 3])
    assert lines[1]["eval_perplexity"] == pytest.approx(math.exp(lines[1]["eval_loss"]))
    assert lines[0]["tokens_per_s"] * lines[0]["step_time"] == pytest.approx(64)
    assert all(lines[0][name] > 0 for name in ("grad_norm", "peak_memory_bytes", "tflops", "mfu", "comm_wait"))


@pytest.mark.parametrize(
    "layout", ["", "--dp 4 --pp 2", "--cp 2 --tp 2 --sequence-parallel", pytest.param("--cp 3", marks=pytest.mark.slow)]
)
def test_validation_loss_is_the_mean_over_all_scored_tokens(flags, tmp_path, layout):
    oracle = tiny_model("gpt2", tmp_path / "hf")
    words = flags(
        "a",
        f"--skip-train --eod-mask-loss --reset-attention-mask --loss-by-position 16 {layout}",
        f"--init-from {tmp_path}/hf",
    )
    (part,) = open_corpus(prepare(settings_of(words), None), None).evaluation("valid")
    examples = part.examples(range(part.size))
    (line,) = pretrain(words)
    assert part.size % 4 and line["eval_loss"] == pytest.approx(loss_of(oracle, examples).item(), abs=1e-5)
    for example in examples:
        example.weights[~np.isin(np.arange(16), example.offsets)] = 0
    assert line["eval_loss_by_position"][0] == pytest.approx([1, loss_of(oracle, examples).item()], abs=1e-5)


@pytest.mark.parametrize(
    "layout", ["--fp16 --initial-loss-scale 4e6 --hysteresis 1", "--tp 2 --pp 2 --dp 2 --sequence-parallel"]
)
def test_resuming_is_bitwise_equal_to_not_stopping(flags, tmp_path, layout):
    extra = f"--rampup-batch-size 4 4 8 --prefix-lm --loss-on-targets-only {layout}"
    unbroken = pretrain(flags("a", extra))
    for stop in (3, 7, 8):
        resumed = pretrain(flags("b", f"{extra} --exit-interval {stop}"))
        assert resumed[-1]["step"] == stop
    for name in ("step", "loss", "grad_norm", "lr", "samples", "tokens", "loss_scale", "skipped", "eval_loss"):
        assert column(resumed, name) == column(unbroken, name)
    torch.testing.assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), atol=0, rtol=0)


def test_a_run_moves_between_layouts(flags, tmp_path, capfd):
    unbroken = pretrain(flags("a", NO_DROPOUT))
    for layout in ("--tp 2 --cp 2 --exit-interval 2", "--pp 2 --dp 2 --exit-interval 5", "--cp 4"):
        moved = pretrain(flags("b", f"{NO_DROPOUT} {layout}"))
    assert column(moved, "loss") == pytest.approx(column(unbroken, "loss"), abs=1e-5)
    torch.testing.assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), atol=1e-5, rtol=0)
    assert "--tp 2 -> 1, --pp 1 -> 2" in capfd.readouterr().out


def test_extending_and_branching_onto_another_blend(flags, tmp_path, capfd):
    pretrain(flags("a", "--save-interval 2 --train-iters 4"))
    assert column(pretrain(flags("a", "--save-interval 2 --train-iters 6 --keep-last 1 --keep-every 4")), "samples")[
        -3:
    ] == [32, 40, 48]
    assert steps_in(tmp_path / "a") == [4, 6]
    other = write_pair(tmp_path / "other", documents(1))
    branch = flags("b", f"--load {tmp_path}/a/step-00000004 --data-path 1 {tmp_path}/data 3 {other}", model="")
    with pytest.raises(UserError, match="--allow-data-change"):
        pretrain(branch)
    for stop in (6, 8):  # The second start goes on from its own save.
        lines = pretrain(f"{branch} --allow-data-change --exit-interval {stop}")
    assert column(lines, "step") == [5, 6, 7, 8, 8] and {"eval_loss/data", "eval_loss/other"} < set(lines[-1])
    assert "data changed" in capfd.readouterr().out


@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
def test_warm_starts(flags, tmp_path, precision):
    pretrain(flags("a", "--train-iters 3"))
    before = stored(tmp_path / "a")
    for name, extra in (("b", ""), ("c", "--init-optimizer")):
        lines = pretrain(
            flags(
                name,
                f"--train-iters 1 --lr 0 --dp 2 {precision} {extra}",
                f"--init-from {tmp_path}/a",
            )
        )
        after = stored(tmp_path / name)
        torch.testing.assert_close(after["weight"], before["weight"], atol=0, rtol=0)
        assert lines[0]["step"] == 1 and open_model(str(tmp_path / name)).optimizer_step == (4 if extra else 1)
    # Both took the same gradient, so their moments differ by just what one of them inherited.
    fresh, warm = (stored(tmp_path / name)["exp_avg"] for name in "bc")
    for name, moment in before["exp_avg"].items():
        torch.testing.assert_close(warm[name] - fresh[name], 0.9 * moment, atol=1e-8, rtol=1e-4)


def test_another_run_is_refused_and_left_untouched(flags, tmp_path):
    tiny_model("gpt2", tmp_path / "hf")
    pretrain(flags("a", "--train-iters 1"))
    pretrain(flags("b", "--train-iters 1", f"--init-from {tmp_path}/hf"))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for words, cause in [
        (flags("a", "--hidden-size 32"), "another model .hidden_size 16 -> 32"),
        (flags("a", f"--init-from {tmp_path}/hf"), "started from randomly initialised weights"),
        (flags("a", f"--load {tmp_path}/b"), "holds another run"),
        (flags("b"), "holds another run"),
        (flags("a", "--seed 1"), "--allow-data-change"),
        (flags("c", "--num-layers 2", f"--init-from {tmp_path}/hf"), "change the shape"),
        (flags("c", f"--metrics-file {tmp_path}/a.jsonl"), "--overwrite"),
        (flags("c", "--split 99,1,0"), "validation data has no whole sample"),
    ]:
        with pytest.raises(UserError, match=cause):
            prepare(settings_of(words), None)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    (tmp_path / "hf").rename(tmp_path / "gone")
    assert prepare(settings_of(flags("b", model=f"--init-from {tmp_path}/hf")), None).resume


def test_a_damaged_save_is_reported_and_survived(flags, tmp_path, capfd):
    unbroken = pretrain(flags("a", "--save-interval 2 --dp 2"))
    flipped, short = (tmp_path / f"a/step-0000000{step}/rank-00001.safetensors" for step in (6, 8))
    content = bytearray(flipped.read_bytes())
    content[-9] ^= 1
    flipped.write_bytes(content)
    os.truncate(short, 1000)
    capfd.readouterr()
    again = pretrain(flags("a", "--save-interval 2 --dp 2"))
    said = capfd.readouterr().out
    assert str(flipped) in said and str(short) in said and f"resuming from {tmp_path}/a/step-00000004" in said
    assert column(again, "loss") == column(unbroken, "loss")


class Meddling(Pretrain):
    """Does something on the last rank, from its fourth micro-batch on."""

    calls = 0

    def loss(self, head, hidden, batch, scales):
        self.calls += 1
        loss = super().loss(head, hidden, batch, scales)
        meddle = self.calls > 3 and dist.get_rank() == dist.get_world_size() - 1 and torch.is_grad_enabled()
        return (self.meddle(loss, hidden) if meddle else None) or loss


class Signalled(Meddling):
    def meddle(self, loss, hidden):
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))


class StopFile(Meddling):
    def meddle(self, loss, hidden):
        Path(os.environ["STOP"]).touch()


class FullDisk(Meddling):
    def meddle(self, loss, hidden):
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


class NaNLoss(Meddling):
    def meddle(self, loss, hidden):
        return loss._replace(sums={name: value * torch.nan for name, value in loss.sums.items()})


class InfiniteGradient(Meddling):
    def meddle(self, loss, hidden):
        hidden.register_hook(lambda grad: grad * torch.inf)


@pytest.mark.parametrize(("task", "number"), [(Signalled, signal.SIGTERM), (Signalled, signal.SIGUSR1), (StopFile, 0)])
def test_a_warning_to_one_rank_makes_all_save_and_leave(flags, tmp_path, monkeypatch, task, number):
    monkeypatch.setenv("SIGNAL", str(int(number)))
    monkeypatch.setenv("STOP", str(tmp_path / "a/stop"))
    pretrain(flags("a", "--tp 2 --dp 2"), task)
    assert steps_in(tmp_path / "a") == [4]
    assert column(pretrain(flags("a")), "step") == [1, 2, 3, 4, 5, 6, 7, 8, 8]


def test_exit_by_wall_time(flags, tmp_path):
    pretrain(flags("a", "--exit-duration-in-mins 1e-9"))
    assert steps_in(tmp_path / "a") == [1]


@pytest.mark.parametrize(
    ("task", "extra", "cause", "saved"),
    [
        (NaNLoss, "--save-interval 3 --log-interval 100", "the loss at step 4 is nan", [3]),
        (InfiniteGradient, "--save-interval 13 --train-iters 30", "only skips", []),
        (FullDisk, "--save-interval 2", "step 4 was not saved", [2]),
    ],
)
def test_a_run_that_goes_wrong_stops_with_the_reason_and_can_go_on(flags, tmp_path, task, extra, cause, saved):
    with pytest.raises(RankFailure, match=cause):
        pretrain(flags("a", f"--dp 2 {extra}"), task)
    assert steps_in(tmp_path / "a") == saved
    assert column(pretrain(flags("a")), "step")[-2:] == [8, 8]


def test_a_skipped_step_leaves_weights_and_moments_untouched(flags, tmp_path):
    lines = pretrain(flags("a", "--dp 2 --train-iters 4 --save-interval 3"), InfiniteGradient)
    assert (lines[3]["skipped"], lines[3]["grad_norm"]) == (1, None)
    torch.testing.assert_close(stored(tmp_path / "a"), stored(tmp_path / "a/step-00000003"), atol=0, rtol=0)
    assert open_model(str(tmp_path / "a")).optimizer_step == 3


def test_passing_over_a_step_uses_its_data_and_not_its_rate(flags):
    plain, passed = (
        pretrain(flags(name, f"--train-iters 4 {extra}"))
        for name, extra in (("a", ""), ("b", "--iterations-to-skip 2"))
    )
    assert column(passed, "samples") == [8, 24, 32] and column(passed, "lr") == column(plain, "lr")[:3]


def test_profile_writes_a_trace(flags, tmp_path):
    pretrain(flags("a", f"--train-iters 4 --profile --profile-dir {tmp_path}"))
    events = json.loads((tmp_path / "step3-rank0.json").read_text())["traceEvents"]
    assert any(event.get("name") == "aten::_fused_adamw_" for event in events)
    assert len(metrics_in(tmp_path / "a.jsonl")) == 5


def test_a_resume_does_not_replace_another_runs_export(flags, tmp_path):
    pretrain(flags("a", f"--train-iters 1 --export-to {tmp_path}/out"))
    weights = (tmp_path / "out/model.safetensors").read_bytes()
    pretrain(flags("b", "--train-iters 2 --exit-interval 1"))
    with pytest.raises(RankFailure, match="--overwrite"):
        pretrain(flags("b", f"--train-iters 2 --export-to {tmp_path}/out"))
    assert (tmp_path / "out/model.safetensors").read_bytes() == weights


def test_going_back_to_an_earlier_step_costs_its_run_nothing(flags, tmp_path):
    pretrain(flags("a", "--train-iters 2 --save-interval 1"))
    back = f"--load {tmp_path}/a/step-00000001 --metrics-file {tmp_path}/a.jsonl"
    with pytest.raises(UserError, match="holds an earlier run"):
        prepare(settings_of(flags("b", back)), None)
    assert prepare(settings_of(flags("b", f"{back} --skip-train")), None).settings.reports.metrics_file is None
    assert "outranked by step 2" in prepare(settings_of(flags("a", back)), None).notices[0]


def test_a_whole_held_out_set_can_be_scored(tmp_path):
    data = write_pair(tmp_path / "data", documents(0))
    (line,) = pretrain(f"{MODEL} --skip-train --valid-data-path {data} --seq-length 16 --metrics-file {tmp_path}/m")
    assert line["eval_loss"] == pytest.approx(math.log(211), abs=0.05)


def test_decay_reaches_norms_only_on_request(flags, tmp_path):
    for name in ("matrices", "all"):
        pretrain(flags(name, f"--train-iters 1 --lr-warmup-iters 0 --weight-decay 2 --weight-decay-on {name}"))
    spared, decayed = (stored(tmp_path / name)["weight"] for name in ("matrices", "all"))
    torch.testing.assert_close(spared["norm.weight"] - decayed["norm.weight"], torch.full((16,), 0.02))
    assert torch.equal(spared["embedding.weight"], decayed["embedding.weight"])
