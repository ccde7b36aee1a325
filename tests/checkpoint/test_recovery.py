import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import newest_intact, verify_checksums
from megalm.checkpoint.run_folder import peek
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from support.checkpoints import flip, holds, names_in, save_steps, small_config, tensors_of

SHARD = "rank-00000.safetensors"
HARMS = {
    "flipped tensor": (lambda step: flip(step / SHARD, -100), "checksum"),
    "flipped header": (lambda step: flip(step / SHARD, 20), "checksum"),
    "cut shard": (lambda step: os.truncate(step / SHARD, 5000), "has 5000 bytes"),
    "lost shard": (lambda step: (step / SHARD).unlink(), "No such file"),
    "flipped tokenizer": (lambda step: flip(step / "tokenizer.json", 0), "checksum"),
    "cut index": (lambda step: os.truncate(step / "index.json", 50), "not valid JSON"),
    "lost index": (lambda step: (step / "index.json").unlink(), "No such file"),
}


@pytest.fixture
def run(tmp_path):
    save_steps(tmp_path / "run", [9, 10], files={"tokenizer.json": b"{}"})
    return tmp_path / "run"


@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_reported_and_survived(run, harm):
    do, reason = HARMS[harm]
    do(run / "step-00000010")
    for repair, name in [(False, "step-00000010"), (True, "step-00000010.damaged")]:
        source, (notice,) = newest_intact(run, Group(), repair)
        assert holds(source, tensors_of(small_config(), 9))
        assert all(words in notice for words in ("step-00000010", reason, "Using step 9"))
        assert names_in(run) == ["step-00000009", name]
    save_steps(run, [10], files={"tokenizer.json": b"{}"})
    do(run / "step-00000010")
    assert "step-00000010.damaged-1" in newest_intact(run, Group(), True)[1][0]


def test_no_flip_in_the_index_changes_what_is_loaded(run):
    step, sound = run / "step-00000010", peek(run)
    for at in [*range(400), *range(400, (step / "index.json").stat().st_size, 97)]:
        flip(step / "index.json", at)
        source = peek(run)
        assert source.step == 9 or (source.state, source.config) == (sound.state, sound.config)
        assert (source.step == 9) == bool(source.notices)
        flip(step / "index.json", at)


def test_a_flipped_byte_is_refused_by_the_reader_itself(run):
    flip(run / "step-00000010" / SHARD, -100)
    with pytest.raises(UserError, match="checksum"):
        holds(open_model(str(run)), tensors_of(small_config(), 10))
    with pytest.raises(UserError, match=r"checksum.*earlier step"):
        verify_checksums(open_model(str(run)), Group())


def test_no_intact_checkpoint_is_an_error_every_time(run):
    for step in run.iterdir():
        os.truncate(step / SHARD, 10)
    for attempt in (lambda: newest_intact(run, Group(), True), lambda: peek(run), lambda: open_model(str(run))):
        with pytest.raises(UserError, match="holds no intact checkpoint"):
            attempt()
    assert names_in(run) == ["step-00000009", "step-00000010"]


def test_a_step_that_was_asked_for_has_no_substitute(run):
    assert newest_intact(run / "step-00000009", Group(), False)[0].step == 9
    flip(run / "step-00000010" / SHARD, -1)
    with pytest.raises(UserError, match="checksum"):
        newest_intact(run / "step-00000010", Group(), True)


def test_a_newer_format_is_refused_and_left_alone(run):
    index = run / "step-00000010" / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 3}))
    for attempt in (lambda: newest_intact(run, Group(), True), lambda: peek(run)):
        with pytest.raises(UserError, match=r"version 3.*Upgrade"):
            attempt()
    assert names_in(run) == ["step-00000009", "step-00000010"]


@pytest.mark.parametrize(
    ("config", "version"),
    [
        (small_config(), 1),
        (small_config("mistral", sliding_window=8), 1),
        (small_config("mistral", sliding_window=8, full_attention_layers=(1,)), 2),
        (small_config("mixtral", moe_ffn_hidden_size=4), 2),
    ],
)
def test_version_1_has_only_the_model_fields_that_its_readers_know(tmp_path, config, version):
    save_steps(tmp_path, [1], config)
    index = json.loads((tmp_path / "step-00000001" / "index.json").read_text())
    released = next(Path(__file__).parents[1].glob("release/3a7d1e6/files/finished/step-*/index.json"))
    known = json.loads(released.read_text())["models"]["model"].keys()
    assert index["version"] == version
    assert (index["models"]["model"].keys() == known) == (version == 1)
    assert open_model(str(tmp_path)).config == config


def test_nothing_saved(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    for folder in (tmp_path, tmp_path / "missing"):
        assert newest_intact(folder, Group(), True) == (None, [])
        assert peek(folder) is None
        with pytest.raises(UserError, match=r"holds neither|does not exist"):
            open_model(str(folder))


def test_a_copy_has_the_same_identity_under_any_name(run, tmp_path):
    copy = shutil.copytree(run / "step-00000010", tmp_path / "best")
    assert open_model(str(copy)).identity == peek(run).identity != peek(run / "step-00000009").identity


def test_opening_needs_no_torch(run):
    code = f"from megalm.checkpoint.load import *; assert open_model({str(run)!r}).optimizer_step == 7"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {code}"], env=environment, check=True
    )
