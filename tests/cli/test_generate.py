import csv
import json
import re
import shlex

import numpy as np
import pytest

from megalm.cli.main import main
from megalm.inference.completions import evaluate_generation
from megalm.inference.config import SamplingParams
from megalm.metrics.samples import rouge
from megalm.tokenizer.load import tokenizer_in
from support.generation import byte_model, their_greedy
from support.ranks import run_ranks
from support.training import build_model, on_ranks, run_of

TEXTS = ["The cat", "x", "a longer prompt, é", "=1+1", "\x1b[2J"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("model"))


def command(saved, flags):
    return ["generate", "--init-from", str(saved[0]), "--cpu", "--max-new-tokens", "6", *shlex.split(flags)]


def records_in(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def expected(saved, tokens, stops=(1,), **options):
    written = [token for token in their_greedy(saved[1], tokens, 6, stops) if token not in stops]
    return saved[2].decode(written, **options)


def test_a_prompt_is_printed_with_its_completion_and_no_control_characters(saved, capsys):
    assert main(command(saved, "--greedy --prompt 'hi \x1b[2J'")) == 0
    text = expected(saved, saved[2].encode("hi \x1b[2J"))
    shown = "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)
    assert capsys.readouterr().out == f"hi \\x1b[2J{shown}\n"


def test_a_file_of_texts_and_chats_equals_transformers(saved, tmp_path):
    chat = [{"role": "user", "content": "Why?"}]
    rows = [{"prompt": text, "id": n} for n, text in enumerate(TEXTS)]
    rows += [{"messages": chat}, {"messages": [*chat, {"role": "assistant", "content": "So."}]}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(command(saved, f"--greedy --input {tmp_path}/in.jsonl --output {tmp_path}/out --batch-size 2")) == 0
    templated = saved[2].apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    prompts, records = [*map(saved[2].encode, TEXTS), templated, templated], records_in(tmp_path / "out")
    assert [record["input"] for record in records] == rows
    assert [record["completion"] for record in records] == [expected(saved, tokens, (1, 2)) for tokens in prompts]


def test_a_system_message_and_a_stop_token(saved, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    prompt = saved[2].apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    stop = their_greedy(saved[1], prompt, 6)[2]
    flags = f"--greedy --chat --system 'Be brief.' --prompt Why? --stop-tokens {stop} --output {tmp_path}/out"
    assert main(command(saved, flags)) == 0
    (record,) = records_in(tmp_path / "out")
    assert record["completion"] == expected(saved, prompt, (1, 2, stop)) and record["stopped"] and record["tokens"] <= 3


def _main(words):
    return main(words)


def test_the_output_is_the_same_on_any_layout(saved, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"line {n * n}\n" for n in range(37)))
    flags = f"--input {tmp_path}/in.txt --text-unit line --top-p 0.9 --output {tmp_path}/"
    assert main(command(saved, flags + "one")) == main(command(saved, flags + "other --seed 1")) == 0
    assert run_ranks(4, _main, command(saved, flags + "many --dp 2 --pp 2 --batch-size 1")) == [0] * 4
    assert records_in(tmp_path / "one") == records_in(tmp_path / "many") != records_in(tmp_path / "other")
    assert len(records_in(tmp_path / "one")) == 37


@pytest.mark.slow
def test_several_samples_and_stop_strings_on_any_layout(saved, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("one\ntwo\nthree\n")
    flags = f"--input {tmp_path}/in.txt --text-unit line --max-new-tokens 20"
    assert main(command(saved, f"{flags} --output {tmp_path}/single")) == 0
    flags += " --num-generations 3 --batch-size 4"
    assert main(command(saved, f"{flags} --output {tmp_path}/whole")) == 0
    whole = records_in(tmp_path / "whole")
    assert [(record["input"]["text"], record["sample"]) for record in whole[2:4]] == [("one", 2), ("two", 0)]
    texts = [record["completion"] for record in whole]
    assert texts[::3] == [record["completion"] for record in records_in(tmp_path / "single")] and len(set(texts)) == 9

    stops = [re.findall("[!-,.-~]{2}", text)[0] for text in texts[::2] if re.search("[!-,.-~]{2}", text)]
    flags += f" --stop-strings {shlex.join(stops)}"
    assert run_ranks(4, _main, command(saved, f"{flags} --output {tmp_path}/cut --cp 2 --pp 2")) == [0] * 4
    for before, after in zip(whole, records_in(tmp_path / "cut"), strict=True):
        text, *found = re.split(f"({'|'.join(map(re.escape, stops))})", before["completion"], maxsplit=1)
        assert (after["completion"], after["stop_string"]) == (text, found[0] if found else None)
        assert (
            (after["stopped"] and after["tokens"] <= before["tokens"]) if found else after["tokens"] == before["tokens"]
        )
    capsys.readouterr()
    assert len(stops) > 1 and main(command(saved, flags)) == 0
    assert "--- 3, sample 2\nthree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "either --prompt"),
        ("--prompt a --input in.jsonl", "either --prompt"),
        ("--prompt a --greedy --top-k 3", "--top-k has no effect"),
        ("--prompt a --temperature 0", "use --greedy"),
        ("--prompt a --top-p 2", "probability"),
        ("--prompt a --skip-bad-lines", "is for --input"),
        ("--prompt a --system b", "Add --chat"),
        ("--prompt a --lr 1", "unknown flag"),
        ("--prompt a --stop-tokens abc", "not one token"),
        ("--prompt a --stop-strings ''", "cannot be empty"),
        ("--prompt a --stop-strings \udcff", "not valid UTF-8"),
        ("--prompt a --greedy --num-generations 2", "--num-generations has no effect"),
        ("--prompt a --tp 3", "does not divide"),
        ("--prompt '' --no-prepend-bos", "no tokens"),
        ("--prompt " + "a" * 63, "at most 63"),
        ("--input in.jsonl", "line 2"),
        ("--input in.jsonl --output in.jsonl --overwrite", "also an input"),
        ("--prompt a --output in.jsonl", "--overwrite"),
        ("--prompt a --output in.jsonl/out", "cannot write"),
    ],
)
def test_what_cannot_work_is_refused(saved, tmp_path, monkeypatch, capsys, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(content := '{"prompt": "a"}\n{"prompt": 3}\n')
    assert main(command(saved, flags)) == 2
    assert words in capsys.readouterr().err and (tmp_path / "in.jsonl").read_text() == content


def _evaluate(run, folder, prompts, references, table):
    sampling = SamplingParams(6, greedy=True, stop_tokens=(1,))
    return evaluate_generation(build_model(run), tokenizer_in(folder), prompts, references, sampling, table)


def test_an_evaluation_reports_rouge_and_writes_the_samples(saved, tmp_path):
    prompts = [np.array(saved[2].encode(text, add_special_tokens=False)) for text in TEXTS]
    texts = [expected(saved, prompt, skip_special_tokens=True) for prompt in prompts]
    references, table = [f"{text} and more" for text in texts], tmp_path / "samples.csv"
    first, second = on_ranks(run_of(f"--init-from {saved[0]} --dp 2"), _evaluate, saved[0], prompts, references, table)
    scores = [rouge(*pair)["rougeL"] for pair in zip(texts, references, strict=True)]
    assert first == second and first["rougeL"] == pytest.approx(np.mean(scores)) and first["rougeL"] > 0
    with open(table, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prompt"] for row in rows] == [*TEXTS[:3], "'=1+1", "\\x1b[2J"]
    assert [float(row["rougeL"]) for row in rows] == scores
