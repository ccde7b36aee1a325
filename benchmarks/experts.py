"""Whole steps of sparse models, beside transformers and beside a dense model with the same active FLOPs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from benchmarks.compare import Side, race, speedup, table
from benchmarks.workloads import LLAMA, LLAMA_1B, Workload, megalm_model, megalm_steps, saved, transformers_steps

BALANCING = "--moe-aux-loss-coeff 0.01"  # Only megalm computes the balance loss.
# transformers' `batched_mm` copies an expert's matrices for each token, which takes more memory than there is.
IMPLEMENTATIONS = ("grouped_mm", "eager")
SMALL = "--arch mixtral --num-layers 2 --hidden-size 256 --num-experts 64 --moe-router-topk 8 --vocab-size 256"


def sparse(dense: Workload, experts: int, top_k: int) -> Workload:
    """The dense model with its MLPs cut into k experts."""
    width = dense.sizes["intermediate_size"] // top_k
    sizes = dense.sizes | dict(num_local_experts=experts, num_experts_per_tok=top_k, intermediate_size=width)
    return replace(dense, name=f"{experts} experts, top {top_k}", family="mixtral", sizes=sizes)


def rows_for(dense: Workload, workload: Workload, repeats: int) -> Iterator[Sequence[object]]:
    with saved(dense) as dense_folder, saved(workload) as folder:
        ours, *_ = sides = [
            Side("megalm", megalm_steps, (workload, folder, BALANCING)),
            Side("megalm, dense", megalm_steps, (dense, dense_folder), compared=False),
            *(
                Side(f"transformers {how}", transformers_steps, (workload, folder, "eager", how))
                for how in IMPLEMENTATIONS
            ),
        ]
        if torch.cuda.is_available():  # One GPU cannot hold them all, so they cannot take turns.
            for side in sides:
                race([side], repeats, warm_ups=2)
                if side.compared and abs(side.first / ours.first - 1) > 1e-2:
                    raise RuntimeError(f"{side.name} computes another loss than megalm")
        else:
            race(sides, repeats, 1e-5)
    for side in sides:
        rate = workload.batch * workload.length / side.median
        against = "" if side is ours else speedup(ours, side)
        yield [workload.name, side.name, f"{rate:,.0f}", f"{side.peak_bytes / 1e6:,.0f}", against]


def expert_bytes(ep: int) -> Iterator[float]:
    """The experts' weights, gradients and optimizer state on one rank."""
    _, model = megalm_model(f"{SMALL} --seq-length 16 --train-iters 1 --ep {ep} --zero-stage 0")
    state = sum(shard.view.nbytes for shard in model.backend.shards() if ".experts." in shard.name)
    grads = (model.backend.main_grad(name) for name, spec in model.specs.items() if spec.param.expert)
    yield state + sum(grad.buffer.nbytes for grad in grads if grad)


def run(repeats: int = 5) -> str:
    on_gpu = torch.cuda.is_available()
    # Four of the 1B model's layers have 1.6 billion parameters in 64 experts.
    dense = replace(LLAMA_1B, sizes=LLAMA_1B.sizes | dict(num_hidden_layers=4)) if on_gpu else LLAMA
    rows = [row for shape in ((8, 2), (64, 8)) for row in rows_for(dense, sparse(dense, *shape), repeats)]
    sizes = [ep for ep in (1, 2, 4) if not on_gpu or ep <= torch.cuda.device_count()]
    held = [race([Side("megalm", expert_bytes, (ep,), ranks=ep)], repeats=0)[0].first for ep in sizes]
    memory = table(["EP", *map(str, sizes)], [["Experts' MB on a rank", *(f"{size / 1e6:,.1f}" for size in held)]])
    return table(["Model", "Trainer", "Tokens/s", "Peak MB", "megalm's speed"], rows) + "\n\n" + memory


if __name__ == "__main__":
    print(run())
