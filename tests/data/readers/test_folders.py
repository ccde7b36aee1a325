"""Data set folders as `hf download`, `git clone` and `save_to_disk` leave them. The oracle is `datasets`."""

import json
from pathlib import Path

import pytest

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.config.data import ReadFlags
from megalm.data.pretraining.indexed import open_indexed
from megalm.data.readers.inputs import inputs_of, list_inputs, notes_of
from megalm.errors import UserError
from megalm.tasks.generate import data as generate
from megalm.tasks.generate.config import GenerateSettings
from megalm.tasks.score import data as score
from megalm.tasks.score.config import ScoreConfig
from support.finetuning import byte_tokenizer, finetune_run
from support.preferences import tiny_folder
from support.text_forms import parquet

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
CLUTTER = {
    ".gitattributes": "*.parquet filter=lfs",
    ".git/info/train.txt": "x",
    ".cache/huggingface/download/data/train-00000-of-00001.parquet.metadata": "x",
    "dataset_infos.json": "{}",
    "README.md": "---\nlicense: mit\n---\n# Train and test\n",
}
CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: [english/a*.jsonl, ./more/**/*.jsonl]
  - split: hard
    path: english/test.jsonl
- config_name: '2019'
  data_files: old/*.jsonl
- config_name: de
  data_dir: german
---
"""
CARD_FILES = "english/a1.jsonl english/test.jsonl more/x/y.jsonl old/b.jsonl german/train.jsonl german/test.jsonl"
HUB = "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet data/test-00000-of-00001.parquet"
ULTRACHAT = " ".join(f"data/{split}-00000-of-00001.parquet" for split in ("train_sft", "test_sft", "train_gen"))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data_set(names, readme=None, folder="set"):
    """Each file has one row, whose text is the file's name."""
    rows = {name: json.dumps({"text": name, "prompt": "a", "completion": name}) for name in names.split()}
    for name, content in (CLUTTER | rows | ({"README.md": readme} if readme else {})).items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(parquet([name]) if name.endswith(".parquet") else content.encode())


def files_of(word, **flags):
    return [str(Path(source.name).relative_to("set")) for source in list_inputs([word], ReadFlags(**flags))]


def warnings_of(word):
    return [note for note in notes_of(inputs_of(word, ReadFlags())) if note.startswith("warning:")]


@pytest.mark.parametrize(
    ("names", "readme", "config"),
    [
        (HUB, None, None),
        (ULTRACHAT, None, None),
        ("data/train-00000-of-00001-9f2c.parquet data/test-00000-of-00001-77aa.parquet raw/train.parquet", None, None),
        ("train.jsonl test.jsonl dev.jsonl", None, None),
        ("train/a.jsonl train/deep/test_1.jsonl test/a.jsonl val/b.jsonl", None, None),
        ("train/data-00000-of-00001.jsonl test/data-00000-of-00001.jsonl", None, None),
        ("c4-train.00000-of-01024.json c4-validation.00000-of-00008.json", None, None),
        ("my_training_set.jsonl eval2.jsonl pretrained.jsonl", None, None),
        ("train_sft.jsonl test_sft.jsonl", None, None),
        ("en/train-00000-of-00001.jsonl de/train-00000-of-00001.jsonl en/test-00000-of-00001.jsonl", None, None),
        ("latest.jsonl contest/a.jsonl", None, None),
        (CARD_FILES, CARD, None),
        (CARD_FILES, CARD.replace("\n", "\r\n"), "2019"),
        (CARD_FILES, CARD, "de"),
    ],
)
def test_each_split_has_the_files_that_datasets_gives_it(names, readme, config, tmp_path):
    datasets = pytest.importorskip("datasets")
    data_set(names, readme)
    resolved = datasets.load_dataset_builder(str(tmp_path / "set"), config, cache_dir="cache").config.data_files
    base = (tmp_path / "set").resolve()
    theirs = {str(split): sorted(str(Path(f).relative_to(base)) for f in files) for split, files in resolved.items()}
    for split, files in theirs.items():
        assert sorted(files_of(f"set@{split}", dataset_config=config)) == files
        assert len(theirs) == 1 or sorted(files_of("set", dataset_config=config, dataset_split=split)) == files
    if "train" in theirs:
        assert sorted(files_of("set", dataset_config=config)) == theirs["train"]


def test_the_log_names_the_split_that_is_read_and_those_that_are_not(capsys):
    data_set(CARD_FILES, "\ufeff" + CARD)
    files_of("set")
    assert capsys.readouterr().err == (
        "set: reading the split train (english/a1.jsonl, more/x/y.jsonl) of the configuration en, and not 2019, de; "
        "leaving out hard\n"
    )


@pytest.mark.parametrize(
    ("names", "word", "expected"),
    [
        ("data/train_prefs-00000-of-00001.jsonl data/test_prefs-00000-of-00001.jsonl", "set", [0]),
        ("data/train-00000-of-00001.jsonl data/test-00000-of-00001.jsonl", "set/data", [0]),
        ("train_gen.jsonl train_sft.jsonl test_sft.jsonl", "set@train_sft", [1]),
        ("train/00.jsonl val.jsonl test.jsonl", "set@dev", [1]),
        ("Train.csv Test.csv", "set/", [0]),
        ("trainData.jsonl testData.jsonl", "set", [0]),
        ("training_data/train.jsonl training_data/test.jsonl", "set", [0]),
        ("train_test_split/train/0.jsonl train_test_split/test/0.jsonl", "set@test", [1]),
        ("train/a.txt train/b.txt train/test-pilot.txt train/the-train.txt", "set", [0, 1, 2, 3]),
        ("test.jsonl train.jsonl", "set/*.jsonl", [0, 1]),
        ("test/a.jsonl train/a.jsonl", "set/t*/**", [0, 1]),
        ("books-00000-of-00001.jsonl web-00000-of-00001.jsonl", "set", [0, 1]),
        ("a@test train.jsonl", "set/a@test", [0]),
        ("a/data/train-00000-of-00001.jsonl a/data/test-00000-of-00001.jsonl b/plain.jsonl", "set", [0, 2]),
    ],
)
def test_what_a_path_stands_for(names, word, expected):
    data_set(names)
    assert files_of(word) == [names.split()[index] for index in expected]
    assert not warnings_of(word)


@pytest.mark.parametrize(
    ("names", "expected", "warning"),
    [
        ("train.jsonl test.jsonl extra.jsonl", [0], "in no split, which are left out: extra.jsonl"),
        ("data/train-00000-of-00001.jsonl stats.json", [0], "in no split, which are left out: stats.json"),
        ("a.txt b.txt the-train-robbery.txt", [0, 1, 2], "suggest splits: the-train-robbery.txt"),
        ("a.md b.md c.md evaluation.md training.md", [0, 1, 2, 3, 4], "suggest splits: evaluation.md, training.md"),
        ("training/train.jsonl training/test.jsonl training/more.jsonl", [0], "left out: training/more.jsonl"),
        ("src/a.md test/a.md", [0, 1], "set@SPLIT or --dataset-split test"),
        ("test.jsonl", [0], "no training split"),
        ("de/train.jsonl en/train.jsonl en/test.jsonl", [0, 1], "in several folders, and all are read: de, en"),
    ],
)
def test_a_doubtful_folder_gets_a_warning(names, expected, warning):
    data_set(names)
    assert files_of("set") == [names.split()[index] for index in expected]
    assert [warning in line for line in warnings_of("set")] == [True]


@pytest.mark.parametrize(
    ("names", "readme", "word", "message"),
    [
        (ULTRACHAT, None, "set", "no split 'train'.*set@SPLIT .* test_sft or train_gen or train_sft"),
        ("dev.jsonl test.jsonl", None, "set", "no split 'train'.* test or validation"),
        (HUB, None, "set@validation", "no split 'validation'.* test or train"),
        ("a.jsonl", None, "set@test", "Leave out @test"),
        ("a.jsonl", None, "set/a.jsonl@test", "Leave out @test"),
        ("train.txt test.txt a.txt b.txt c.txt", None, "set", "most of its files are in none: a.txt"),
        (CARD_FILES, CARD.replace("  default: true\n", ""), "set", "--dataset-config with one of: en, 2019, de"),
        ("english/test.jsonl", CARD, "set", "no files of the split 'train'.*Download them"),
        (CARD_FILES, CARD.replace("old/", "../"), "set", "README.md: '../\\*.jsonl' is outside the folder"),
        (CARD_FILES, CARD.replace("path:", "file:"), "set", "README.md: 'path' is missing"),
        (CARD_FILES, "---\nconfigs: [\n---\n", "set", "cannot read `configs:`"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_the_choices(names, readme, word, message):
    data_set(names, readme)
    with pytest.raises(UserError, match=message):
        files_of(word)


def test_saved_data_sets_inside_split_folders():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": ["a"]})
    rows.save_to_disk("set/train")
    datasets.DatasetDict(train=rows).save_to_disk("set/test")
    assert files_of("set") == ["train/data-00000-of-00001.arrow"]
    assert files_of("set@test") == ["test/train/data-00000-of-00001.arrow"]


def test_preprocess_tokenizes_one_split_and_never_a_git_lfs_pointer(tmp_path, capsys):
    data_set(HUB)
    tokenizer = byte_tokenizer(tmp_path)
    command = "preprocess --tokenizer-model tokenizer.json --output-prefix out --workers 1 --overwrite --input"
    for word, expected in ("set", HUB.split()[:2]), ("set@test", HUB.split()[2:]):
        assert main([*command.split(), word]) == 0
        assert [tokenizer.decode(ids.tolist()) for ids in open_indexed("out_text_document")] == expected
    assert "leaving out test\n" in capsys.readouterr().err
    Path("set", HUB.split()[1]).write_text(POINTER)
    assert main([*command.split(), "set", "--skip-bad-lines", "--input-format", "text"]) == 2
    assert "git lfs pull" in capsys.readouterr().err


def test_select_and_train_tokenizer_take_a_split():
    data_set("train.jsonl test.jsonl")
    for split, word in ("train", "zq"), ("test", "xj"):
        Path(f"set/{split}.jsonl").write_text(json.dumps({"text": f"{word} " * 9, "score": 1, "num_tokens": 1}))
    assert main(["data", "select", "--input", "set@test", "--output", "out.jsonl", "--token-budget", "1"]) == 0
    assert json.loads(Path("out.jsonl").read_text())["text"].startswith("xj")
    assert main(["train-tokenizer", "--input", "set", "--output", "made", "--vocab-size", "300"]) == 0
    vocabulary = json.loads(Path("made/tokenizer.json").read_text())["model"]["vocab"]
    assert "zq" in vocabulary and "xj" not in vocabulary


def test_generate_and_score_take_a_split(tmp_path):
    data_set("train.jsonl test.jsonl")
    tiny_folder(tmp_path / "model")
    tiny_folder(tmp_path / "rater", labels=1)
    for word, expected in ("set", "train.jsonl"), ("set@test", "test.jsonl"):
        flags = parse(GenerateSettings, ["--init-from", "model", "--input", word], "generate", "")
        assert [prompt.fields["text"] for prompt in generate.prepare(flags, None).data.prompts] == [expected]
        flags = parse(ScoreConfig, ["--init-from", "rater", "--input", word, "--output", "out.jsonl"], "score", "")
        assert [source.name for source in score.prepare(flags, None).data.inputs] == [f"set/{expected}"]


def test_sft_trains_on_one_split_and_warns_before_evaluating_on_it(tmp_path):
    data_set(CARD_FILES, CARD)
    byte_tokenizer(tmp_path)
    model = "--arch llama --num-layers 1 --hidden-size 8 --tokenizer-model . --global-batch-size 1 --data-cache-path c"

    def data_of(flags):
        return finetune_run(f"{model} --columns completion=text {flags}").data

    data = data_of("--train-data set --eval-data set@hard")
    assert (len(data.train), len(data.evaluation["hard"])) == (2, 1)
    assert data.lines[0].startswith("data: set: reading the split train") and "training" not in "".join(data.lines)
    data = data_of("--dataset-config de --train-data set set/old --eval-data set")
    assert "warning: set is evaluated on its training split. Give set@test." in data.lines
    assert any(line.startswith("warning: --eval-data set includes training data") for line in data.lines)
