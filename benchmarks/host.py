"""Training steps of a model so narrow that only the host's time counts, as it does for small layers on a GPU."""

import os

from benchmarks.compare import Side, race, speedup, table
from benchmarks.workloads import NARROW, megalm_steps, saved, transformers_steps


def run(repeats: int = 60) -> str:
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    with saved(NARROW) as folder:
        ours = Side("megalm", megalm_steps, (NARROW, folder))
        theirs = Side("transformers eager", transformers_steps, (NARROW, folder))
        race([ours, theirs], repeats, 1e-5, warm_ups=3)
    layers = NARROW.sizes["num_hidden_layers"]
    rows = [
        [side.name, f"{1e3 * side.median / layers:.2f}", "" if side is ours else speedup(ours, side)]
        for side in (ours, theirs)
    ]
    return table(["Trainer", "ms for each layer and step", "megalm's speed"], rows)


if __name__ == "__main__":
    print(run())
