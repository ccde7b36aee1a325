"""Runs a real two-node Slurm cluster on this machine's loopback interface, for testing job scripts.

    eval "$(python tools/slurm_cluster.py start /tmp/cluster)"      # sets SLURM_CONF
    sbatch --nodes 2 job.sbatch
    python tools/slurm_cluster.py stop /tmp/cluster

The cluster keeps its configuration, key, sockets, state and logs in that folder and picks free ports, so several
clusters can run at once.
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
NODES = ("127.0.0.1", "localhost")  # Job scripts use a node's name as its address.
DAEMONS = (*NODES, "slurmctld", "munged")  # In shutdown order.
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
    """Start the cluster, and return the environment variables that point Slurm's commands at it."""
    folder = folder.resolve()
    _prepare(folder, cpus)
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    munge = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
    try:
        # --force lets the socket be in a folder that other users cannot reach.
        _spawn(folder, "munged", "munged", "-F", "--force", *(f"--{key}={folder / at}" for key, at in munge.items()))
        _wait((folder / "munge.socket").exists, f"munged did not start. See {folder}/munged.out.")
        _spawn(folder, "slurmctld", "slurmctld", "-D", "-c", "-f", variables["SLURM_CONF"])
        _wait(
            lambda: "UP" in _output_of(folder, "scontrol", "ping"),
            f"slurmctld did not start. See {folder}/slurmctld.out.",
        )
        for node in NODES:
            _spawn(folder, node, "slurmd", "-D", "-N", node, "-f", variables["SLURM_CONF"])
        _wait(
            lambda: _output_of(folder, "sinfo", "-h", "-N", "-p", "main", "-o", "%t").split() == ["idle"] * len(NODES),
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
    if _daemon_pid(folder, "slurmctld") and (jobs := _output_of(folder, "squeue", "-h", "-o", "%F").split()):
        _output_of(folder, "scancel", *set(jobs))
        with suppress(ClusterError):
            _wait(lambda: not _output_of(folder, "squeue", "-h"), "", seconds=45)
    for name in DAEMONS:
        _stop_daemon(folder, name)


def _prepare(folder: Path, cpus: int) -> None:
    if missing := missing_programs():
        raise ClusterError(f"{', '.join(missing)} not found. On Debian, run tools/slurm_install.sh.")
    if shlex.quote(str(folder)) != str(folder) or "%" in str(folder) or len(str(folder)) > 60:
        raise ClusterError(f"Slurm's sockets need a short, plain path such as /tmp/cluster, not {folder}.")
    if folder.exists() and any(folder.iterdir()):
        if not _is_cluster(folder):
            raise ClusterError(f"{folder} holds other files. Name a new folder.")
        if any(_daemon_pid(folder, name) for name in DAEMONS):
            raise ClusterError(f"the cluster in {folder} is running. Stop it first.")
        shutil.rmtree(folder / "state", ignore_errors=True)
        (folder / "munge.socket").unlink(missing_ok=True)
    for node in NODES:
        (folder / "state" / node).mkdir(parents=True)
    folder.chmod(0o700)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    with ExitStack() as sockets:
        ports = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    # Job ids start at the controller's port number, so values derived from a job id differ between clusters too.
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
    # Fake GPUs, so that jobs can request them. Slurm needs a device file for each.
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


def _daemon_pid(folder: Path, name: str) -> int | None:
    """The daemon's recorded pid, or None if that pid no longer belongs to a process of this cluster."""
    with suppress(OSError, ValueError):
        number = int((folder / f"{name}.process").read_text())
        if f"{folder}/".encode() in Path(f"/proc/{number}/cmdline").read_bytes():
            return number
    return None


def _stop_daemon(folder: Path, name: str) -> None:
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        if number := _daemon_pid(folder, name):
            with suppress(ProcessLookupError, ClusterError):
                os.kill(number, stop_signal)
                _wait(lambda: not _daemon_pid(folder, name), "", seconds=10)


def _output_of(folder: Path, *command: str) -> str:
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
    parser.add_argument("--cpus", type=int, default=64, help="number of CPUs that each node advertises (default: 64)")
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
