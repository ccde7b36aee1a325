import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.cli.main import main
from megalm.data import select


def run(folder, rows, flags, name="in.jsonl"):
    (folder / name).write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
    status = main(f"data select --input {folder / name} --output {folder}/out.jsonl --overwrite {flags}".split())
    return status or [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


SCORES = st.sampled_from([0.0, -0.0, 1.0, -1.0]) | st.floats(-1e6, 1e6)


@settings(max_examples=30)
@given(st.lists(st.tuples(SCORES, st.integers(1, 9)), min_size=1, max_size=20), st.floats(0, 1))
def test_temperature_zero_takes_the_best_until_the_budget_is_met(tmp_path_factory, pairs, share):
    rows = [{"id": n, "score": score, "num_tokens": size, "text": "é"} for n, (score, size) in enumerate(pairs)]
    budget, best = max(1, int(share * sum(size for _, size in pairs))), []
    for row in sorted(rows, key=lambda row: -row["score"]):
        best += [row] * (sum(other["num_tokens"] for other in best) < budget)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(select, "CHUNK", 7)
        chosen = run(tmp_path_factory.mktemp("select"), rows, f"--temperature 0 --token-budget {budget}")
    assert chosen == sorted(best, key=lambda row: row["id"])


def test_odds_follow_the_temperature_whatever_the_scale(tmp_path):
    picks = []
    for scale, seed in ((1, 1), (1000, 1), (1, 2)):
        rows = [{"id": n, "score": scale * (n % 2) + 5, "num_tokens": 1} for n in range(10000)]
        picks.append([row["id"] for row in run(tmp_path, rows, f"--temperature 2 --token-budget 1000 --seed {seed}")])
    assert picks[0] == picks[1] != picks[2]
    # The scores are two deviations apart, so odds are e to 1; the better half also runs out sooner.
    worse, better = (np.log(1 - np.sum(np.array(picks[0]) % 2 == half) / 5000) for half in (0, 1))
    assert better / worse == pytest.approx(np.e, rel=0.15)


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(select, "CHUNK", 256)
    peaks = []
    for count in (3000, 3000, 15000):
        (tmp_path / "in.jsonl").write_text((json.dumps({"score": 1, "num_tokens": 2}) + "\n") * count)
        tracemalloc.start()
        words = f"data select --input {tmp_path}/in.jsonl --output {tmp_path}/o --overwrite --token-budget {count}"
        assert main(words.split()) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 8 * 12000


def test_csv_and_rows_without_a_score(tmp_path, capsys):
    text = "text;score;num_tokens\na;0.5;3\nb;;0\nc;-1e-2;3\nd;2;3\n"
    assert [row["text"] for row in run(tmp_path, text, "--temperature 0 --token-budget 5", "in.csv")] == ["a", "d"]
    assert "1 rows without a score" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"score": "0,5", "num_tokens": 9}, "line 2: 'score' is '0,5', not a plain number"),
        ({"score": True, "num_tokens": 9}, "not a plain number"),
        ({"score": 1, "num_tokens": "2.000"}, "not a count of tokens"),
        ({"score": 1}, "no key 'num_tokens'"),
        ({"score": 1, "num_tokens": 1}, "hold only 2 tokens"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, capsys, row, message):
    assert run(tmp_path, [{"score": 1, "num_tokens": 1}, row], "--token-budget 5") == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_neither_input_nor_an_earlier_output_is_lost(tmp_path, capsys):
    rows = [{"score": 1, "num_tokens": 1}]
    assert run(tmp_path, rows, "--token-budget 1", "out.jsonl") == 2
    assert run(tmp_path, rows, "--token-budget 1 --no-overwrite") == 2
    errors = capsys.readouterr().err
    assert "is also an input" in errors and "Add --overwrite" in errors
