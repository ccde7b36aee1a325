"""The time from typing `megalm pretrain` to the first step's line in the log, beside the first release."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.compare import ratio_range, table
from benchmarks.release import COMMIT, unpacked_release
from megalm.data.pretraining.indexed import write_index

RUN = (
    "--arch llama --num-layers 4 --hidden-size 64 --num-attention-heads 4 --vocab-size 256 --seq-length 32 "
    "--global-batch-size 8 --train-iters 1 --split 100,0,0 --cpu"
)
LAYOUTS = {"one process": "", "`--tp 2 --pp 2`": "--tp 2 --pp 2"}


def seconds_to_first_step(checkout: str, folder: str, arguments: list[str]) -> float:
    # Both sides keep their bytecode, as an installed program does.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
    environment["PYTHONPATH"] = os.pathsep.join([checkout, f"{checkout}/kernels"])
    command = [sys.executable, "-u", *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        times = [time.perf_counter() - start for line in process.stdout or () if line.startswith("step 1/")]
    if process.returncode:
        raise ChildProcessError(f"megalm in {checkout} exited with status {process.returncode}")
    return times[0]


def run(repeats: int = 5) -> str:
    rows = []
    here = str(Path(__file__).parents[1])
    with unpacked_release() as release, tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(0, 256, 1000, np.int32).tofile(f"{folder}/data.bin")
        write_index(f"{folder}/data.idx", np.int32, [100] * 10)
        for layout, flags in LAYOUTS.items():
            pretrain = ["-m", "megalm", "pretrain", "--data-path", "data", *RUN.split(), *flags.split()]
            sides = ((release, pretrain), (here, pretrain), (here, ["-c", "import torch; print('step 1/1')"]))
            rounds = [[seconds_to_first_step(code, folder, words) for code, words in sides] for _ in range(repeats + 1)]
            before, now, floor = zip(*rounds[1:], strict=True)
            medians = [f"{statistics.median(seconds):.2f}" for seconds in (before, now, floor)]
            rows.append([layout, *medians, ratio_range(before, now)])
    return table(["Layout", f"Seconds at {COMMIT}", "Seconds now", "`import torch` alone", "Speedup"], rows)


if __name__ == "__main__":
    print(run())
