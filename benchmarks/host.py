"""Training steps of models so narrow that only the host's time counts, as it does for small layers on a GPU."""

import os
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.compare import Side, race, speedup, table
from benchmarks.release import COMMIT, import_from, megalm_steps_in, unpacked_release
from benchmarks.workloads import NARROW, Workload, llama_sizes, megalm_steps, saved, transformers_steps

LAYERS = NARROW.sizes["num_hidden_layers"]
EIGHT_HEADS = replace(NARROW, sizes=llama_sizes(LAYERS, 64, 176, 8, 8, 256))
STUBBED = {"TP 1": (NARROW, 1), "TP 8 with SP": (EIGHT_HEADS, 8)}


def stubbed_steps(checkout: str | None, workload: Workload, folder: str, tp: int) -> Iterator[float]:
    """Steps of TP rank 0 with the Triton kernels, where neither a kernel nor a collective does anything."""
    import_from(checkout)
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=tp)
    new_group = dist.new_group
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        mock.patch("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None),
        mock.patch("megalm_kernels.choice.run_probe", lambda *_: []),
        mock.patch("torch.distributed.new_group", lambda ranks, **_: new_group(ranks)),
    ):
        layout = f"--tp {tp} --sequence-parallel" if tp > 1 else ""
        yield from megalm_steps_in(None, workload, folder, f"--kernels triton --dp 1 {layout}")


def _per_layer(side: Side) -> str:
    return f"{1e3 * side.median / LAYERS:.2f}"


def run(repeats: int = 60) -> str:
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    with saved(NARROW) as folder:
        ours = Side("megalm", megalm_steps, (NARROW, folder))
        theirs = Side("transformers eager", transformers_steps, (NARROW, folder))
        race([ours, theirs], repeats, 1e-5, warm_ups=3)
    rows = [["torch", _per_layer(ours), theirs.name, _per_layer(theirs), speedup(ours, theirs)]]
    with unpacked_release() as release:
        for name, (workload, tp) in STUBBED.items():
            with saved(workload) as folder:
                ours = Side("megalm", stubbed_steps, (None, workload, folder, tp))
                theirs = Side(f"megalm at {COMMIT}", stubbed_steps, (release, workload, folder, tp))
                race([ours, theirs], repeats, None, warm_ups=3)
            rows.append(
                [f"Triton, stubbed; {name}", _per_layer(ours), theirs.name, _per_layer(theirs), speedup(ours, theirs)]
            )
    return table(["Kernels", "ms for each layer and step", "Baseline", "Its ms", "megalm's speedup"], rows)


if __name__ == "__main__":
    print(run())
