import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.config.data import ReadFlags
from megalm.data.cache import Cache
from megalm.data.rows.dataset import cached_rows, hold_out, in_epochs
from megalm.data.rows.encode import Encoded, Reading, encode_rows, find_inputs
from megalm.errors import UserError
from support.finetuning import write_rows


class Numbers:
    dtypes = {"tokens": "<i4", "half": "<f4"}  # noqa: RUF012

    def __init__(self, key=1):
        self.key, self.calls = key, []

    def encode(self, fields):
        self.calls.append(fields["n"])
        return Encoded({"tokens": np.arange(fields["n"] % 5), "half": np.array([fields["n"] / 2])})


def encoded(path, encoder, tokenizer="", cache=None):
    reading = Reading(ReadFlags(), {}, Cache(cache or path.parent / "cache", True), tokenizer)
    return encode_rows(find_inputs([str(path)], reading.flags), encoder, reading)


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.jsonl", [{"n": n} for n in range(1000)])


def test_rows_come_back_in_order_and_pickle_as_their_path(path):
    rows = encoded(path, Numbers())
    assert [(row["tokens"].tolist(), *row["half"]) for row in map(rows.__getitem__, range(1000))] == [
        (list(range(n % 5)), n / 2) for n in range(1000)
    ]
    assert len(pickle.dumps(rows)) < 1000 and pickle.loads(pickle.dumps(rows))[999]["half"] == 499.5


def test_the_cache_is_known_by_content_tokenizer_and_settings(path):
    def is_encoded(path, key=1, tokenizer=""):
        encoded(path, encoder := Numbers(key), tokenizer)
        return bool(encoder.calls)

    assert is_encoded(path)
    path = path.rename(path.with_name("moved.jsonl"))
    assert not is_encoded(path)
    assert is_encoded(path, key=2) and is_encoded(path, tokenizer="other")
    before = path.stat()
    path.write_text(path.read_text().replace("999", "998"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_encoded(path)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"\1" + data[1:]])
def test_a_damaged_cache_is_built_again(path, damage):
    file = encoded(path, Numbers()).path
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert encoded(path, Numbers()).path.read_bytes() == whole


@pytest.mark.parametrize("value", ["seven", None, [1, [2]], 2**40, 0.5, float("nan")])
def test_a_value_that_its_dtype_cannot_hold_is_refused_with_its_line(value, tmp_path):
    class Values(Numbers):
        def encode(self, fields):
            return Encoded({"tokens": np.array(fields["n"], object if value == [1, [2]] else None), "half": [0.1]})

    path = write_rows(tmp_path / "a.jsonl", [{"n": 1}, {"n": value}])
    with pytest.raises(UserError, match=r"a.jsonl, line 2: the example's 'tokens' is .*, which int32 cannot hold"):
        encoded(path, Values())


def test_one_of_many_builds(path):
    encoder = Numbers()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: encoded(path, encoder).digest, range(4)))) == 1
    assert len(encoder.calls) == 1000


def test_a_waiter_takes_over_from_a_builder_that_is_killed(tmp_path):
    program = (
        "import pathlib, sys; from megalm.data.rows.dataset import cached_rows; "
        "cached_rows(pathlib.Path(sys.argv[1]), {'tokens': '<i4'}, lambda _: (print(flush=True), input()))"
    )
    pipes = dict(
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen([sys.executable, "-c", program, tmp_path / "r"], **pipes) as builder,
    ):
        assert builder.stdout.readline()
        waiter = pool.submit(cached_rows, tmp_path / "r", {"tokens": "<i4"}, lambda _: [{"tokens": [7]}])
        with pytest.raises(TimeoutError):
            waiter.result(0.2)
        builder.send_signal(signal.SIGKILL)
        assert waiter.result(30)[0]["tokens"].tolist() == [7]


def test_a_pipe_is_never_taken_for_an_earlier_one(tmp_path):
    for number in (2, 4):
        reading, writing = os.pipe()
        with open(writing, "w") as pipe:
            pipe.write(json.dumps({"n": number}))
        assert encoded(f"/dev/fd/{reading}", Numbers(), cache=tmp_path)[0]["half"] == number / 2
        os.close(reading)


def test_the_held_out_share_is_apart_from_the_rest(path):
    train, held = (
        [2 * row["half"][0] for row in part.read(range(len(part)))] for part in hold_out(encoded(path, Numbers()), 0.07)
    )
    assert len(held) == 70 and sorted(train + held) == list(range(1000)) and max(held) > 500


@settings(max_examples=25)
@given(st.integers(20, 6000), st.integers(0, 99))
def test_each_epoch_is_a_permutation_of_its_own(size, seed):
    order = in_epochs(range(2 * size), size, seed)
    assert sorted(order[:size]) == sorted(order[size:]) == list(range(size))
    assert order[:size] != order[size:] and order != in_epochs(range(2 * size), size, seed + 1)
    assert in_epochs([size + 1, 3], size, seed) == [order[size + 1], order[3]]
