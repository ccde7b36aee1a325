"""Sizes beyond the stated limits, and settings files built to exhaust the parser."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalm.cli.main import COMMANDS, main
from megalm.config.flags import flag_name, flags_by_name
from megalm.config.settings import RunFlags
from megalm.errors import UserError
from megalm.limits import LIMITS
from megalm.training.progress import batch_size, run_end
from tools.flag_reference import grammar


def refusal(words, capsys):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert len(line) < 20_000
    return line


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("pretrain --hidden-size 1e12 --print-config", "262,144"),
        ("pretrain --num-layers 1000000", "4,096"),
        ("pretrain --mlp-tiles 1e9", "4,096"),
        ("pretrain --distributed-timeout-minutes 1e30", "100,000,000"),
        ("pretrain --train-iters 1e300", "9,223,372,036,854,775,807"),
        ("pretrain --cpu --dp 1024 --global-batch-size 1024", "512"),
        ("schedule --pp 1000 --micro-batches 1000", "20,000"),
    ],
)
def test_a_size_beyond_its_limit_is_refused_with_the_limit(words, limit, capsys):
    assert f"at most {limit}" in refusal(words, capsys)


def test_every_limit_guards_a_flag_and_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| ([\d,^]+) \| (.*)", page.partition("## Limits")[2], re.MULTILINE))
    commands = filter(None, (grammar(command)[0] for command in COMMANDS))
    flags = {name: flag for each in commands for name, flag in flags_by_name(each).items()}
    for name in LIMITS.keys() - {"num_labels"}:
        with pytest.raises(UserError):
            flags[name].read(2 * LIMITS[name])
        assert f"`{flag_name(name)}`" in rows.get(f"{LIMITS[name]:,}", rows["2^127"])


def test_the_largest_model_is_resolved(capsys):
    sizes = ("num_layers", "hidden_size", "num_attention_heads", "vocab_size", "seq_length", "global_batch_size")
    assert main(["pretrain", *(f"--{name}={LIMITS[name]}" for name in sizes), "--pp=64", "--print-config"]) == 0
    assert "num-layers: 4096" in capsys.readouterr().out


@pytest.mark.parametrize(
    "entries",
    [
        {"num_hidden_layers": 10**9},
        {"hidden_size": 1e12},
        {"vocab_size": 10**400},
        {"max_position_embeddings": 10**15},
        {"architectures": ["LlamaForSequenceClassification"], "num_labels": 10**12},
    ],
)
def test_the_limits_hold_for_config_json(entries, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **entries}))
    line = refusal(f"pretrain --model-config {tmp_path} --print-config", capsys)
    assert f'"{list(entries)[-1]}"' in line and "at most" in line


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 6), st.integers(1, 200), st.integers(1, 300))
def test_the_end_of_a_ramp_up_is_found_without_visiting_every_step(start, increment, rises, ramp, length):
    flags = RunFlags(global_batch_size=start + rises * increment, rampup_batch_size=(start, increment, ramp))
    ends = [0]
    for _ in range(length):
        ends.append(ends[-1] + batch_size(flags, ends[-1]))
    assert run_end(replace(flags, train_iters=length)) == (length, ends[-1])
    assert run_end(replace(flags, train_samples=length)) == max(pair for pair in enumerate(ends) if pair[1] <= length)
    long_ramp = replace(flags, rampup_batch_size=(start, increment, 10**18), train_iters=10**12)
    assert run_end(long_ramp) == (10**12, start * 10**12)


def doubling(levels):
    """A list that aliases expand to 2^levels items, anchored as `last`."""
    lists = ", ".join(f"&a{level + 1} [*a{level}, *a{level}]" for level in range(levels))
    return f"[&a0 [x], {lists}, &last [*a{levels}]]"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("lr: " + "[" * 2000 + "]" * 2000, "nested too deeply", id="deep lists"),
        pytest.param("lr:\n" + "- " * 2000 + "1", "nested too deeply", id="deep blocks"),
        pytest.param(f"data-path: {doubling(60)}\n? *last\n: 1", "must hold lines", id="aliases in a key"),
        pytest.param(f"data-path: {doubling(60)}", "takes a list of values", id="aliases in a value"),
        pytest.param("data-path: &self [*self]", "takes a list of values", id="a list in itself"),
        pytest.param(f"data-path: [&a {'x' * 20_000}{', *a' * 1000}]", "aliases expand", id="a repeated text"),
        pytest.param("".join(f"key{n}: 1\n" for n in range(1000)), "(200)", id="many keys"),
        pytest.param("#" * (2**24 + 1), "is larger than", id="large"),
    ],
)
def test_a_pathological_yaml_file_gets_one_message(text, words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(text)
    assert words in refusal("pretrain --config run.yaml", capsys)
