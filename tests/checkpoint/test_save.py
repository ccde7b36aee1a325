import errno
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megalm.checkpoint import save as save_module
from megalm.checkpoint import source as slices
from megalm.checkpoint import tensor_files as files
from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import newest_intact
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from megalm.models.config import RotaryScaling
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
    unsharded,
    window,
)

CONFIG = small_config()


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def test_everything_returns(tmp_path):
    config = small_config(rotary_scaling=RotaryScaling("yarn", 4.0, 16), eos_token_ids=(1, 2))
    state = STATE | {"data": {"é": [1, 2.5, None]}}
    save_steps(tmp_path, [3], config, {"tokenizer.json": b"{}", "empty.txt": b""}, state)
    for name in (tmp_path, tmp_path / "step-00000003"):
        source = open_model(str(name))
        assert (source.config, source.state, source.step, source.optimizer_step) == (config, state, 3, 7)
        assert source.files() == {"tokenizer.json": b"{}", "empty.txt": b""}
        assert holds(source, tensors_of(config, 3))
    assert names_in(tmp_path) == ["step-00000003"]


def test_the_safetensors_library_reads_a_shard_of_mixed_dtypes(tmp_path):
    tensors = {key: t.bfloat16() if key[0] == "weight" else t for key, t in tensors_of(CONFIG).items()}
    checkpointer = open_checkpointer(tmp_path)
    checkpointer.save(1, unsharded(tensors), CONFIG, STATE, {})
    checkpointer.close()
    stored = load_file(tmp_path / "step-00000001" / "rank-00000.safetensors")
    assert len(stored) == len(tensors)
    for (kind, name), tensor in tensors.items():
        assert torch.equal(stored[f"model/{kind}/{name}@{'0,0' if tensor.ndim == 2 else '0'}"], tensor)
    assert holds(open_model(str(tmp_path)), {key: tensor.float() for key, tensor in tensors.items()})


@pytest.mark.parametrize(("saved", "loaded"), [((1, 1), (4, 3)), ((4, 3), (1, 1)), ((2, 5), (4, 7)), ((4, 1), (2, 2))])
def test_any_layout_reads_any_other_across_bands_slabs_and_blocks(tmp_path, monkeypatch, saved, loaded):
    for module, name, size in [(save_module, "BAND", 300), (save_module, "SLAB", 4096), (slices, "BAND", 100)]:
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(files, "BLOCK", 1000)
    tensors, checkpointer = tensors_of(CONFIG), open_checkpointer(tmp_path)
    shards = [shard for rank in range(saved[0] * saved[1]) for shard in rank_shards(CONFIG, *saved, rank, tensors)]
    checkpointer.save(1, shards, CONFIG, STATE, {})
    checkpointer.close()
    source = open_model(str(tmp_path))
    for rank in range(loaded[0] * loaded[1]):
        shards = rank_shards(CONFIG, *loaded, rank)
        source.read_into(shards)
        assert all(torch.equal(shard.view, window(tensors, shard)) for shard in shards)


def test_a_held_back_writer_saves_the_state_at_the_call(tmp_path, monkeypatch):
    save_steps(tmp_path / "blocking", [1], state=STATE | {"seen": [1]})
    go, write = threading.Event(), save_module.write_file
    monkeypatch.setattr(save_module, "write_file", lambda *args: go.wait(60) and write(*args))
    tensors, state, checkpointer = tensors_of(CONFIG, 1), STATE | {"seen": [1]}, open_checkpointer(tmp_path / "held")
    checkpointer.save(1, unsharded(tensors), CONFIG, state, {})
    for step in (2, 3, 4):
        torch._foreach_add_(list(tensors.values()), 1.0)
        state["seen"].append(step)
    assert not checkpointer.poll()
    assert steps_in(tmp_path / "held") == []
    threading.Timer(0.1, go.set).start()
    checkpointer.save(4, unsharded(tensors), CONFIG, state, {})  # Must wait before it reuses the buffers.
    assert 1 in steps_in(tmp_path / "held")
    checkpointer.close()
    for path in (tmp_path / "blocking" / "step-00000001").iterdir():
        assert path.read_bytes() == (tmp_path / "held" / "step-00000001" / path.name).read_bytes()
    assert holds(open_model(str(tmp_path / "held")), tensors)


def test_buffers_are_reused_and_views_may_be_strided_parameters():
    buffers, parameter = save_module.StagingBuffers(), torch.nn.Parameter(torch.randn(6, 8))
    shards = unsharded({("weight", "a"): parameter[:, 2:5], ("weight", "b"): parameter[:1, 3]})
    shards.append(replace(shards[0], owned=False))
    first, second = buffers.snapshot(shards), buffers.snapshot(shards)
    assert [copy.bands[0].data_ptr() for copy in first] == [copy.bands[0].data_ptr() for copy in second]
    assert len(second) == 2
    assert torch.equal(second[0].bands[0], parameter[:, 2:5])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_shards_on_a_gpu(tmp_path):
    tensors, checkpointer = (
        {key: tensor.cuda() for key, tensor in tensors_of(CONFIG).items()},
        open_checkpointer(tmp_path),
    )
    strided = {key: torch.stack([tensor, tensor], -1)[..., 0] for key, tensor in tensors.items()}
    assert save_module.StagingBuffers().snapshot(unsharded(strided))[0].bands[0].is_pinned()
    checkpointer.save(1, unsharded(strided), CONFIG, STATE, {})
    for tensor in strided.values():
        tensor.zero_()
    checkpointer.close()
    open_model(str(tmp_path)).read_into(unsharded(strided))
    assert all(torch.equal(strided[key], tensor) for key, tensor in tensors.items())


def test_the_order_is_sync_files_rename_sync_folder_prune(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    checkpointer, events = open_checkpointer(tmp_path, keep_last=1), []
    fsync, rename = os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append(Path(new).name), rename(old, new)))
    checkpointer.save(2, unsharded(tensors_of(CONFIG)), CONFIG, STATE, {"tokenizer.json": b"{}"})
    checkpointer.close()
    step = tmp_path / "step-00000002"
    synced = [step / "rank-00000.safetensors", step / "tokenizer.json", step / "index.json", step]
    assert events[:-1] == [*(path.stat().st_ino for path in synced), step.name, tmp_path.stat().st_ino]
    assert events[-1].startswith(".step-00000001.")


@pytest.mark.parametrize("victim", ["rank-00000.safetensors", "tokenizer.json", "index.json"])
def test_a_full_disk_is_reported_and_survived(tmp_path, monkeypatch, victim):
    save_steps(tmp_path, [1])
    checkpointer, write = open_checkpointer(tmp_path, keep_last=1), save_module.write_file

    def filling(path, chunks):
        if path.name != victim:
            return write(path, chunks)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(save_module, "write_file", filling)
        checkpointer.save(2, unsharded(tensors_of(CONFIG, 2)), CONFIG, STATE, {"tokenizer.json": b"{}"})
        while not checkpointer.poll():
            time.sleep(0.001)
        with pytest.raises(UserError, match=r"step 2 was not saved.*No space left.*Free some space"):
            checkpointer.wait()
    assert names_in(tmp_path) == ["lease.json", "step-00000001"]
    assert holds(open_model(str(tmp_path)), tensors_of(CONFIG, 1))
    checkpointer.save(2, unsharded(tensors_of(CONFIG, 2)), CONFIG, STATE, {})
    checkpointer.close()
    assert names_in(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_weights_are_never_saved(tmp_path, value):
    save_steps(tmp_path, [1])
    tensors, checkpointer = tensors_of(CONFIG), open_checkpointer(tmp_path, keep_last=1)
    tensors["weight", "layers.1.mlp.up.weight"][5, 3] = value
    checkpointer.save(2, unsharded(tensors), CONFIG, STATE, {})
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up\.weight is no longer finite"):
        checkpointer.close()
    assert names_in(tmp_path) == ["step-00000001"]


def test_an_existing_checkpoint_is_never_replaced(tmp_path):
    save_steps(tmp_path, [1])
    checkpointer = open_checkpointer(tmp_path)
    checkpointer.save(1, unsharded(tensors_of(CONFIG, 2)), CONFIG, STATE, {})
    with pytest.raises(UserError, match="already exists"):
        checkpointer.close()
    assert holds(open_model(str(tmp_path)), tensors_of(CONFIG, 1))


@pytest.mark.parametrize("cut", [lambda all: all[1:], lambda all: [replace(all[0], view=all[0].view[1:]), *all[1:]]])
def test_shards_that_leave_a_hole_are_not_committed(tmp_path, cut):
    checkpointer = open_checkpointer(tmp_path)
    checkpointer.save(1, cut(unsharded(tensors_of(CONFIG))), CONFIG, STATE, {})
    with pytest.raises(UserError, match=r"do not make up the model.*embedding\.weight"):
        checkpointer.close()
    assert names_in(tmp_path) == []


def test_weights_alone_refuse_to_give_optimizer_state(tmp_path):
    checkpointer = open_checkpointer(tmp_path)
    checkpointer.save(1, unsharded(tensors_of(CONFIG, kinds=["weight"])), CONFIG, STATE, {})
    checkpointer.close()
    with pytest.raises(UserError, match="Drop --init-optimizer"):
        _ = open_model(str(tmp_path)).optimizer_step


@pytest.fixture
def mixed_state(tmp_path):
    """A checkpoint whose optimizer keeps one buffer for each MLP matrix, and two for the final norm."""
    kinds = {"weight": "", "momentum_buffer": r"layers\.\d\.mlp\.", "exp_avg": r"norm\.", "exp_avg_sq": r"norm\."}
    tensors = {
        key: tensor for key, tensor in tensors_of(CONFIG, kinds=kinds).items() if re.match(kinds[key[0]], key[1])
    }
    checkpointer = open_checkpointer(tmp_path)
    checkpointer.save(1, unsharded(tensors), CONFIG, STATE, {})
    checkpointer.close()
    return tensors


def test_an_optimizer_names_its_own_state(tmp_path, mixed_state):
    source = open_model(str(tmp_path))
    assert source.optimizer_step == 7
    assert set(source.optimizer_state.tensors) == {"momentum_buffer", "exp_avg", "exp_avg_sq"}
    assert holds(source, mixed_state)


@pytest.mark.parametrize(
    ("kind", "name", "stored"),
    [
        ("exp_avg", "layers.0.mlp.up.weight", "momentum_buffer"),
        ("preconditioner", "norm.weight", "exp_avg and exp_avg_sq"),
        ("exp_avg", "embedding.weight", "no optimizer state"),
    ],
)
def test_absent_optimizer_state_is_named(tmp_path, mixed_state, kind, name, stored):
    with pytest.raises(UserError, match=f"needs {kind} for {name}, but .* has {stored} for.*without --init-optimizer"):
        holds(open_model(str(tmp_path)), {(kind, name): mixed_state["weight", name]})


@pytest.mark.parametrize(
    ("last", "every", "kept"),
    [(None, None, [1, 2, 3, 4, 5]), (1, None, [5]), (2, None, [4, 5]), (1, 2, [2, 4, 5]), (None, 3, [3, 5])],
)
def test_retention(tmp_path, last, every, kept):
    save_steps(tmp_path, range(1, 6), keep_last=last, keep_every=every)
    assert steps_in(tmp_path) == kept
    assert len(names_in(tmp_path)) == len(kept)


def test_retention_orders_by_number_and_spares_what_is_protected_or_foreign(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step-00000002").mkdir()
    (tmp_path / "step-00000002" / "notes.txt").write_text("mine")
    save_steps(tmp_path, [1, 3, 99_999_999, 100_000_000])
    os.utime(tmp_path / "step-100000000", (0, 0))
    save_steps(tmp_path, [100_000_001], keep_last=2, protect=[Path("step-00000001")])
    assert steps_in(tmp_path) == [1, 2, 100_000_000, 100_000_001]


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    save_steps(tmp_path, [1, 2])
    flip(tmp_path / "step-00000002" / "index.json", 200)
    save_steps(tmp_path, [3], keep_last=2)
    assert steps_in(tmp_path) == [1, 2, 3]


WRITER = """
import os, signal, sys
from pathlib import Path
from support.checkpoints import *
from megalm.checkpoint.run_folder import peek
torch.set_num_threads(1)
folder, config = Path(sys.argv[1]), small_config()
for line in sys.stdin:
    if child := os.fork():
        os.waitpid(child, 0)
        print("dead", flush=True)
        continue
    checkpointer, last = open_checkpointer(folder, keep_last=1), peek(folder)
    signal.setitimer(signal.ITIMER_REAL, float(line))  # Its default action is as abrupt as SIGKILL.
    for step in range(last.step + 1, last.step + 1000):
        checkpointer.save(step, unsharded(tensors_of(config, step)), config, STATE, {})
        checkpointer.wait()
        os.write(1, b"%d\\n" % step)
"""


def test_kills_at_random_moments_lose_no_finished_checkpoint(tmp_path):
    save_steps(tmp_path, [1])
    environment, draw, finished = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, random.Random(0), 1
    command, pipe = [sys.executable, "-c", WRITER, str(tmp_path)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as writer:
        for delay in [*(draw.uniform(0.001, 0.08) for _ in range(25)), 1]:
            print(delay, file=writer.stdin, flush=True)
            for line in iter(writer.stdout.readline, "dead\n"):
                finished = int(line)
            source, notices = newest_intact(tmp_path, Group(), repair=False)
            assert source.step >= finished
            assert holds(source, tensors_of(CONFIG, source.step))
            assert notices == []
    assert finished > 1


def test_a_restart_reports_and_clears_an_unfinished_checkpoint(tmp_path):
    save_steps(tmp_path, [1])
    for name in (".step-00000002.0123abcd.partial", ".step-00000000.0123abcd.deleted"):
        shutil.copytree(tmp_path / "step-00000001", tmp_path / name)
    checkpointer = open_checkpointer(tmp_path)
    checkpointer.close()
    assert checkpointer.notices == [f"The unfinished checkpoint of step 2 in {tmp_path} has been discarded."]
    assert names_in(tmp_path) == ["step-00000001"]
