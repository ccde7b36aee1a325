"""Real runs on two nodes that are network namespaces, and the sockets that a rank holds."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from megalm.distributed.environ import LOOPBACK, ON_LOOPBACK
from megalm.launch.network import address_towards, interface_variables, interface_with
from megalm.training.loop import Callback
from support.corpora import write_pair
from support.training import metrics_in, pretrain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's interfaces and sockets")

FLAGS = (
    "--arch llama --num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size 64 --data-path data "
    "--split 100,0,0 --seq-length 8 --global-batch-size 16 --data-cache-path cache --train-iters 3 "
    "--log-interval 1 --cpu "
)
# The process namespace ends every process in it along with the script.
NAMESPACES = shlex.split("unshare --user --map-root-user --net --uts --mount --pid --fork --kill-child --mount-proc")
# As on Debian, each node's own name resolves to 127.0.1.1. Both also have an interface that leads nowhere.
TWO_NODES = """
set -e
mount -t tmpfs none /run
ip netns add node1; ip netns add node2
ip -n node1 link add fabric1 type veth peer name fabric2 netns node2
for n in 1 2; do
    ip -n node$n link add decoy type veth peer name decoy-end
    ip -n node$n address add 10.8.0.$n/24 dev decoy
    ip -n node$n address add 10.9.0.$n/24 dev fabric$n
    for link in lo decoy decoy-end fabric$n; do ip -n node$n link set $link up; done
    printf "127.0.0.1 localhost\\n127.0.1.1 node$n\\n10.9.0.$((3 - n)) node$((3 - n))\\n" > hosts$n
done
for n in 1 2; do
    NODE=$((n - 1)) ip netns exec node$n unshare --uts --mount \\
        sh -ec "hostname node$n; mount --bind hosts$n /etc/hosts; $1" &
    jobs="$jobs $!"
done
for job in $jobs; do wait $job; done
"""
LAUNCHERS = {
    "srun": "SLURM_STEP_NODELIST=node[1-2] SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$NODE {python}",
    "torchrun": "{python} -m torch.distributed.run --nnodes 2 --node-rank $NODE --master-addr node1",
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pair(Path("data"), np.random.default_rng(0).integers(0, 64, (20, 12)).tolist())


def on_two_nodes(command):
    """Runs a shell command on both nodes, with $NODE as 0 or 1 and none of gloo's or NCCL's variables."""
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    words = [*NAMESPACES, "sh", "-c", TWO_NODES, "sh", command]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=200, check=False)


@pytest.fixture
def namespaces(data):
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip")
    probe = on_two_nodes("getent hosts $(hostname)")
    if probe.returncode:
        pytest.skip(f"cannot make network namespaces here: {probe.stderr.strip()}")
    assert probe.stdout.count("127.0.1.1") == 2


@pytest.mark.slow
def test_an_interface_that_the_other_node_cannot_reach_gets_one_line(namespaces):
    start = LAUNCHERS["srun"].format(python=shlex.quote(sys.executable))
    run = on_two_nodes(f"GLOO_SOCKET_IFNAME=lo {start} -m megalm pretrain {FLAGS}")
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert run.stderr.count("cannot connect to another rank at [127.0.0.1]") == 1


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_nodes_whose_names_resolve_to_loopback_train_with_no_variable_set(namespaces, launcher):
    start = LAUNCHERS[launcher].format(python=shlex.quote(sys.executable))
    run = on_two_nodes(f"{start} -m megalm pretrain {FLAGS} --save run --metrics-file two.jsonl")
    assert run.returncode == 0, run.stderr
    assert "DP 2" in run.stdout and "saved step 3" in run.stdout
    alone = pretrain(f"{FLAGS} --metrics-file one.jsonl")
    assert [line["loss"] for line in metrics_in("two.jsonl")] == pytest.approx([one["loss"] for one in alone], abs=1e-5)


def test_the_users_interface_is_kept_and_one_machine_stays_on_loopback(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    assert address_towards("127.0.1.1", 1) is None and interface_variables(None) == ON_LOOPBACK
    assert interface_with("127.0.0.1") == LOOPBACK
    assert interface_variables("127.0.0.9") == {} and "set GLOO_SOCKET_IFNAME" in capsys.readouterr().err
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    assert interface_variables("127.0.0.1") == {} and "GLOO_SOCKET_IFNAME" not in interface_variables(None)


class CountSockets(Callback):
    def on_train_end(self, trainer):
        trainer.checkpointer.wait()
        tables = Path("/proc/self/net").glob("tcp*")
        tcp = {f"socket:[{row.split()[9]}]" for table in tables for row in table.read_text().splitlines()}
        count = sum(link.resolve().name in tcp for link in Path("/proc/self/fd").iterdir())
        Path(f"sockets-{dist.get_world_size()}-{dist.get_rank()}").write_text(str(count))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "--tp 2 --sequence-parallel"])
def test_a_ranks_sockets_do_not_grow_with_the_ranks(data, layout):
    most = {}
    for world in (8, 16):
        replicas = world // (2 if layout else 1)
        pretrain(f"{FLAGS} {layout} --dp {replicas} --save run{world}", callbacks=[CountSockets()], timeout=280)
        most[world] = max(json.loads(path.read_text()) for path in Path().glob(f"sockets-{world}-*"))
    print(f"the most sockets on a rank: {most}")
    assert 0 < most[8] == most[16]
