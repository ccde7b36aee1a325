import io
import json
import math
import os
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megalm.config.settings import ReportFlags
from megalm.errors import UserError
from megalm.metrics.marks import Mark
from megalm.metrics.reporter import Reporter, check_outputs


@pytest.fixture
def flags(tmp_path):
    return ReportFlags(metrics_file=str(tmp_path / "new" / "m.jsonl"), tensorboard_dir=str(tmp_path / "board"))


def step(number, loss=2.0):
    return {"step": number, "loss": loss, "grad_norm": 0.5, "lr": 1e-3, "step_time": 30.0, "tokens_per_s": 12345.6}


def train(flags, first, last, loss, **options):
    reporter = Reporter(flags, first, last, **options)
    for number in range(first + 1, last + 1):
        reporter.step(step(number, loss))
        if number % 2 == 0:
            reporter.evaluation({"step": number, "eval_loss": loss})
    return reporter


def written(flags, field, tag):
    """The same curve as the metrics file has it, and as TensorBoard's own reader finds it without purging."""
    with open(flags.metrics_file) as file:
        records = [json.loads(line, parse_constant=pytest.fail) for line in file]
    board = EventAccumulator(flags.tensorboard_dir, purge_orphaned_data=False).Reload()
    curve = [(record["step"], record[field]) for record in records if field in record]
    assert curve == [(event.step, event.value if math.isfinite(event.value) else None) for event in board.Scalars(tag)]
    return curve


def test_a_resume_drops_later_steps_and_torn_writes(flags, tmp_path):
    train(flags, 0, 5, 3.0)
    with open(flags.metrics_file, "a") as file:
        file.write('{"step": 6, "lo')
    (events,) = (tmp_path / "board").iterdir()
    events.write_bytes(events.read_bytes()[:-9])
    train(flags, 2, 4, 1.0)
    assert written(flags, "loss", "train/loss") == [(1, 3), (2, 3), (3, 1), (4, 1)]
    assert written(flags, "eval_loss", "eval/loss") == [(2, 3), (4, 1)]


def test_a_repeated_evaluation_replaces_only_its_own_kind(flags):
    train(flags, 0, 2, 3.0).evaluation({"step": 2, "test_loss": 5.0, "test_loss_by_position": [[8, 6.0], [16, 4.0]]})
    resumed = Reporter(flags, 2, 2)
    for loss in (2.5, 1.5):
        resumed.evaluation({"step": 2, "eval_loss": loss, "eval_loss/books": loss})
    assert (
        written(flags, "eval_loss", "eval/loss") == written(flags, "eval_loss/books", "eval/loss/books") == [(2, 1.5)]
    )
    assert written(flags, "test_loss", "test/loss") == [(2, 5)]
    assert written(flags, "loss", "train/loss") == [(1, 3), (2, 3)]


def test_json_stays_strict(flags):
    reporter = Reporter(flags, 0, 1)
    reporter.step(step(1, math.nan))
    reporter.evaluation({"step": 1, "eval_loss": math.inf, "eval_loss_by_position": [[4, math.nan]]})
    assert written(flags, "loss", "train/loss") == written(flags, "eval_loss", "eval/loss") == [(1, None)]


def test_replaced_records_start_empty(flags):
    train(flags, 0, 3, 3.0)
    train(flags, 2, 3, 1.0, replaced=["metrics_file", "tensorboard_dir"])
    assert written(flags, "loss", "train/loss") == [(3, 1)]


def test_of_two_runs_that_start_together_only_the_first_to_write_has_the_file(tmp_path, capsys):
    flags = ReportFlags(metrics_file=str(tmp_path / "m"))
    first, second = (Reporter(flags, 0, 2, Mark(run, "sft")) for run in "ab")
    for number in (1, 2):
        first.step(step(number))
        second.step(step(number))
    assert [json.loads(line)["run"] for line in (tmp_path / "m").read_text().splitlines()] == ["a", "a"]
    assert capsys.readouterr().out.count("another run is writing there") == 1


@pytest.mark.parametrize("content", ['{"text": "my corpus"}\n', "notes", '{"step": 1, "version": 2}\n'])
@pytest.mark.parametrize("first_step", [0, 4])
def test_another_kind_of_file_is_never_replaced(tmp_path, content, first_step):
    (path := tmp_path / "file").write_text(content)
    with pytest.raises(UserError, match=r"not a metrics file|version 2"):
        Reporter(ReportFlags(metrics_file=str(path)), first_step, 9, replaced=["metrics_file"])
    assert path.read_text() == content


def test_impossible_outputs_are_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    for flags, cause in [
        (ReportFlags(metrics_file=str(tmp_path)), "is a folder"),
        (ReportFlags(metrics_file=str(tmp_path / "file" / "m")), "is a file"),
        (ReportFlags(tensorboard_dir=str(tmp_path / "file")), "is a file"),
    ]:
        with pytest.raises(UserError, match=cause):
            check_outputs(flags)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_warns_once_and_training_goes_on(capsys):
    train(ReportFlags(metrics_file="/dev/full"), 0, 3, 1.0)
    out = capsys.readouterr().out
    assert out.count("warning") == 1 and "step 3/3" in out


def test_a_log_gets_plain_lines(capsys):
    reporter = Reporter(ReportFlags(), 0, 200)
    reporter.console.say("from a\x1b[2Jb\udcff")
    reporter.console.tick(9)
    reporter.step(step(10))
    reporter.evaluation({"step": 10, "eval_loss": 2.0, "eval_perplexity": 7.389, "eval_loss/books": 1.0})
    reporter.close()
    assert capsys.readouterr().out.splitlines() == [
        r"from a\x1b[2Jb\udcff",
        "step  10/200 | loss 2.0000 | grad norm 0.500 | lr 1.00e-03 | 12,346 tokens/s | 1h 35m left",
        "validation at step 10 | loss 2.0000 | perplexity 7.3890 | loss on books 1.0000",
    ]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    reporter = Reporter(ReportFlags(), 4, 20)
    reporter.console.tick(5)
    reporter.step(step(10))
    reporter.close()
    last = terminal.getvalue().rpartition("\r")[2]
    assert "50%" in last and "step 10/20, loss 2.0000, grad norm 0.500, lr 1.00e-03" in last and "left" in last
    assert "step 10/20 | loss 2.0000 | grad norm 0.500" in terminal.getvalue()  # The line stays above the bar.


def test_peak_memory_is_this_process_own():
    measure = (
        "import types; from megalm.metrics.hardware import peak_memory_bytes as peak; "
        "cpu = types.SimpleNamespace(type='cpu'); before = peak(cpu); b'x' * (50 << 20); print(before, peak(cpu))"
    )
    inherit = f"import os, sys; b'x' * (200 << 20); os.execv(sys.executable, [sys.executable, '-c', {measure!r}])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    before, after = map(int, subprocess.check_output([sys.executable, "-c", inherit], env=environment).split())
    assert before < 100 << 20 and 45 << 20 < after - before < 55 << 20
