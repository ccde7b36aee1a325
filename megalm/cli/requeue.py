"""`megalm requeue`."""

from collections.abc import Sequence

from megalm.errors import UserError
from megalm.launch.slurm.requeue import run_and_requeue

USAGE = """usage: exec megalm requeue COMMAND...

The last line of an sbatch file. On SIGUSR1 (#SBATCH --signal=B:USR1@300) it has the ranks save and stop, and then
requeues the job. It exits with 0 only when the run is finished."""


def main(words: Sequence[str]) -> int:
    if not words:
        raise UserError("give the command that trains, as in `megalm requeue srun megalm pretrain FLAGS`.")
    if words[0] in ("-h", "--help"):
        print(USAGE)
        return 0
    return run_and_requeue(words)
