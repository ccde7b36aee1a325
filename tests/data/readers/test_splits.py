import pytest

from megalm.compat.splits import local_splits
from megalm.errors import UserError


def folder_with(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text('{"text": "a"}')
    return folder


def test_file_and_folder_names_give_the_splits(tmp_path):
    folder = folder_with(tmp_path, "data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "dev/a.jsonl")
    assert local_splits(folder) == {
        "train": (f"{folder}/data/train-00000-of-00002.jsonl", f"{folder}/data/train-00001-of-00002.jsonl"),
        "validation": (f"{folder}/dev/a.jsonl",),
    }


def test_a_file_or_a_folder_without_splits_is_the_training_split(tmp_path):
    folder = folder_with(tmp_path, "a.jsonl", "b.jsonl")
    assert local_splits(folder) == {"train": (str(folder),)}
    assert local_splits(folder / "a.jsonl") == {"train": (f"{folder}/a.jsonl",)}


def test_a_saved_dataset_dict_lists_its_splits(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "hard"]}')
    assert local_splits(tmp_path) == {"train": (f"{tmp_path}/train",), "hard": (f"{tmp_path}/hard",)}
    (tmp_path / "dataset_dict.json").write_text("{}")
    with pytest.raises(UserError, match="damaged"):
        local_splits(tmp_path)
