import errno
import fcntl
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megalm.checkpoint import lock as lease
from megalm.checkpoint import save as save_module
from megalm.errors import UserError
from support.checkpoints import STATE, names_in, open_checkpointer, small_config, tensors_of, unsharded


@pytest.fixture
def leave(tmp_path, monkeypatch):
    """Leaves this process's lease in the folder, with changes."""
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")

    def leave(age=0, **changes):
        checkpointer = open_checkpointer(tmp_path)
        mine = json.loads((tmp_path / "lease.json").read_text())
        checkpointer.close()
        (tmp_path / "lease.json").write_text(json.dumps(mine | changes))
        os.utime(tmp_path / "lease.json", (time.time() - age,) * 2)

    return leave


@pytest.mark.parametrize(
    "owner",
    [{}, {"age": 1000}, {"host": "other"}, {"host": "other", "job": "78", "restarts": [0, 0]}, {"version": 2}],
    ids=["alive", "suspended", "another step of this job", "another job", "a later megalm"],
)
def test_a_live_owner_is_left_untouched(tmp_path, leave, owner):
    leave(**owner)
    (tmp_path / ".step-00000002.0123abcd.partial").mkdir()
    before = (tmp_path / "lease.json").read_bytes()
    with pytest.raises(UserError, match=rf"process {os.getpid()} on .* is writing checkpoints.*own --save"):
        open_checkpointer(tmp_path)
    assert (tmp_path / "lease.json").read_bytes() == before
    assert len(names_in(tmp_path)) == 2


@pytest.mark.parametrize(
    "owner",
    [
        {"host": "other", "restarts": [0, 0]},
        {"host": "other", "job": "78", "age": 1000},
        pytest.param({"started": "1"}, marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")),
    ],
    ids=["requeued", "silent", "its number was reused"],
)
def test_a_gone_owner_is_replaced_at_once(tmp_path, leave, owner):
    leave(**owner)
    open_checkpointer(tmp_path).close()
    assert names_in(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_dead_owner_is_replaced_even_before_it_is_reaped(tmp_path, leave):
    with subprocess.Popen(["sleep", "60"]) as owner:
        leave(process=owner.pid, started=lease._start_time(owner.pid))
        with pytest.raises(UserError, match="is writing"):
            open_checkpointer(tmp_path)
        owner.kill()
        os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
        open_checkpointer(tmp_path).close()


def test_the_heartbeat_keeps_the_lease_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT", 0.01)
    checkpointer, deadline = open_checkpointer(tmp_path), time.monotonic() + 30
    os.utime(tmp_path / "lease.json", (0, 0))
    while not (tmp_path / "lease.json").stat().st_mtime:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    checkpointer.close()


def test_a_writer_that_was_replaced_while_writing_cannot_commit(tmp_path, monkeypatch):
    config, checkpointer, write = small_config(), open_checkpointer(tmp_path), save_module.write_file

    def overtaken(path, chunks):
        (tmp_path / "lease.json").write_text(json.dumps({"token": "theirs", "host": "other", "process": 5}))
        return write(path, chunks)

    monkeypatch.setattr(save_module, "write_file", overtaken)
    checkpointer.save(1, unsharded(tensors_of(config)), config, STATE, {})
    with pytest.raises(UserError, match="process 5 on other has taken over"):
        checkpointer.close()
    assert names_in(tmp_path) == ["lease.json"]


def test_of_jobs_that_start_together_one_gets_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "remove_leftovers", lambda folder: time.sleep(0.1) or [])  # Widens the race.
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(lease.Lease, tmp_path) for _ in range(4)]
    (winner,) = (attempt.result() for attempt in attempts if attempt.exception() is None)
    assert sum("is writing checkpoints" in str(attempt.exception()) for attempt in attempts) == 3
    winner.release()
    assert names_in(tmp_path) == []


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, capsys):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    checkpointer = open_checkpointer(tmp_path)
    notice = capsys.readouterr().err
    assert "cannot lock" in notice and "No locks available" in notice
    assert names_in(tmp_path) == ["lease.json"]
    checkpointer.close()


def test_a_file_is_no_place_to_save(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot save checkpoints in"):
        open_checkpointer(tmp_path / "file")
