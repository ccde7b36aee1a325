"""File locks, drafts and worker processes."""

import errno
import fcntl
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice
from multiprocessing.connection import Connection

import pytest

from megalm.data.draft import DraftFolder
from megalm.data.workers import JOBS_PER_WORKER, ordered_map, process_map
from megalm.errors import UserError
from megalm.files import file_lock


def test_a_lock_excludes_others_and_leaves_no_file(tmp_path):
    (tmp_path / ".a.lock").touch()  # As a killed holder leaves it.
    with file_lock(tmp_path / "a", wait=False):
        for _ in range(2):  # A refused attempt must not remove the holder's file.
            with pytest.raises(TimeoutError), file_lock(tmp_path / "a", wait=False):
                pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_warns_and_never_blocks(code, tmp_path, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / ".a.lock").write_text("1\nanother-node\n")
    with file_lock(tmp_path / "a", wait=False):
        assert "warning: cannot lock" in capsys.readouterr().err
    assert not os.listdir(tmp_path)


def test_a_draft_resumes_from_a_commit_more_than_once(tmp_path):
    for kept, text in (0, b"ab"), (1, b"cd"), (3, b"e"):
        with closing(DraftFolder(tmp_path / ".draft", ["x"], [], "locked")) as draft:
            draft.rewind(kept)
            for byte in text:
                draft.files["x"].write(bytes([byte]))
                draft.commit(draft.snapshot())
            draft.files["x"].write(b"uncommitted")
    with closing(DraftFolder(tmp_path / ".draft", ["x"], [], "locked")) as draft:
        draft.rewind(len(draft.commits))
        draft.publish({"x": tmp_path / "out"})
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_bytes() == b"acde"


def test_an_ordered_map_reads_a_bounded_number_of_jobs_ahead():
    jobs = count()
    with ThreadPoolExecutor(2) as pool:
        assert list(islice(ordered_map(pool, str, jobs, 2), 50)) == list(map(str, range(50)))
    assert next(jobs) <= 50 + 2 * JOBS_PER_WORKER


def die_halfway_through_a_large_send(size):
    send = Connection._send

    def interrupted(connection, content):
        send(connection, content[:4096])
        if len(content) > 4096:
            os.kill(os.getpid(), signal.SIGKILL)

    Connection._send = interrupted
    return bytes(size)


@pytest.mark.timeout(60)
def test_no_large_result_crosses_the_pipe_where_a_kill_would_hang_the_pool():
    with process_map(die_halfway_through_a_large_send, 1) as run:
        assert list(run([1 << 20])) == [bytes(1 << 20)]


def test_a_dead_worker_is_a_user_error():
    with pytest.raises(UserError, match="process died"), process_map(os._exit, 2) as run:
        list(run([1]))
