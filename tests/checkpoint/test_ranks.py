import resource
import signal

import pytest
import torch
import torch.distributed as dist

from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import newest_intact, verify_checksums
from megalm.distributed.mesh import Group
from megalm.errors import UserError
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
    window,
)
from support.ranks import run_ranks

CONFIG = small_config(tied=True)


def everyone():
    return Group(tuple(range(dist.get_world_size())), dist.get_rank(), dist.group.WORLD)


def refusal(call):
    with pytest.raises(UserError) as caught:
        call()
    return str(caught.value)


def train(folder, tp, dp):
    host = everyone()
    checkpointer, before = (
        open_checkpointer(folder, host, keep_last=2),
        dist.group.WORLD._get_sequence_number_for_group(),
    )
    for step in (1, 2, 3):
        checkpointer.save(
            step, rank_shards(CONFIG, tp, dp, host.rank, tensors_of(CONFIG, step)), CONFIG, STATE, {"a": b"b"}
        )
        for _ in range(5):
            dist.all_reduce(torch.ones(3))
    checkpointer.close()
    return dist.group.WORLD._get_sequence_number_for_group() - before


def resume(folder, tp, dp):
    host = everyone()
    source, notices = newest_intact(folder, host, repair=True)
    verify_checksums(source, host)
    shards, tensors = rank_shards(CONFIG, tp, dp, host.rank), tensors_of(CONFIG, source.step)
    source.read_into(shards)
    assert all(torch.equal(shard.view, window(tensors, shard)) for shard in shards)
    return source.step, notices


def test_ranks_save_beside_training_and_fall_back_together(tmp_path):
    assert run_ranks(4, train, tmp_path, 2, 2) == [15] * 4, "a save used the training group"
    assert names_in(tmp_path) == ["step-00000002", "step-00000003"]
    assert run_ranks(4, resume, tmp_path, 4, 1) == [(3, [])] * 4
    flip(tmp_path / "step-00000003" / "rank-00002.safetensors", -5)
    first, *others = run_ranks(3, resume, tmp_path, 1, 3)
    assert others == [first] * 2
    assert first[0] == 2
    assert "rank-00002.safetensors is damaged" in first[1][0]
    assert names_in(tmp_path) == ["step-00000002", "step-00000003.damaged"]


def save_with_one_bad_rank(folder, fault):
    host = everyone()
    checkpointer = open_checkpointer(
        folder / "local" if fault == "unshared" and host.rank else folder / "run", host, keep_last=1
    )
    shards, limits = rank_shards(CONFIG, 2, 1, host.rank, tensors_of(CONFIG)), resource.getrlimit(resource.RLIMIT_FSIZE)
    if host.rank == 1 and fault == "disk":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    if host.rank == 1 and fault == "nan":
        shards[0].view[0, 0] = torch.nan
    checkpointer.save(2, shards, CONFIG, STATE, {})
    message = refusal(checkpointer.close)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return message


@pytest.mark.parametrize(
    ("fault", "words"), [("disk", "too large"), ("nan", "finite"), ("unshared", "all nodes share")]
)
def test_one_rank_s_failure_is_every_rank_s(tmp_path, fault, words):
    save_steps(tmp_path / "run", [1], CONFIG)
    first, second = run_ranks(2, save_with_one_bad_rank, tmp_path, fault)
    assert first == second
    assert words in first
    assert names_in(tmp_path / "run") == ["step-00000001"]
    assert holds(open_model(str(tmp_path / "run")), tensors_of(CONFIG, 1))


def save_from_the_first_replica(folder):
    host = everyone()
    checkpointer = open_checkpointer(folder, host)
    checkpointer.save(1, [] if host.rank else rank_shards(CONFIG, 1, 1, 0, tensors_of(CONFIG)), CONFIG, STATE, {})
    checkpointer.close()


def test_a_rank_may_own_nothing(tmp_path):
    run_ranks(2, save_from_the_first_replica, tmp_path)
    assert names_in(tmp_path / "step-00000001") == ["index.json", "rank-00000.safetensors"]
    assert holds(open_model(str(tmp_path)), tensors_of(CONFIG))


def second_job(folder):
    return refusal(lambda: open_checkpointer(folder, everyone()))


def test_a_second_job_is_refused_on_all_its_ranks(tmp_path):
    checkpointer = open_checkpointer(tmp_path)
    first, second = run_ranks(2, second_job, tmp_path)
    checkpointer.close()
    assert first == second
    assert "is writing checkpoints" in first
