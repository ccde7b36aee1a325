"""What `megalm sft` makes of rows and flags, before any rank starts."""

import csv
import json
import math
from pathlib import Path

import pytest

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.config.flags import with_flags_set
from megalm.errors import UserError
from megalm.optim.lr_schedule import build_lr_schedule
from megalm.tasks.finetune.config import last_step
from megalm.tasks.sft.config import SftSettings
from support.finetuning import END, byte_tokenizer, finetune_run, write_rows

TOKENIZER = byte_tokenizer()
MODEL = "--arch llama --num-layers 1 --hidden-size 8 --tokenizer-model . --global-batch-size 1 --data-cache-path cache"
PAIR = {"prompt": "one", "completion": " for"}
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer(tmp_path, pad_token=END, bos_token=END)


def run_on(rows, flags=""):
    return finetune_run(f"{MODEL} --train-data {write_rows(Path('rows.jsonl'), rows)} {flags}")


def shown(run):
    return run.data.lines[-1].partition("]]: ")[2]


def chatml(*turns):
    return "\\n".join(
        f"<|im_start|>{role}\\n{text}" for role, text in zip(["user", "assistant"] * 2, turns, strict=False)
    )


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        (PAIR, "", f"one[[ for{END}]]"),  # The end token is scored, though it is also the padding.
        ({"prompt": f"a{END}b", "completion": ""}, "", f"a{END}b[[{END}]]"),
        (PAIR, "--prepend-bos --loss-on all", f"{END}[[one for{END}]]"),
        ({"q": "one", "prompt": " for"}, "--columns prompt=q completion=prompt", f"one[[ for{END}]]"),
        ({"messages": CHAT[:3]}, "--chat-template chatml", chatml("a<|im_end|>", "[[b<|im_end|>]]")),
        (
            {"messages": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            "--chat-template chatml",
            chatml("a<|im_end|>", "[[b<|im_end|>]]"),
        ),
        *(
            (
                row,
                f"--chat-template chatml {flags}",
                chatml("a<|im_end|>", "b<|im_end|>", "c<|im_end|>", "[[d<|im_end|>]]"),
            )
            for row, flags in [
                ({"messages": CHAT}, "--loss-on last"),
                ({"prompt": CHAT[:3], "completion": CHAT[3:]}, ""),
            ]
        ),
    ],
)
def test_the_scored_part(row, flags, expected):
    assert shown(run_on([row], flags)) == expected


def test_prompt_and_completion_are_tokenized_apart():
    (first, second, joined) = TOKENIZER.encode_batch([" th", "at", " that"])
    assert first + second != joined
    assert run_on([{"prompt": " th", "completion": "at"}]).data.train.rows[0]["tokens"].tolist() == [*first, *second, 0]


@pytest.mark.parametrize(
    ("row", "flags", "tokens", "scored"),
    [
        ({"ids": [5, 6, 0, 50277, 50277]}, "--token-column ids --pad-token-id 50277", [5, 6, 0], [0, 1, 1]),
        ({"input_ids": [9, 9, 5, 9, 6]}, "--pad-token-id 9", [5, 9, 6], [0, 1, 1]),
        ({"input_ids": [5, 0, 6, 0, 0, 0]}, "--pad-token-id 0", [5, 0, 6, 0], [0, 1, 1, 1]),
        ({"input_ids": [0, 5, 6, 0, 0], "attention_mask": [0, 1, 1, 1, 0]}, "", [5, 6, 0], [0, 1, 1]),
        ({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, "", [5, 6, 7], [0, 0, 1]),
        ({"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}, "--loss-on all", [5, 6, 7], [0, 1, 1]),
    ],
)
def test_padding_in_token_columns_is_known_by_place(row, flags, tokens, scored):
    example = run_on([row], flags).data.train.rows[0]
    assert (example["tokens"].tolist(), example["scored"].tolist()) == (tokens, scored)


def test_truncated_and_dropped_examples_are_counted():
    rows = [PAIR, {"prompt": "a", "completion": "z" * 9}, {"prompt": "z" * 8, "completion": "a"}, {"prompt": 1}]
    for _ in range(2):  # The second time, from the cache.
        line = run_on(rows, "--seq-length 8 --skip-bad-lines").data.lines[0]
        assert "2 examples" in line and "1 truncated; 1 dropped: the answer starts after --seq-length 8" in line
        assert "1 bad rows skipped, such as rows.jsonl, line 4" in line
    with pytest.raises(UserError, match=r"nothing to learn.*1 dropped"):
        run_on(rows[2:3], "--seq-length 8")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"body": "a"}, "The keys found are: 'body'"),
        ({"prompt": "a", "completion": None}, "'completion' holds null"),
        ({"prompt": "a\ud800", "completion": "b"}, "not valid Unicode"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "user"}]}, "message 1 of 'messages' needs text"),
        ({"input_ids": [1, 50277]}, "the id 50277.*--pad-token-id"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "in the same place"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "1 entries for the 2"),
    ],
)
def test_a_malformed_row_is_named(row, words):
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2: .*{words}"):
        run_on([PAIR, row], "--chat-template chatml")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--epochs 2 --train-iters 3", "both set the run's length"),
        ("--global-batch-size 4", "do not fill one batch"),
        ("--keep-best loss --save run", "needs an evaluation"),
        ("--keep-best loss --eval-share 0.5", "needs --save"),
        ("--eval-share 0.9", "leaves no example"),
        ("--export-to out", "needs --save"),
        ("--export-to out --save out/run", "--save cannot be in it"),
        ("--columns prompt", "pairs such as"),
        ("--columns prompt=question", "no key 'question'"),
        ("--pad-token-id 0", "--token-column"),
        ("--dataset-config main", "no input is one"),
    ],
)
def test_refusals(flags, words):
    with pytest.raises(UserError, match=words):
        run_on([PAIR, PAIR], flags)


def test_chats_in_tables_and_splits_of_a_saved_data_set():
    datasets = pytest.importorskip("datasets")
    expected = run_on([{"messages": CHAT}], "--chat-template chatml").data.train.rows.digest
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Our chats"], [], ["id", "messages"], [1, json.dumps(CHAT)]])
    splits = {"train": [{"messages": CHAT[:2]}], "test": [{"messages": CHAT}]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk("set")
    data = finetune_run(f"{MODEL} --chat-template chatml --train-data set --eval-data set@test table=rows.csv set").data
    assert [data.evaluation[name].rows.digest for name in ("test", "table")] == [expected] * 2
    assert any(line.startswith("warning: --eval-data set is the training data") for line in data.lines)


def test_the_tldr_recipe_has_911_steps_on_a_cosine():
    recipe = Path(__file__).parents[2] / "configs/tldr-sft.yaml"
    settings = parse(SftSettings, ["--config", str(recipe)], "sft", "")
    assert last_step(settings.training, 116_722) == 911
    rates = build_lr_schedule(settings.optimizer, with_flags_set(settings, train_iters=911).training, 911, 911 * 128)
    for k in (0, 300, 910):
        assert rates.at(k, k * 128) == pytest.approx(3e-6 * (1 + math.cos(math.pi * k / 911)) / 2)


def test_printed_settings_give_the_same_run(capsys):
    expected = run_on([PAIR] * 5, "--epochs 1.5")
    assert main(["sft", *MODEL.split(), "--train-data", "rows.jsonl", "--epochs", "1.5", "--print-config"]) == 0
    Path("run.yaml").write_text(capsys.readouterr().out)
    run = finetune_run("--config run.yaml")
    assert (run.config, run.settings.training, run.settings.training.train_iters) == (
        expected.config,
        expected.settings.training,
        7,
    )
