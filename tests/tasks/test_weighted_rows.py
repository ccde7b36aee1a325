"""Weights in --train-data, and the warning about the default learning rate."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.cli import train
from megalm.cli.main import main
from megalm.errors import UserError
from megalm.tasks.finetune.position import row_order
from support.finetuning import finetune, finetune_run, write_rows
from support.preferences import tiny_folder

SIZES = {"a": 5, "b": 12, "c": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Row n of the source s is the ids [the code of s, n]."""
    folder = tmp_path_factory.mktemp("rows")
    tiny_folder(folder / "model")
    for name, size in SIZES.items():
        write_rows(folder / f"{name}.jsonl", [{"input_ids": [ord(name), number]} for number in range(size)])
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def flags_of(data, more=""):
    data = " ".join(f"{word}.jsonl" if word in SIZES else word for word in data.split())
    return f"--init-from model --data-cache-path cache --global-batch-size 2 --train-data {data} {more}"


def order_of(data, more="", after=None, samples=0):
    run = finetune_run(flags_of(data, more))
    state = after and {"data": after.stored(samples), "progress": {"samples": samples}}
    return row_order(run.data.train, run.settings, state)


def drawn(order, samples):
    return [(chr(row.read()["tokens"][0]), int(row.read()["tokens"][1])) for row in order.locate(samples)]


def assert_read_in_epochs(rows):
    for name, size in SIZES.items():
        numbers = [number for source, number in rows if source == name]
        epochs = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


@pytest.mark.slow
@settings(max_examples=10)
@given(weights=st.tuples(st.integers(1, 99), st.integers(0, 9), st.integers(0, 9)), samples=st.integers(1, 200))
def test_each_source_supplies_its_share_at_any_point(weights, samples):
    rows = drawn(order_of("{} a {} b {} c".format(*weights)), range(samples))
    counts = Counter(source for source, _ in rows)
    for name, weight in zip(SIZES, weights, strict=True):
        assert abs(counts[name] - samples * weight / sum(weights)) <= 1
    assert_read_in_epochs(rows)


def test_an_epoch_is_as_long_as_the_sources_together():
    assert finetune_run(flags_of("0.75 a 0 b 0.25 c", "--epochs 3")).settings.training.train_iters == 12


def test_a_resume_goes_on_even_if_the_sources_are_listed_in_another_order():
    first = order_of("3 a 1 b 2 c")
    assert drawn(order_of("2 c 3 a 1 b", after=first, samples=7), range(7, 40)) == drawn(first, range(7, 40))


def test_with_new_weights_each_source_goes_on_where_it_stopped():
    first = order_of("3 a 1 b")
    with pytest.raises(UserError, match=r"the share of a\.jsonl goes from 75% to 25%"):
        order_of("1 a 3 b", after=first, samples=9)
    then = order_of("1 a 2 b 1 c", "--allow-data-change", first, 9)
    rows = drawn(then, range(9, 49))
    assert Counter(source for source, _ in rows) == {"a": 10, "b": 20, "c": 10}
    assert_read_in_epochs(drawn(first, range(9)) + rows)
    assert drawn(order_of("1 a 2 b 1 c", after=then, samples=20), range(20, 49)) == rows[11:]


def test_each_source_has_its_own_held_out_set():
    run = finetune_run(flags_of("9 a 1 b", "--eval-share 0.25"))
    held_out = {name: part.read(range(len(part))) for name, part in run.data.evaluation.items()}
    assert {name: len(rows) for name, rows in held_out.items()} == {"validation-1": 2, "validation-2": 3}
    unseen = {(chr(row["tokens"][0]), row["tokens"][1]) for rows in held_out.values() for row in rows}
    seen = set(drawn(row_order(run.data.train, run.settings, None), range(200)))
    assert len(seen) == 12
    assert not seen & unseen


def test_folders_named_like_numbers_are_still_paths(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for year in ("2023", "2024"):
        (tmp_path / year).mkdir()
        write_rows(tmp_path / year / "rows.jsonl", [{"input_ids": [1, 2]}])
    assert len(finetune_run(flags_of("2023 2024", f"--init-from {folder}/model")).data.train) == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [("1 a b", "a weight before every path"), ("0 a 0 b", "one must be above 0"), ("1 a 2 a", "the same rows")],
)
def test_bad_weights(data, message):
    with pytest.raises(UserError, match=message):
        finetune_run(flags_of(data))


def test_the_preview_numbers_the_sources_examples_in_a_row(capsys):
    assert main(["sft", *flags_of("1 a 1 b", "--preview 7").split()]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[-2:]] == [str(ord("b")), "1"]


@pytest.mark.slow
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(tmp_path):
    def losses(name, more=""):
        outputs = f"--train-iters 6 --log-interval 1 --save {tmp_path}/{name} --metrics-file {tmp_path}/{name}.jsonl"
        return [line["loss"] for line in finetune(flags_of("3 a 1 b", f"{outputs} {more}"))]

    losses("stopped", "--exit-interval 3")
    assert losses("stopped", "--dp 2") == pytest.approx(losses("unbroken"), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        ("", True),
        ("--lr 3e-4", False),
        ("--lora-rank 2", False),
        ("--eval-data b.jsonl --skip-train", False),
        ("--model-config", False),
    ],
)
def test_a_pretrained_model_at_the_default_learning_rate_gets_a_warning(monkeypatch, change, warns):
    runs = []
    monkeypatch.setattr(train, "start", lambda run, task: runs.append(run))
    flags = flags_of("a").replace("--init-from", change) if change == "--model-config" else flags_of("a", change)
    main(["sft", *flags.split()])
    assert runs[0].settings.optimizer.lr == 3e-4
    assert any("meant for pretraining" in notice for notice in runs[0].notices) == warns
