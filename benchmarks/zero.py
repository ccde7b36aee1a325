"""Each rank's memory at each ZeRO stage, beside what ZeRO predicts. Runs on CPU ranks, in bf16, on Linux."""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SHAPE = "--num-layers 12 --hidden-size 192 --num-attention-heads 4 --vocab-size 512"
COMMON = "--arch llama --bf16 --cpu --seq-length 4 --micro-batch-size 1 --train-iters 2"
# Flags, and the bytes of each parameter that every rank holds whole. The rest of the 18 are shared out.
ROWS = {
    "native, stage 0": ("--zero-stage 0", 18),
    "native, stage 1": ("--zero-stage 1", 6),
    "DeepSpeed, stage 1": ("--zero-stage 1 --deepspeed", 6),
    "DeepSpeed, stage 2": ("--zero-stage 2", 2),
    "DeepSpeed, stage 3": ("--zero-stage 3", 0),
}
BYTES = 2 + 4 + 12  # Weights in bf16; gradients, masters and two moments in fp32.


def run(shape: str = SHAPE, ranks: int = 4) -> str:
    # With a fixed threshold, malloc returns each freed tensor to the system, so resident size follows the tensors.
    variables = {"MALLOC_MMAP_THRESHOLD_": "16384", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-P", __file__, shape, str(ranks)]
    variables |= {"DS_ACCELERATOR": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = ["| Back end | ZeRO predicts, MB | Held, MB | Peak, MB |", "|---|--:|--:|--:|"]
    for (name, (_, whole)), line in zip(ROWS.items(), output.splitlines(), strict=True):
        count, held, peak = json.loads(line)
        predicted = count * (whole + (BYTES - whole) / ranks)
        lines.append(f"| {name} | {predicted / 1e6:.1f} | {held / 1e6:.1f} | {peak / 1e6:.0f} |")
    return "\n".join([*lines, "", f"The largest of {ranks} replicas of {count:,} parameters."])


def _measure_all(shape: str, ranks: int) -> None:
    """Forks fresh ranks for each row from this process, which has imported everything."""
    import deepspeed.runtime.engine  # noqa: F401
    import torch._dynamo
    import torch.multiprocessing

    for flags, _ in ROWS.values():
        with tempfile.TemporaryDirectory() as folder:
            words = f"{shape} {COMMON} {flags} --dp {ranks} --global-batch-size {ranks}".split()
            torch.multiprocessing.start_processes(_measure, (words, folder), ranks, start_method="fork")


def _measure(rank: int, words: list[str], folder: str) -> None:
    import numpy as np
    import torch
    import torch.distributed as dist

    from megalm.cli.parser import parse
    from megalm.data.example import Example
    from megalm.distributed.host import host_all_reduce
    from megalm.models.spec import parameter_count
    from megalm.tasks.pretrain.config import PretrainSettings
    from megalm.tasks.pretrain.data import outline
    from megalm.training.loader import Loader
    from megalm.training.model import Model
    from megalm.training.objective import NextToken
    from megalm.training.start import find_start
    from megalm.training.step import train_step
    from megalm.training.trainer import mesh_for

    settings = parse(PretrainSettings, words, "pretrain", "")
    run = outline(settings, find_start(settings), None)
    world, length = run.layout.world, run.seq_length
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", world), rank=rank, world_size=world)
    mesh, objective, tokens = mesh_for(run, torch.device("cpu")), NextToken(length), np.arange(length)
    example = Example(tokens, tokens, np.ones(length, np.float32), tokens, np.array([0, length]), np.array([0]))
    gc.freeze()  # What exists by now is left out of the search for tensors.
    before, held = _status("RssAnon"), []
    model = Model(run.config, run.settings, mesh)
    model.initialise()
    update = model.backend.step

    def measured_update(lr: float, loss_scale: float) -> torch.Tensor:
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor) and not item.is_meta]
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        held.append(sum({(s := tensor.untyped_storage()).data_ptr(): s.nbytes() for tensor in tensors}.values()))
        del tensors
        return update(lr, loss_scale)

    model.backend.step = measured_update
    load = Loader(model, objective, lambda indices: [example] * len(indices)).load(range(world))
    for step in (1, 2):
        train_step(model, objective, load.batches, load.totals, step, 1e-3)
    peak = _status("VmHWM") - _status("RssFile") - before
    largest = host_all_reduce([parameter_count(run.config), max(held), peak], mesh.host, largest=True)
    if rank == 0:
        print(json.dumps([int(number) for number in largest]), flush=True)
    with model.backend.gathered():
        dist.barrier()


def _status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


if __name__ == "__main__":
    if sys.argv[1:]:
        _measure_all(sys.argv[1], int(sys.argv[2]))
    else:
        print(run())
