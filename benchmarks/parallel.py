"""Two ranks: megalm beside torch's own engines and DeepSpeed, each around transformers' Llama."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import (
    LLAMA,
    LR,
    Workload,
    megalm_steps,
    peer_steps,
    saved,
    transformers_loss,
    transformers_model,
)

WORKLOAD = replace(LLAMA, batch=4)


def _mean_over_ranks(loss: torch.Tensor) -> torch.Tensor:
    loss = loss.detach() / 2
    dist.all_reduce(loss)
    return loss


def dtensor_steps(workload: Workload, folder: str) -> Iterator[float]:
    """torchtitan's plan: vocabulary-parallel embedding, head and loss."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

    model, mesh = transformers_model(folder), dist.init_device_mesh(this_device().type, (2,))
    plan: dict[str, Any] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        **{f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        **{f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")},
    }
    parallelize_module(model, mesh, plan)
    # Fused AdamW takes no mixture of kinds. Clipping is left out, in this peer's favour, for the same reason.
    kinds = [list(group) for _, group in itertools.groupby(sorted(model.parameters(), key=torch.Tensor.dim), type)]
    optimizer = torch.optim.AdamW([{"params": kind} for kind in kinds], lr=LR, fused=True)
    for step in itertools.count():
        rows = torch.from_numpy(workload.rows(step)).to(this_device())
        with loss_parallel():
            loss: Any = F.cross_entropy(model(input_ids=rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield float(loss.detach().full_tensor())


def fsdp_steps(workload: Workload, folder: str) -> Iterator[float]:
    from torch.distributed.fsdp import fully_shard

    model, mesh = transformers_model(folder), dist.init_device_mesh(this_device().type, (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    def backward(rows: torch.Tensor) -> torch.Tensor:
        loss = transformers_loss(model, rows.chunk(2)[dist.get_rank()])
        loss.backward()
        return _mean_over_ranks(loss)

    return peer_steps(workload, model, backward)


def deepspeed_steps(workload: Workload, folder: str) -> Iterator[float]:
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # Skips minutes of compiling; megalm's own use of DeepSpeed does the same.
    model = transformers_model(folder)
    settings = {
        "train_micro_batch_size_per_gpu": workload.batch // 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 2**24},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings, dist_init_required=False)
    for step in itertools.count():
        loss = transformers_loss(
            engine, torch.from_numpy(workload.rows(step)).to(this_device()).chunk(2)[dist.get_rank()]
        )
        engine.backward(loss)
        engine.step()
        yield float(_mean_over_ranks(loss))


class Half(torch.nn.Module):
    def __init__(self, model: Any, first: bool) -> None:
        super().__init__()
        self.body, self.head, middle = model.model, None if first else model.lm_head, len(model.model.layers) // 2
        self.body.layers = self.body.layers[:middle] if first else self.body.layers[middle:]
        setattr(self.body, "norm" if first else "embed_tokens", torch.nn.Identity())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.body(inputs_embeds=self.body.embed_tokens(inputs)).last_hidden_state
        return self.head(hidden) if self.head else hidden


def pipelining_steps(workload: Workload, folder: str) -> Iterator[float]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    first = dist.get_rank() == 0
    half = Half(transformers_model(folder), first)
    stage = PipelineStage(half, dist.get_rank(), 2, this_device())
    schedule = Schedule1F1B(stage, workload.batch, lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()))

    def backward(rows: torch.Tensor) -> float:
        losses: list[torch.Tensor] = []
        if first:
            schedule.step(rows[:, :-1].contiguous())
        else:
            schedule.step(target=rows[:, 1:].contiguous(), losses=losses, return_outputs=False)
        return sum(float(loss.detach()) for loss in losses) / workload.batch

    return peer_steps(workload, half, backward)


# Each peer, and megalm's layouts of the same kind.
RACES = (
    ({"DTensor tensor parallelism": dtensor_steps}, ("--tp 2",)),
    (
        {"FSDP2": fsdp_steps, "DeepSpeed ZeRO-2": deepspeed_steps},
        ("--dp 2", "--dp 2 --zero-stage 2", "--dp 2 --zero-stage 3"),
    ),
    ({"pipelining 1F1B, layers 2+2": pipelining_steps}, ("--pp 2",)),
)


def run(workload: Workload = WORKLOAD, repeats: int = 3) -> str:
    rows, tokens = [], workload.batch * workload.length
    with saved(workload) as folder:
        for engines, layouts in RACES:
            peers = [Side(name, work, (workload, folder), 2) for name, work in engines.items()]
            ours = [Side(f"megalm `{flags}`", megalm_steps, (workload, folder, flags), 2) for flags in layouts]
            race([*ours, *peers], repeats, 1e-2 if torch.cuda.is_available() else 1e-5)
            rows += [
                [
                    side.name,
                    f"{tokens / side.median:,.0f}",
                    peer.name,
                    f"{tokens / peer.median:,.0f}",
                    speedup(side, peer),
                ]
                for side, peer in itertools.product(ours, peers)
            ]
    return table(["megalm", "Tokens/s", "Peer", "Tokens/s", "megalm's speed"], rows)


if __name__ == "__main__":
    print(run())
