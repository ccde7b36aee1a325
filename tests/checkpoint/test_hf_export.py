import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megalm.checkpoint.hf import export as hf_export
from megalm.checkpoint.load import open_model
from megalm.cli.main import main
from megalm.errors import UserError
from megalm.files import file_lock
from megalm.hub import resolve_folder
from support.checkpoints import (
    STATE,
    flip,
    holds,
    names_in,
    open_checkpointer,
    rank_shards,
    save_steps,
    small_config,
    tensors_of,
)
from support.huggingface import MODELS, our_tensors, their_model

ROOT = Path(__file__).resolve().parents[2]


def export(load, out, *more):
    return main(["export", "--load", str(load), "--to-hf", str(out), *more])


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(tmp_path):
    save_steps(tmp_path / "run", [1, 2], files={"tokenizer.json": b"{}"}, state=STATE | {"dtype": "bfloat16"})
    return tmp_path / "run"


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("arch", MODELS)
def test_transformers_loads_a_sharded_run_of_every_family(tmp_path, arch, tied):
    config, checkpointer = small_config(arch, tied=tied), open_checkpointer(tmp_path / "run")
    tensors = tensors_of(config, kinds=["weight"])
    shards = [shard for rank in range(8) for shard in rank_shards(config, 4, 2, rank, tensors, ["weight"])]
    checkpointer.save(1, shards, config, STATE, {})
    checkpointer.close()
    assert export(tmp_path / "run", tmp_path / "out", "--max-shard-size", "20KB") == 0
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 1
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 20_000 for shard in shards)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(our_tensors(model), tensors, rtol=0, atol=0)
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied


@pytest.mark.parametrize("arch", MODELS)
def test_import_then_export_changes_nothing(tmp_path, arch):
    their_model(arch).half().save_pretrained(tmp_path / "in")
    assert export(tmp_path / "in", tmp_path / "out") == 0
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"), rtol=0, atol=0)
    assert open_model(str(tmp_path / "out")).config == open_model(str(tmp_path / "in")).config


@pytest.mark.parametrize(("more", "dtype"), [((), "bfloat16"), (("--dtype", "float16"), "float16")])
def test_dtype_and_tokenizer(run, tmp_path, more, dtype):
    assert export(run, tmp_path / "out", *more) == 0
    weights = tensors_of(small_config(), 2, ["weight"])
    assert holds(
        open_model(str(tmp_path / "out")), {key: t.to(getattr(torch, dtype)).float() for key, t in weights.items()}
    )
    assert json.loads((tmp_path / "out" / "config.json").read_text())["torch_dtype"] == dtype
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == b"{}"


def test_an_overflow_in_float16_is_refused(tmp_path, capsys):
    model = their_model("mistral")
    model.model.norm.weight.data[3] = 1e5
    model.save_pretrained(tmp_path / "in")
    assert export(tmp_path / "in", tmp_path / "out", "--dtype", "float16") == 2
    assert "Use --dtype bfloat16" in capsys.readouterr().err
    assert names_in(tmp_path) == ["in"]


def test_a_flipped_byte_is_never_exported(run, tmp_path, capsys):
    flip(run / "step-00000002" / "rank-00000.safetensors", 20_000)
    with pytest.raises(UserError, match="checksum"):
        hf_export.export(open_model(str(run)), tmp_path / "out")
    assert export(run / "step-00000002", tmp_path / "out") == 2
    assert names_in(tmp_path) == ["run"]
    assert export(run, tmp_path / "out", "--dtype", "float32") == 0
    assert "Using step 1 instead" in capsys.readouterr().err
    assert holds(open_model(str(tmp_path / "out")), tensors_of(small_config(), 1, ["weight"]))
    assert names_in(run) == ["step-00000001", "step-00000002"]


def test_overwrite_replaces_a_whole_export(run, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    assert export(run, out, "--max-shard-size", "10KiB") == 0
    assert export(run, out) == 2
    assert "Add --overwrite" in capsys.readouterr().err
    assert export(run, out, "--overwrite") == 0
    assert names_in(out) == ["config.json", "megalm_export.json", "model.safetensors", "tokenizer.json"]
    assert names_in(tmp_path) == ["out", "run"]


@pytest.mark.parametrize(
    ("load", "out"),
    [
        ("run", "run"),
        ("run", "."),
        ("out", "out"),
        ("out/config.json", "out"),
        ("out", "link"),
        ("out", "run"),
        ("out", "run/step-00000001"),
        ("out", "run/step-00000001/hf"),
        ("run", "annotated"),
        ("run", "theirs"),
        ("run", "theirs/config.json"),
    ],
)
def test_overwrite_discards_nothing_else(run, tmp_path, load, out):
    assert export(run, tmp_path / "out") == export(run, tmp_path / "annotated") == 0
    (tmp_path / "link").symlink_to(tmp_path / "out")
    (tmp_path / "annotated" / "README.md").write_text("mine")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "config.json").write_text("{}")
    before = contents(tmp_path)
    assert export(tmp_path / load, tmp_path / out, "--overwrite") == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_export_leaves_the_earlier_one(run, tmp_path, monkeypatch, capsys, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert export(run / "step-00000001", tmp_path / "out") == 0
    before = contents(tmp_path)
    monkeypatch.setattr(os, call, full)
    assert export(run, tmp_path / "out", "--overwrite") == 2
    assert "No space left" in capsys.readouterr().err
    assert contents(tmp_path) == before


KILLED = """
import os, signal, sys
from megalm.cli.main import main
os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def test_the_next_export_clears_what_a_killed_one_left(run, tmp_path):
    out = tmp_path / "out"
    assert export(run / "step-00000001", out) == 0
    before = contents(out)
    flags = ["export", "--load", run, "--to-hf", out, "--overwrite"]
    assert subprocess.run([sys.executable, "-c", KILLED, *flags], cwd=ROOT).returncode == -signal.SIGKILL
    assert not out.exists() and list(tmp_path.glob(".out.*.partial"))
    assert export(run, out) == 2  # The earlier export is back, and needs --overwrite again.
    assert contents(out) == before and names_in(tmp_path) == ["out", "run"]


def test_a_running_export_s_partial_folder_is_left_alone(run, tmp_path, capsys):
    (tmp_path / ".out.0123abcd.partial").mkdir()
    with file_lock(tmp_path / "out", wait=False):
        assert export(run, tmp_path / "out") == 2
    assert "another export is writing it" in capsys.readouterr().err
    assert names_in(tmp_path) == [".out.0123abcd.partial", "run"]


def test_what_is_left_out_is_said(tmp_path, capsys):
    save_steps(tmp_path / "run", [1], small_config(hidden_dropout=0.2))
    assert export(tmp_path / "run", tmp_path / "out") == 0
    assert all(words in said for said in [capsys.readouterr().err] for words in ("hidden_dropout", "no tokenizer"))


@pytest.mark.parametrize("size", ["0", "-1", "big", "5 parsecs"])
def test_a_bad_shard_size(run, tmp_path, capsys, size):
    assert export(run, tmp_path / "out", "--max-shard-size", size) == 2
    assert "such as 500MB" in capsys.readouterr().err


def test_the_script_s_help_needs_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "tools" / "convert_checkpoint.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert "--to-hf" in done.stdout
    assert " torch\n" not in done.stderr


PEAK = """
import re, sys, torch
import megalm.checkpoint.hf.export
from megalm.cli.main import main
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
assert main(sys.argv[1:]) == 0
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_memory_is_bounded_by_one_shard(tmp_path):
    save_steps(tmp_path / "run", [1], small_config(num_layers=16, hidden_size=512, ffn_hidden_size=2048))  # 200 MB.
    flags = ["export", "--load", tmp_path / "run", "--to-hf", tmp_path / "out", "--max-shard-size", "64MB"]
    done = subprocess.run([sys.executable, "-c", PEAK, *flags], capture_output=True, text=True, check=True, cwd=ROOT)
    assert int(done.stdout.split()[-1]) < 64e6


@pytest.mark.hub
def test_smollm2_returns_identical_tensors(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        original = resolve_folder(name, ["model.safetensors"])
    except UserError as error:
        pytest.skip(str(error))
    assert export(name, tmp_path / "out", "--max-shard-size", "100MB") == 0
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(original), rtol=0, atol=0)
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "out", original))
    assert ours("It's 2 o'clock.\n") == theirs("It's 2 o'clock.\n")
