"""Today's code reads every format that a release wrote, and still writes each of its fields."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from release.frozen import (
    ROOT,
    differences,
    each_recorded,
    output_of,
    recorded,
    run_here,
    run_on_ranks,
    same_result,
    succeed_on_ranks,
)
from tools.freeze_release import MACHINE_DEPENDENT, Checkout, serving_hub

# Fields whose values differ from one run to the next. They need only keep their names and types.
RANDOM = {"run", "identity", "checksum", "checksums", "token", "host", "process", "started"}
PATHS = {"place", "folder", "reports"}


def same_or_default(path, old, new):
    """A run that named no metrics file had none in the first release, and now keeps one in its folder."""
    unnamed = old is None and (path[-1] == "metrics_file" or path[-2:] == ("reports", 0))
    return old == new or (unnamed and Path(new).parts[-2:] == ("finished", "metrics.jsonl"))


def same_field(path, old, new):
    file, *keys = path
    names = [key for key in keys if isinstance(key, str)]
    if same_or_default(path, old, new):
        return True
    if "settings" in names or "models" in names:
        return old == new
    estimated = file == "plan.json" and names != ["version"]
    if estimated or (names and (names[-1] in RANDOM | PATHS or MACHINE_DEPENDENT.fullmatch(names[-1]))):
        return type(old) is type(new)
    return same_result(path, old, new)


def content_of(path):
    if path.name == "index.json":
        # Which rank stores which piece, and at what offset, is the writer's choice. The entries' form is not.
        index = json.loads(path.read_text())
        for tensor in index["tensors"].values():
            tensor["pieces"] = {tuple(type(part).__name__ for part in piece) for piece in tensor["pieces"]}
        for group in ("shards", "attachments"):
            index[group] = {field: type(value) for file in index[group].values() for field, value in file.items()}
        return index
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    if path.suffix == ".safetensors":
        return {name: (tensor.dtype, tensor.shape) for name, tensor in load_file(path).items()}
    return path.read_bytes()


def files_in(folder, outputs):
    paths = [path for name in outputs for path in (folder / name, *(folder / name).rglob("*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path for path in paths}


def contents(folder, outputs):
    return {name: content_of(path) for name, path in files_in(folder, outputs).items() if "/rank-" not in name}


def bytes_in(folder, outputs):
    return {name: path.read_bytes() for name, path in files_in(folder, outputs).items()}


@pytest.fixture
def today(tmp_path):
    """Today's checkout in a new process, since the hub's client reads its address only when it is imported."""
    with serving_hub() as hub:
        yield Checkout(ROOT, tmp_path / "home", hub)


@each_recorded("writes")
def test_the_same_commands_write_the_same_fields(release, key, work, today, monkeypatch):
    write = recorded(release, "writes")[key]
    for name in write["outputs"]:
        shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)
    for name, value in write["variables"].items():
        monkeypatch.setenv(name, value)
    for line in write["commands"]:
        command, _, file = line.partition(" > ")
        if "--push-to-hub" in command:
            today.run(command, work)
        elif file:
            Path(file).write_text(output_of(command))
        elif "--cpu" in command:
            succeed_on_ranks(command)
        else:
            output_of(command)
    old, new = (contents(folder, write["outputs"]) for folder in (release / "files", work))
    assert old
    assert not list(differences(old, new, same_field))


def test_a_finished_run_is_not_trained_exported_or_uploaded_again(release, work, today):
    write = recorded(release, "writes")["finished"]
    note = work / "finished" / "finished.json"
    before, old_note, inode = bytes_in(work, write["outputs"]), content_of(note), note.stat().st_ino
    today.run(*write["commands"], work)
    assert today.hub.requests == 0
    assert not list(differences(old_note, content_of(note), same_or_default))
    if content_of(note) == old_note:  # A note that lacks a newer flag may be written again.
        assert note.stat().st_ino == inode
    after = bytes_in(work, write["outputs"])
    assert {name for name in before if after[name] != before[name]} <= {"finished/finished.json", "finished/run.json"}


def test_a_lease_holds_until_it_expires_or_its_job_restarts(release, work, monkeypatch):
    command = recorded(release, "runs")["rater resumed on one rank"]["command"]
    lease, owner = work / "rater" / "lease.json", content_of(work / "lease.json")
    shutil.copy("lease.json", lease)
    assert run_on_ranks(command)[0] == 2
    assert content_of(lease) == owner

    os.utime(lease, (0, 0))
    succeed_on_ranks(f"{command} --exit-interval 1")
    assert not lease.exists()

    shutil.copy("lease.json", lease)
    monkeypatch.setenv("SLURM_JOB_ID", owner["job"])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    succeed_on_ranks(command)
    assert not lease.exists()


def test_an_old_checkpoint_exports_over_an_old_export_with_the_same_tensors(release, work):
    assert run_here("megalm export --load finished --to-hf export")[0] == 2
    output_of("megalm export --load finished --to-hf export --overwrite")
    old, new = (load_file(folder / "export" / "model.safetensors") for folder in (release / "files", work))
    assert old.keys() == new.keys()
    assert all(old[name].equal(new[name]) for name in old)
    assert not list(differences(contents(release / "files", ["export"]), contents(work, ["export"])))


def test_merged_data_keeps_what_the_old_records_say(work):
    output_of("megalm data merge --input data/web_text_document data/code_text_document --output-prefix merged/all")
    old, new = content_of(work / "data/web_text_document.record.json"), content_of(work / "merged/all.record.json")
    del old["data"]  # The digest of the .bin and .idx.
    assert not list(differences(old, new))


def test_old_metrics_can_be_plotted(work):
    pytest.importorskip("matplotlib")
    output_of("megalm plot metrics/pretrain.jsonl --output losses.svg")
    assert (work / "losses.svg").stat().st_size


@pytest.mark.parametrize("task", ["sft", "ppo"])
def test_a_resumed_run_adds_its_samples_beside_the_old_ones(release, work, task):
    before = bytes_in(work, [f"samples/{task}"])
    succeed_on_ranks(recorded(release, "runs")[f"{task} resumed on one rank"]["command"])
    assert bytes_in(work, [f"samples/{task}"]).items() > before.items()


def test_the_flags_of_an_old_plan_are_accepted(work):
    for layout in content_of(work / "plan.json"):
        output_of(f"megalm pretrain {' '.join(layout['flags'])} --print-config")
