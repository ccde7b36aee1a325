import importlib.util
import json
from xml.etree import ElementTree

import pytest

from megalm.cli.main import main
from megalm.metrics.plots import draw

RECORDS = [
    {"step": 1, "loss": 5.0},
    {"step": 2, "loss": None},
    {"step": 2, "eval_loss": 4.5, "eval_loss_by_position": [[8, 9.0], [16, 9.0]]},
    {"step": 3, "loss": 3.0},
    {"step": 3, "eval_loss": 3.5, "eval_loss_by_position": [[8, 4.0], [16, 3.0]]},
]


@pytest.fixture
def metrics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, records=RECORDS):
        (tmp_path / name).write_text("\ufeff" + "".join(json.dumps(record) + "\r\n" for record in records) + '{"ste')
        return name

    return write


def test_the_curves_are_the_records():
    by_step, by_position = draw({"run": RECORDS}).axes
    assert [line.get_xydata().tolist() for line in by_step.lines] == [[[1, 5], [3, 3]], [[2, 4.5], [3, 3.5]]]
    assert by_position.lines[0].get_xydata().tolist() == [[8, 4], [16, 3]]
    assert len(draw({"run": RECORDS[:1]}).axes) == 1


def test_ppo_gets_panels_for_score_and_kl():
    records = [{"step": 1, "loss": 0.1, "score": 2, "kl": 0}, {"step": 1, "eval_loss": -3, "eval_score": 3}]
    _, score, kl = draw({"run": records}).axes
    assert [line.get_xydata().tolist() for line in (*score.lines, *kl.lines)] == [[[1, 2]], [[1, 3]], [[1, 0]]]


def test_file_names_stay_text(metrics):
    names = [metrics(r"$\nope{$.jsonl"), metrics("_<b>&.jsonl")]
    assert main(["plot", *names, "--output", "loss.svg"]) == 0
    texts = {element.text for element in ElementTree.parse("loss.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert {f"{name}: validation" for name in names} <= texts


def test_a_picture_is_replaced_only_when_asked(metrics, tmp_path):
    (picture := tmp_path / "loss.png").write_text("mine")
    command = ["plot", metrics("m"), "--output", "loss.png"]
    assert main(command) == 2 and picture.read_text() == "mine"
    assert main([*command, "--overwrite"]) == 0 and picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing --output a.png", "cannot read missing"),
        ("empty --output a.png", "no finite loss"),
        ("corpus --output a.png", "not a metrics file"),
        ("m.svg --output a.txt", ".png"),
        ("m.svg --output m.svg --overwrite", "also an input"),
        ("m.svg --output a.png", ".[plot]"),
    ],
)
def test_refusals(metrics, tmp_path, capsys, monkeypatch, words, cause):
    names = {metrics("empty", []), metrics("corpus", [{"text": "a"}]), metrics("m.svg")}
    if "plot" in cause:
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["plot", *words.split()]) == 2
    assert cause in capsys.readouterr().err and {path.name for path in tmp_path.iterdir()} == names
