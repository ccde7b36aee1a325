import os
import platform
import subprocess
import sys

import pytest

from megalm.launch.cpu import NO_TCACHE, start_up_variables

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")

CHURN = """
import resource, sys
from megalm.launch import cpu
exec(sys.argv[1])
for round in range(8):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * (int(megabytes) << 20) for megabytes in sys.argv[3:]]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def faults(tuning, *megabytes):
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    return int(subprocess.check_output([sys.executable, "-c", CHURN, tuning, "--cpu", *megabytes], env=environment))


@pytest.mark.parametrize(
    ("tuning", "megabytes"),
    [
        ("cpu.keep_freed_memory()", ["8"] * 5),
        ("cpu.restart_if_on_cpu(); cpu.keep_freed_memory()", ["40", "8"]),
    ],
)
def test_large_temporaries_reuse_their_pages(tuning, megabytes):
    assert faults(tuning, *megabytes) < 10 < faults("pass", *megabytes)


@pytest.mark.parametrize(
    ("user_variables", "expected"),
    [
        ({"GLIBC_TUNABLES": "glibc.rtld.nns=8"}, {"GLIBC_TUNABLES": f"glibc.rtld.nns=8:{NO_TCACHE}"}),
        ({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}, {}),
        ({"MALLOC_TRIM_THRESHOLD_": "0"}, {}),
    ],
)
def test_the_users_own_tuning_is_kept(monkeypatch, user_variables, expected):
    monkeypatch.setattr(os, "environ", user_variables)
    assert start_up_variables() == expected
