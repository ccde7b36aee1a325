import json
import os
import signal

import numpy as np
import pytest

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.data.draft import Draft
from megalm.data.rows.template import read_template
from megalm.errors import UserError
from megalm.tasks.score.config import ScoreConfig
from megalm.tasks.score.data import prepare
from megalm.tasks.score.task import main as score
from support.finetuning import WORDS, write_rows
from support.preferences import run_score, their_scores, tiny_folder
from support.ranks import RankFailure
from support.training import on_ranks, this_device

ROWS = [{"id": n, "text": " ".join(WORDS[: 5 * n % 26]), "meta": {"é": [n, None]}} for n in range(7)]


@pytest.fixture(scope="module")
def rater(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rater")
    tokenizer, expected = tiny_folder(folder, labels=2), []
    for tokens in tokenizer.encode_batch([row["text"] for row in ROWS[1:]]):
        windows = [tokens[start : start + 8] for start in range(0, len(tokens), 8)]
        expected.append([*np.average(their_scores(folder, windows), 0, list(map(len, windows))), len(tokens)])
    return folder, expected


def flags_for(folder, tmp_path, rows=ROWS):
    source = write_rows(tmp_path / "in.jsonl", rows)
    return f"--init-from {folder} --input {source} --output {tmp_path}/out.jsonl --seq-length 8 --save-interval 2"


def assert_scored(rows, expected):
    added = [[row.pop(name) for name in ("score_0", "score_1", "num_tokens")] for row in rows]
    assert rows == ROWS and added[0] == [None, None, 0]
    np.testing.assert_allclose(added[1:], expected, atol=1e-5)


@pytest.mark.parametrize("layout", ["--tp 2 --sequence-parallel --pp 2", "--cp 2 --dp 3", "--dp 2 --zero-stage 3"])
def test_windows_are_averaged_by_length_on_any_layout(rater, tmp_path, layout):
    assert_scored(run_score(f"{flags_for(rater[0], tmp_path)} {layout} --micro-batch-tokens 20"), rater[1])
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


def killed_while_writing(run):
    add = Draft.add

    def die(draft, lines, rows, digest):
        if rows > 4:
            os.write(draft.file.fileno(), lines[:-5])
            os.kill(os.getpid(), signal.SIGKILL)
        add(draft, lines, rows, digest)

    Draft.add = die
    score(this_device(), run)


def test_a_killed_run_resumes_only_with_the_same_input_and_model(rater, tmp_path, capsys):
    words = flags_for(rater[0], tmp_path).split()
    run = prepare(parse(ScoreConfig, words, "score", ""), None)
    with pytest.raises(RankFailure):
        on_ranks(run, killed_while_writing)
    assert not (tmp_path / "out.jsonl").exists()

    tiny_folder(tmp_path / "other", labels=1)
    assert main(["score", *words, "--init-from", str(tmp_path / "other")]) == 2
    assert "had another model" in capsys.readouterr().err
    assert main(["score", *flags_for(rater[0], tmp_path, ROWS[::-1]).split()]) == 2
    assert "had another input" in capsys.readouterr().err
    assert main(["score", *flags_for(rater[0], tmp_path, [*ROWS[:6], {"text": 3}]).split()]) == 2
    said = capsys.readouterr()
    assert "resuming after 4 rows" in said.out and "line 7: 'text' holds a number" in said.err
    assert_scored(run_score(f"{flags_for(rater[0], tmp_path)} --dp 2"), rater[1])


def test_overwrite_starts_an_unfinished_output_again(rater, tmp_path):
    assert main(["score", *flags_for(rater[0], tmp_path, [*ROWS[::-1], {}]).split()]) == 2
    assert_scored(run_score(f"{flags_for(rater[0], tmp_path)} --overwrite"), rater[1])


def test_a_reward_model_reads_answers_and_chats_at_their_ends(tmp_path):
    tokenizer = tiny_folder(tmp_path / "model", labels=1, chat_template=read_template("chatml"))
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"score_offset": 2}))
    rows = [{"prompt": "th", "completion": "e end"}, {"messages": [{"role": "user", "content": "x"}]}]
    prompt, answer, chat = tokenizer.encode_batch(["th", "e end", "<|im_start|>user\nx<|im_end|>\n"])
    expected = their_scores(tmp_path / "model", [[*prompt, *answer, 0], chat[-8:]])[:, 0] - 2
    scored = run_score(flags_for(tmp_path / "model", tmp_path, rows))
    np.testing.assert_allclose([row["score"] for row in scored], expected, atol=1e-5)


def test_nothing_is_replaced_or_written_twice(rater, tmp_path, capsys):
    assert main(["score", *flags_for(rater[0], tmp_path).split(), "--score-field", "id", "b"]) == 2
    assert "already has a column 'id'" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["in.jsonl"]
    draft = Draft(tmp_path / "out.jsonl", {})
    with pytest.raises(UserError, match="another job"):
        Draft(tmp_path / "out.jsonl", {})
    draft.close()


@pytest.mark.parametrize("table", ["A title\n\nID;TEXT\n1;{}\n", "prompt,completion\n,{}\n"])
def test_a_spreadsheet_scores_like_json_lines(rater, tmp_path, table):
    (tmp_path / "in.csv").write_text(table.format(ROWS[1]["text"]))
    (row,) = run_score(f"{flags_for(rater[0], tmp_path)} --input {tmp_path}/in.csv")
    np.testing.assert_allclose([row["score_0"], row["score_1"], row["num_tokens"]], rater[1][0], atol=1e-5)
