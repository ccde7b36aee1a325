"""A whole PPO update, beside the same algorithm written plainly on transformers, with padded batches."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import LLAMA, LLAMA_1B, Workload, saved, transformers_model

NEW, EPOCHS, LR = 53, 4, 1e-6
TEMPERATURE, KL_COEF, LAMBDA, CLIP, VALUE_COEF = 0.7, 0.05, 0.95, 0.2, 0.1
PEERS = {"transformers": False, "transformers, with logits_to_keep": True}


def ours(folder: str, prompts: list[list[int]]) -> Iterator[float]:
    """The first update decodes greedily, so that both sides learn from the same tokens."""
    from megalm.cli.parser import parse
    from megalm.launch import cpu
    from megalm.tasks.rl.ppo.config import PpoSettings
    from megalm.tasks.rl.ppo.data import RECIPE
    from megalm.tasks.rl.ppo.task import PPO
    from megalm.training.model import Model, warm_start
    from megalm.training.start import find_start
    from megalm.training.step import read_sums
    from megalm.training.trainer import mesh_for

    device, data, size = this_device(), Path(folder, "rows.jsonl"), len(prompts)
    if device.type == "cpu":  # As the command sets up its ranks.
        cpu.keep_freed_memory()
        torch.set_flush_denormal(True)
    data.write_text("\n".join(json.dumps({"ids": prompt}) for prompt in prompts))
    paths = ["--init-from", folder, "--reward-model", f"{folder}/reward", "--train-data", str(data)]
    flags = f"--token-column ids --global-batch-size {size} --max-new-tokens {NEW} --missing-eos-penalty none"
    flags += " --weight-decay 0 --clip-grad 0 --adam-eps 1e-5" + " --bf16" * (device.type == "cuda")
    run = RECIPE.prepare(parse(PpoSettings, [*paths, "--data-cache-path", folder, *flags.split()], "ppo", ""), None)
    model, task = Model(run.config, run.settings, mesh_for(run, device)), PPO(run, None)
    warm_start(model, find_start(run.settings).source)
    task.setup(model, None)
    for step in itertools.count():
        # No row stops early on either side.
        task.sampling = replace(task.sampling, greedy=step == 0, stop_tokens=())
        taken = task.train_step(range(step * size, (step + 1) * size), range(0), step + 1, LR, 1.0)
        metrics = task.metrics(read_sums([taken.outcome.sums], task, model.mesh)[0])
        yield metrics["loss"]


def theirs(folder: str, prompts: list[list[int]], trimmed: bool) -> Iterator[float]:
    """It too reuses the sampler's log-probabilities. With `trimmed`, only the completions reach the head."""
    import transformers

    device, width = this_device(), max(map(len, prompts))
    policy, reference = transformers_model(folder), transformers_model(folder).eval()
    classifier = transformers.AutoModelForSequenceClassification
    critic, judge = (classifier.from_pretrained(f"{folder}/reward", use_cache=False).to(device) for _ in range(2))
    policy.generation_config.eos_token_id = None
    parameters = [*policy.parameters(), *critic.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=LR, eps=1e-5, weight_decay=0, fused=True)
    queries = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.cat([queries != 0, queries.new_ones((len(prompts), NEW), dtype=torch.bool)], 1).long()
    padded = dict(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    mixed = torch.autocast("cuda", torch.bfloat16, enabled=queries.is_cuda)

    def picked(logits: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        return (logits.float() / TEMPERATURE).log_softmax(2).gather(2, texts[:, width:, None])[..., 0]

    @mixed
    def log_probs(model: Any, texts: torch.Tensor) -> torch.Tensor:
        return picked(model(texts, **padded, logits_to_keep=(NEW + 1) * trimmed).logits[:, -NEW - 1 : -1], texts)

    @mixed
    def outputs(model: Any, texts: torch.Tensor) -> torch.Tensor:
        return model.score(model.base_model(texts, **padded).last_hidden_state)[..., 0].float()

    common = dict(attention_mask=mask[:, :width], max_new_tokens=NEW, use_cache=True, pad_token_id=0)
    options: dict[str, Any] = dict(do_sample=False)
    while True:
        with torch.no_grad(), mixed:
            drawn = policy.generate(queries, **common, **options, output_logits=True, return_dict_in_generate=True)
            texts, old = drawn.sequences, picked(torch.stack(drawn.logits, 1), drawn.sequences)
            rewards, values = -KL_COEF * (old - log_probs(reference, texts)), outputs(critic, texts)[:, -NEW - 1 : -1]
            rewards[:, -1] += outputs(judge, texts)[:, -1]
            advantages, following, carried = torch.empty_like(values), 0.0, 0.0
            for t in reversed(range(NEW)):
                advantages[:, t] = carried = rewards[:, t] + following - values[:, t] + LAMBDA * carried
                following = values[:, t]
            returns = advantages + values
            advantages = (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt()
        losses = []
        for _ in range(EPOCHS):
            ratio, new = (log_probs(policy, texts) - old).exp(), outputs(critic, texts)[:, -NEW - 1 : -1]
            policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
            value_loss = torch.max((new - returns) ** 2, (new.clamp(values - CLIP, values + CLIP) - returns) ** 2)
            loss = policy_loss + VALUE_COEF * value_loss.mean() / 2
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        yield float(torch.stack(losses).mean())
        options = dict(do_sample=True, temperature=TEMPERATURE, top_k=0, top_p=1.0)


def run(workload: Workload | None = None, repeats: int = 2, shortest: int = 32, longest: int = 96) -> str:
    import transformers

    on_gpu, rng = torch.cuda.is_available(), np.random.default_rng(0)
    workload = workload or (replace(LLAMA_1B, batch=16) if on_gpu else replace(LLAMA, batch=6))
    lengths = np.linspace(shortest, longest, workload.batch).round().astype(int)
    prompts = [rng.integers(1, workload.sizes["vocab_size"], length).tolist() for length in lengths]
    with saved(workload) as folder:
        config = transformers.AutoConfig.for_model(workload.family, **workload.sizes, num_labels=1)
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(f"{folder}/reward")
        peers = [Side(name, theirs, (folder, prompts, trimmed)) for name, trimmed in PEERS.items()]
        # In bf16 a random model's likeliest tokens tie, so only fp32 can be asked for the same completions.
        first, *_ = sides = race([Side("megalm", ours, (folder, prompts)), *peers], repeats, None if on_gpu else 1e-3)
    rows = [
        [
            side.name,
            f"{side.first:.6f}",
            f"{side.median:.2f}",
            f"{side.peak_bytes / 1e6:,.0f}",
            "" if side is first else speedup(first, side),
        ]
        for side in sides
    ]
    about = (
        f"{workload.name}: {workload.batch} prompts of {shortest} to {longest} tokens, {NEW} new tokens each, "
        f"{EPOCHS} epochs. Padding wastes {1 - (lengths.mean() + NEW) / (longest + NEW):.0%}."
    )
    return f"{about}\n\n" + table(["PPO", "First loss", "Seconds per update", "Peak MB", "megalm's speed-up"], rows)


if __name__ == "__main__":
    print(run())
