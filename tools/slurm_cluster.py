"""A real Slurm of two nodes on this machine's loopback, for trying job scripts.

    eval "$(python tools/slurm_cluster.py start /tmp/cluster)"      # sets SLURM_CONF
    sbatch --nodes 2 job.sbatch
    python tools/slurm_cluster.py stop /tmp/cluster

Its settings, key, sockets, state and logs are in that folder, and its ports are free ones, so several can coexist.
"""

import argparse
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
NODES = ("127.0.0.1", "localhost")  # Job scripts take a node's name for its address.
DAEMONS = (*NODES, "slurmctld", "munged")  # In the order in which they stop.
MARK = "# Written by slurm_cluster.py"

SETTINGS = """{mark}
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/state/%n
SlurmctldPidFile={folder}/state/slurmctld.pid
SlurmdPidFile={folder}/state/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MinJobAge=3600
FirstJobId={ports[0]}
GresTypes=gpu
NodeName={nodes[0]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} {resources}
NodeName={nodes[1]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} {resources}
PartitionName=main Nodes=ALL Default=YES
PartitionName=grace Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class ClusterError(Exception):
    pass


def missing_programs() -> list[str]:
    return [name for name in PROGRAMS if not shutil.which(name, path=PATH)]


def start(folder: Path, cpus: int = 64) -> dict[str, str]:
    """Returns the variables with which Slurm's commands find this cluster. The nodes only claim to have `cpus`."""
    folder = folder.resolve()
    _prepare(folder, cpus)
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    munge = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
    try:
        # --force lets the socket be in a folder that other users cannot reach.
        _spawn(folder, "munged", "munged", "-F", "--force", *(f"--{key}={folder / at}" for key, at in munge.items()))
        _wait((folder / "munge.socket").exists, f"munged did not start. See {folder}/munged.out.")
        _spawn(folder, "slurmctld", "slurmctld", "-D", "-c", "-f", variables["SLURM_CONF"])
        _wait(lambda: "UP" in _ask(folder, "scontrol", "ping"), f"slurmctld did not start. See {folder}/slurmctld.out.")
        for node in NODES:
            _spawn(folder, node, "slurmd", "-D", "-N", node, "-f", variables["SLURM_CONF"])
        _wait(
            lambda: _ask(folder, "sinfo", "-h", "-N", "-p", "main", "-o", "%t").split() == ["idle"] * len(NODES),
            f"the nodes did not come up. See the logs in {folder}.",
        )
    except BaseException:
        stop(folder)
        raise
    return variables


def stop(folder: Path) -> None:
    """Cancels the cluster's jobs and ends its daemons. The logs stay."""
    folder = folder.resolve()
    if not _is_cluster(folder):
        raise ClusterError(f"{folder} holds no cluster.")
    if _process(folder, "slurmctld") and (jobs := _ask(folder, "squeue", "-h", "-o", "%F").split()):
        _ask(folder, "scancel", *set(jobs))
        with suppress(ClusterError):
            _wait(lambda: not _ask(folder, "squeue", "-h"), "", seconds=45)
    for name in DAEMONS:
        _end(folder, name)


def _prepare(folder: Path, cpus: int) -> None:
    if missing := missing_programs():
        raise ClusterError(f"{', '.join(missing)} not found. On Debian, run tools/slurm_install.sh.")
    if shlex.quote(str(folder)) != str(folder) or "%" in str(folder) or len(str(folder)) > 60:
        raise ClusterError(f"Slurm's sockets need a short, plain path such as /tmp/cluster, not {folder}.")
    if folder.exists() and any(folder.iterdir()):
        if not _is_cluster(folder):
            raise ClusterError(f"{folder} holds other files. Name a new folder.")
        if any(_process(folder, name) for name in DAEMONS):
            raise ClusterError(f"the cluster in {folder} is running. Stop it first.")
        shutil.rmtree(folder / "state", ignore_errors=True)
        (folder / "munge.socket").unlink(missing_ok=True)
    for node in NODES:
        (folder / "state" / node).mkdir(parents=True)
    folder.chmod(0o700)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    # Job numbers start at the port's, so that what jobs derive from them differs between clusters too.
    (folder / "slurm.conf").write_text(
        SETTINGS.format(
            mark=MARK,
            host=socket.gethostname().split(".")[0],
            user=getpass.getuser(),
            folder=folder,
            nodes=NODES,
            ports=ports,
            resources=f"CPUs={cpus} RealMemory=2000000 Gres=gpu:8",
        )
    )
    # Stand-ins, so that a job may ask for GPUs. Slurm wants a file for each.
    for number in range(8):
        (folder / "state" / f"gpu{number}").symlink_to(os.devnull)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/state/gpu[0-7]\n")


def _is_cluster(folder: Path) -> bool:
    return (folder / "slurm.conf").is_file() and (folder / "slurm.conf").read_text().startswith(MARK)


def _environment(folder: Path) -> dict[str, str]:
    return {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}


def _spawn(folder: Path, name: str, *command: str) -> None:
    with (folder / f"{name}.out").open("w") as log:
        started = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=_environment(folder), start_new_session=True
        )
    (folder / f"{name}.process").write_text(str(started.pid))


def _process(folder: Path, name: str) -> int | None:
    """The daemon's process, if that number is still this cluster's."""
    with suppress(OSError, ValueError):
        number = int((folder / f"{name}.process").read_text())
        if f"{folder}/".encode() in Path(f"/proc/{number}/cmdline").read_bytes():
            return number
    return None


def _end(folder: Path, name: str) -> None:
    for ending in (signal.SIGTERM, signal.SIGKILL):
        if number := _process(folder, name):
            with suppress(ProcessLookupError, ClusterError):
                os.kill(number, ending)
                _wait(lambda: not _process(folder, name), "", seconds=10)


def _ask(folder: Path, *command: str) -> str:
    return subprocess.run(command, env=_environment(folder), capture_output=True, text=True, check=False).stdout


def _wait(ready: Callable[[], bool], problem: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            raise ClusterError(problem)
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("start", "stop"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpus", type=int, default=64, help="that each node claims to have (default: 64)")
    flags = parser.parse_args()
    try:
        if flags.action == "stop":
            stop(flags.folder)
            return
        for name, value in start(flags.folder, flags.cpus).items():
            print(f"export {name}={shlex.quote(value)}")
    except (ClusterError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
