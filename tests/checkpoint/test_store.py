import errno
import os
import random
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

from megalm.checkpoint import save as snapshot
from megalm.checkpoint import save as store_module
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
    open_store,
    rank_pieces,
    save_steps,
    small_config,
    tensors_of,
    whole_pieces,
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
    store = open_store(tmp_path)
    store.save(1, whole_pieces(tensors), CONFIG, STATE, {})
    store.close()
    stored = load_file(tmp_path / "step-00000001" / "rank-00000.safetensors")
    assert len(stored) == len(tensors)
    for (kind, name), tensor in tensors.items():
        assert torch.equal(stored[f"model/{kind}/{name}@{'0,0' if tensor.ndim == 2 else '0'}"], tensor)
    assert holds(open_model(str(tmp_path)), {key: tensor.float() for key, tensor in tensors.items()})


@pytest.mark.parametrize(("saved", "loaded"), [((1, 1), (4, 3)), ((4, 3), (1, 1)), ((2, 5), (4, 7)), ((4, 1), (2, 2))])
def test_any_cut_reads_any_other_across_bands_slabs_and_blocks(tmp_path, monkeypatch, saved, loaded):
    for module, name, size in [(snapshot, "BAND", 300), (snapshot, "SLAB", 4096), (slices, "BAND", 100)]:
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(files, "BLOCK", 1000)
    tensors, store = tensors_of(CONFIG), open_store(tmp_path)
    pieces = [piece for rank in range(saved[0] * saved[1]) for piece in rank_pieces(CONFIG, *saved, rank, tensors)]
    store.save(1, pieces, CONFIG, STATE, {})
    store.close()
    source = open_model(str(tmp_path))
    for rank in range(loaded[0] * loaded[1]):
        pieces = rank_pieces(CONFIG, *loaded, rank)
        source.read_into(pieces)
        assert all(torch.equal(piece.view, window(tensors, piece)) for piece in pieces)


def test_a_held_back_writer_saves_the_state_at_the_call(tmp_path, monkeypatch):
    save_steps(tmp_path / "blocking", [1], state=STATE | {"seen": [1]})
    go, write = threading.Event(), store_module.write_file
    monkeypatch.setattr(store_module, "write_file", lambda *args: go.wait(60) and write(*args))
    tensors, state, store = tensors_of(CONFIG, 1), STATE | {"seen": [1]}, open_store(tmp_path / "held")
    store.save(1, whole_pieces(tensors), CONFIG, state, {})
    for step in (2, 3, 4):
        torch._foreach_add_(list(tensors.values()), 1.0)
        state["seen"].append(step)
    assert not store.poll()
    assert steps_in(tmp_path / "held") == []
    threading.Timer(0.1, go.set).start()
    store.save(4, whole_pieces(tensors), CONFIG, state, {})  # Must wait before it reuses the buffers.
    assert 1 in steps_in(tmp_path / "held")
    store.close()
    for path in (tmp_path / "blocking" / "step-00000001").iterdir():
        assert path.read_bytes() == (tmp_path / "held" / "step-00000001" / path.name).read_bytes()
    assert holds(open_model(str(tmp_path / "held")), tensors)


def test_buffers_are_reused_and_views_may_be_strided_parameters():
    buffers, parameter = snapshot.Buffers(), torch.nn.Parameter(torch.randn(6, 8))
    pieces = whole_pieces({("weight", "a"): parameter[:, 2:5], ("weight", "b"): parameter[:1, 3]})
    pieces.append(replace(pieces[0], owned=False))
    first, second = buffers.snapshot(pieces), buffers.snapshot(pieces)
    assert [copy.bands[0].data_ptr() for copy in first] == [copy.bands[0].data_ptr() for copy in second]
    assert len(second) == 2
    assert torch.equal(second[0].bands[0], parameter[:, 2:5])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pieces_on_a_gpu(tmp_path):
    tensors, store = {key: tensor.cuda() for key, tensor in tensors_of(CONFIG).items()}, open_store(tmp_path)
    strided = {key: torch.stack([tensor, tensor], -1)[..., 0] for key, tensor in tensors.items()}
    assert snapshot.Buffers().snapshot(whole_pieces(strided))[0].bands[0].is_pinned()
    store.save(1, whole_pieces(strided), CONFIG, STATE, {})
    for tensor in strided.values():
        tensor.zero_()
    store.close()
    open_model(str(tmp_path)).read_into(whole_pieces(strided))
    assert all(torch.equal(strided[key], tensor) for key, tensor in tensors.items())


def test_the_order_is_sync_files_rename_sync_folder_prune(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    store, events = open_store(tmp_path, keep_last=1), []
    fsync, rename = os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append(Path(new).name), rename(old, new)))
    store.save(2, whole_pieces(tensors_of(CONFIG)), CONFIG, STATE, {"tokenizer.json": b"{}"})
    store.close()
    step = tmp_path / "step-00000002"
    synced = [step / "rank-00000.safetensors", step / "tokenizer.json", step / "index.json", step]
    assert events[:-1] == [*(path.stat().st_ino for path in synced), step.name, tmp_path.stat().st_ino]
    assert events[-1].startswith(".step-00000001.")


@pytest.mark.parametrize("victim", ["rank-00000.safetensors", "tokenizer.json", "index.json"])
def test_a_full_disk_is_reported_and_survived(tmp_path, monkeypatch, victim):
    save_steps(tmp_path, [1])
    store, write = open_store(tmp_path, keep_last=1), store_module.write_file

    def filling(path, chunks):
        if path.name != victim:
            return write(path, chunks)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(store_module, "write_file", filling)
        store.save(2, whole_pieces(tensors_of(CONFIG, 2)), CONFIG, STATE, {"tokenizer.json": b"{}"})
        while not store.poll():
            time.sleep(0.001)
        with pytest.raises(UserError, match=r"step 2 was not saved.*No space left.*Free some space"):
            store.wait()
    assert names_in(tmp_path) == ["lease.json", "step-00000001"]
    assert holds(open_model(str(tmp_path)), tensors_of(CONFIG, 1))
    store.save(2, whole_pieces(tensors_of(CONFIG, 2)), CONFIG, STATE, {})
    store.close()
    assert names_in(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_weights_are_never_saved(tmp_path, value):
    save_steps(tmp_path, [1])
    tensors, store = tensors_of(CONFIG), open_store(tmp_path, keep_last=1)
    tensors["weight", "layers.1.mlp.up.weight"][5, 3] = value
    store.save(2, whole_pieces(tensors), CONFIG, STATE, {})
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up\.weight is no longer finite"):
        store.close()
    assert names_in(tmp_path) == ["step-00000001"]


def test_a_whole_step_is_never_replaced(tmp_path):
    save_steps(tmp_path, [1])
    store = open_store(tmp_path)
    store.save(1, whole_pieces(tensors_of(CONFIG, 2)), CONFIG, STATE, {})
    with pytest.raises(UserError, match="already exists"):
        store.close()
    assert holds(open_model(str(tmp_path)), tensors_of(CONFIG, 1))


@pytest.mark.parametrize("cut", [lambda all: all[1:], lambda all: [replace(all[0], view=all[0].view[1:]), *all[1:]]])
def test_pieces_that_leave_a_hole_are_not_committed(tmp_path, cut):
    store = open_store(tmp_path)
    store.save(1, cut(whole_pieces(tensors_of(CONFIG))), CONFIG, STATE, {})
    with pytest.raises(UserError, match=r"do not make up the model.*embedding\.weight"):
        store.close()
    assert names_in(tmp_path) == []


def test_weights_alone_refuse_to_give_moments(tmp_path):
    store = open_store(tmp_path)
    store.save(1, whole_pieces(tensors_of(CONFIG, kinds=["weight"])), CONFIG, STATE, {})
    store.close()
    with pytest.raises(UserError, match="Drop --init-optimizer"):
        _ = open_model(str(tmp_path)).optimizer_step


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


def test_a_damaged_save_does_not_count_as_kept(tmp_path):
    save_steps(tmp_path, [1, 2])
    flip(tmp_path / "step-00000002" / "index.json", 200)
    save_steps(tmp_path, [3], keep_last=2)
    assert steps_in(tmp_path) == [1, 2, 3]


WRITER = """
import os, signal, sys
from pathlib import Path
from support.checkpoints import *
from megalm.checkpoint.source import peek
torch.set_num_threads(1)
folder, config = Path(sys.argv[1]), small_config()
for line in sys.stdin:
    if child := os.fork():
        os.waitpid(child, 0)
        print("dead", flush=True)
        continue
    store, last = open_store(folder, keep_last=1), peek(folder)
    signal.setitimer(signal.ITIMER_REAL, float(line))  # Its default action is as abrupt as SIGKILL.
    for step in range(last.step + 1, last.step + 1000):
        store.save(step, whole_pieces(tensors_of(config, step)), config, STATE, {})
        store.wait()
        os.write(1, b"%d\\n" % step)
"""


def test_kills_at_random_moments_lose_no_finished_save(tmp_path):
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


def test_a_restart_reports_and_clears_an_interrupted_save(tmp_path):
    save_steps(tmp_path, [1])
    for name in (".step-00000002.0123abcd.partial", ".step-00000000.0123abcd.deleted"):
        shutil.copytree(tmp_path / "step-00000001", tmp_path / name)
    store = open_store(tmp_path)
    store.close()
    assert store.notices == [f"The save of step 2 in {tmp_path} was interrupted, and has been discarded."]
    assert names_in(tmp_path) == ["step-00000001"]
