import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.errors import UserError
from megalm.launch import cpu, devices
from megalm.launch.devices import Devices, choose_device
from megalm.launch.environment import Ranks, first_host, gpus_bound_to_tasks, launcher_ranks, rendezvous_address

SRUN = (
    "SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_JOB_ID=77 "
    "SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=gpu[07-08,11]"
)
PTY = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_PTY_PORT=40001"
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=x"


@pytest.fixture
def environment(monkeypatch):
    return lambda text: monkeypatch.setattr(os, "environ", dict(word.split("=") for word in text.split()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        (TORCHRUN, Ranks(5, 8, 1, 4)),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", None),
        ("RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_SIZE=2", Ranks(2, 4, 0, 2)),
        (SRUN, Ranks(9, 11, 1, 3)),
        (f"{SRUN} WORLD_SIZE=88", Ranks(9, 11, 1, 3)),
        (f"{SRUN} {TORCHRUN}", Ranks(5, 8, 1, 4)),
        (f"{SRUN} RANK=0 WORLD_SIZE=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_TASKS_PER_NODE=8", None),
        (PTY, None),
        (f"{PTY} {TORCHRUN}", Ranks(5, 8, 1, 4)),
        (f"{PTY} SLURM_PROCID=1 SLURM_LOCALID=1", Ranks(1, 2, 1, 2)),
    ],
)
def test_ranks_come_from_the_innermost_launcher(environment, variables, expected):
    environment(variables)
    assert launcher_ranks() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_only_the_shell_of_srun_pty_is_no_launcher(environment):
    """An srun that is typed in that shell passes SLURM_PTY_PORT on to tasks that read a pipe."""
    terminal, other_end = os.openpty()
    with subprocess.Popen(["cat"], stdin=other_end) as shell, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as task:
        found = []
        for pid in (shell.pid, task.pid, os.getpid()):
            environment(f"{PTY} SLURM_GPUS_PER_TASK=1 SLURM_TASK_PID={pid}")
            found.append((launcher_ranks(), gpus_bound_to_tasks()))
        shell.kill()
    os.close(terminal)
    os.close(other_end)
    assert found == [(None, False), (Ranks(0, 2, 0, 2), True), (Ranks(0, 2, 0, 2), True)]


@pytest.mark.parametrize(
    ("variables", "cause"), [("RANK=a WORLD_SIZE=2", "whole number"), ("RANK=2 WORLD_SIZE=2", "fit")]
)
def test_impossible_ranks_are_refused(environment, variables, cause):
    environment(variables)
    with pytest.raises(UserError, match=cause):
        launcher_ranks()


def test_srun_needs_no_address_and_jobs_on_one_node_differ(environment):
    environment(SRUN)
    address, port = rendezvous_address()
    environment(f"{SRUN} SLURM_JOB_ID=78")
    assert address == "gpu07" and rendezvous_address()[1] != port
    environment(f"{SRUN} MASTER_ADDR=head MASTER_PORT=1234")
    assert rendezvous_address() == ("head", 1234)
    environment("RANK=0 WORLD_SIZE=2")
    with pytest.raises(UserError, match="MASTER_ADDR"):
        rendezvous_address()


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.sampled_from(["n", "a-b", "r1x"]), st.integers(0, 90)), min_size=1, max_size=3), st.booleans()
)
def test_first_host(parts, ranges):
    listed = "".join(f"{name}[{n:02}-{n + 3:02},99]" if ranges else f"{name}{n:02}" for name, n in parts)
    assert first_host(f"{listed},other[1,2]") == "".join(f"{name}{n:02}" for name, n in parts)


@pytest.mark.parametrize(
    ("variables", "parent", "expected"),
    [
        ("", "", 4),
        ("OMP_NUM_THREADS=1", "", 1),
        (f"{TORCHRUN} OMP_NUM_THREADS=1", "A=b\0", 4),
        (f"{TORCHRUN} OMP_NUM_THREADS=1", "A=b\0OMP_NUM_THREADS=1\0", 1),
        (f"{TORCHRUN} OMP_NUM_THREADS=3", "", 3),
        ("SLURM_CPUS_PER_TASK=6 SLURM_STEP_NUM_TASKS=8", "", 6),
    ],
)
def test_cores_are_shared_unless_the_user_chose(environment, monkeypatch, variables, parent, expected):
    environment(variables)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 16)
    monkeypatch.setattr(cpu, "read_or_empty", lambda path: parent)
    assert cpu.threads_for(Ranks(5, 8, 1, 4)) == expected


@pytest.mark.parametrize(("quota", "expected"), [("max 100000", 3), ("150000 100000", 2)])
def test_cores_are_physical_and_within_mask_and_quota(monkeypatch, quota, expected):
    files = {f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    monkeypatch.setattr(cpu, "read_or_empty", (files | {"/sys/fs/cgroup/cpu.max": quota}).get)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 4, 5}, raising=False)
    assert cpu.usable_cores() == expected


@pytest.mark.parametrize(
    ("gpus", "asked", "kind", "bf16", "notice"),
    [
        ([], (False, 4, False, None), "cpu", False, None),
        ([], (False, 1, False, "nccl"), "cpu", False, "gloo"),
        ([True], (True, 4, False, None), "cpu", False, None),
        ([True, True], (False, 2, False, "nccl"), "cuda", True, None),
        ([True, False], (False, 2, False, None), "cuda", False, None),
        ([True, False], (False, 1, False, None), "cuda", True, "1 of this machine's 2 GPUs"),
        ([True], (False, 4, True, None), "cpu", False, "demo runs on the CPU"),
    ],
)
def test_device_choice(monkeypatch, gpus, asked, kind, bf16, notice):
    monkeypatch.setattr(devices, "find_gpus", lambda: gpus)
    chosen = choose_device(*asked)
    assert (chosen.kind, chosen.bf16) == (kind, bf16)
    assert [notice in line for line in chosen.notices] == ([True] if notice else [])


def test_too_few_gpus_are_refused_unless_srun_gave_each_task_its_own(environment, monkeypatch):
    monkeypatch.setattr(devices, "find_gpus", lambda: [True])
    with pytest.raises(UserError, match=r"3 ranks.*1 GPU.*--cpu"):
        choose_device(False, 3, False, None)
    with pytest.raises(UserError, match="gloo"):
        choose_device(False, 1, False, "gloo")
    environment(f"{SRUN} SLURM_GPUS_PER_TASK=1")
    assert choose_device(False, 3, False, None) == Devices("cuda", True)


def test_the_probe_counts_what_torch_counts(monkeypatch):
    import torch

    assert devices.torch_has_gpu_support() == bool(torch.version.cuda or torch.version.hip)
    monkeypatch.setattr(devices, "torch_has_gpu_support", lambda: True)
    assert len(devices.find_gpus()) == torch.cuda.device_count()


FAKE_TORCH = """
from types import SimpleNamespace
from torch import version
cuda = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: len(version.capabilities),
    get_device_capability=version.capabilities.__getitem__,
)
"""


@pytest.fixture
def fake_torch(tmp_path, monkeypatch):
    """Puts a stand-in for a GPU build of torch first on the path, here and in subprocesses."""

    def install(cuda, hip, capabilities, source=FAKE_TORCH):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").write_text(source)
        (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}\nhip = {hip!r}\ncapabilities = {capabilities}\n")
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


@pytest.mark.parametrize(
    ("cuda", "hip", "capabilities", "native_bf16"),
    [
        ("12.8", None, [(7, 5), (8, 0), (9, 0)], [False, True, True]),
        ("12.8", None, [], []),
        (None, "6.4", [(7, 0)], [True]),
        (None, None, [(9, 0)], []),  # A CPU build is never probed.
    ],
)
def test_the_probe_finds_each_gpu_and_whether_it_has_bf16(fake_torch, cuda, hip, capabilities, native_bf16):
    fake_torch(cuda, hip, capabilities)
    assert devices.find_gpus() == native_bf16


def test_a_probe_that_fails_names_the_cause(fake_torch):
    fake_torch("12.8", None, [], source="raise OSError('libcuda.so is missing')")
    with pytest.raises(UserError, match=r"libcuda.so is missing.*--cpu"):
        devices.find_gpus()


@pytest.mark.parametrize(
    ("build", "variables", "expected"),
    [
        ({"cuda": "13.0"}, {}, {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "NCCL_GRAPH_REGISTER": "0"}),
        ({"cuda": "13.0"}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, {"NCCL_GRAPH_REGISTER": "0"}),
        ({"cuda": "13.0"}, {"PYTORCH_ALLOC_CONF": "", "NCCL_GRAPH_REGISTER": "1"}, {}),
        ({"hip": "7.0"}, {}, {}),
    ],
)
def test_cudas_allocator_grows_its_segments_unless_the_user_has_tuned_it(monkeypatch, build, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(devices, "_torch_version", lambda: build)
    assert devices.allocator_variables() == expected
