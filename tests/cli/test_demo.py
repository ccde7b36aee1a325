import json
import subprocess
from pathlib import Path

import pytest

from megalm.cli.demo import pretrain as demo
from megalm.cli.main import main


def test_a_shell_reads_the_printed_commands_back(monkeypatch, capsys):
    monkeypatch.setattr(demo, "run_command", lambda command: 0)
    for command in demo.commands(Path("it's $HOME/a  b"), cpu=True, train_iters=300):
        demo.echo_and_run(command)
        script = 'megalm() { printf "%s\\n" "$@"; }\n' + capsys.readouterr().out.removeprefix("\n$ ")
        assert subprocess.check_output(["sh", "-c", script], text=True).splitlines() == command


def test_a_second_demo_keeps_the_first_and_a_failure_stops_it(tmp_path, monkeypatch, capsys):
    ran = []
    monkeypatch.setattr(demo, "run_command", lambda command: ran.append(command) or 3 * (command[0] == "pretrain"))
    for folder in ("demo", "demo-2"):
        assert main(["demo", "--cpu", "--output", str(tmp_path / "demo")]) == 3
        assert ran[-1][0] == "pretrain" and str(tmp_path / folder / "checkpoints") in ran[-1] and "--cpu" in ran[-1]
    assert (tmp_path / "demo" / "text.jsonl").read_bytes() == (tmp_path / "demo-2" / "text.jsonl").read_bytes()
    assert "is in use" in capsys.readouterr().out


@pytest.mark.parametrize(("words", "steps", "warmup"), [([], "300", "20"), (["--train-iters", "3"], "3", "0")])
def test_the_warm_up_follows_the_demos_length(tmp_path, monkeypatch, words, steps, warmup):
    ran = {}
    monkeypatch.setattr(demo, "documents", lambda: ["text"])
    monkeypatch.setattr(demo, "run_command", lambda command: ran.update({command[0]: " ".join(command)}) or 0)
    assert main(["demo", "--cpu", "--output", str(tmp_path), *words]) == 0
    assert f" --train-iters {steps} --lr-warmup-iters {warmup} " in ran["pretrain"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_learns(tmp_path, capfd):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    written = capfd.readouterr().out.rpartition(f"\n{demo.PROMPT}")
    assert "$ megalm generate" in written[0] and written[2].strip()
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    losses = [record["eval_loss"] for record in records if "eval_loss" in record]
    assert losses[-1] < losses[0] - 0.5
    assert (tmp_path / "loss.png").stat().st_size and any((tmp_path / "checkpoints").iterdir())
