import csv

from megalm.metrics.samples import printable, write_samples


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    formulas = ["=1+1", " +SUM(A1)", "-2", "@x", "\t=1", "\n=1", "'quoted"]
    plain = ['a, "b"\nc', "猫 = 1", ""]
    write_samples(tmp_path / "samples.csv", {"text": formulas + plain, "score": [-1.5] * 10})
    with open(tmp_path / "samples.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["'" + text for text in formulas] + plain
    assert {(row["score"], row["version"]) for row in rows} == {("-1.5", "1")}


def test_text_cannot_drive_a_terminal():
    assert printable("a\x1b[2J\r\x9b\u202e\tb\n猫") == "a\\x1b[2J\\r\\x9b\\u202e\tb\n猫"
