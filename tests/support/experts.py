"""Oracles for sparse models: transformers' layers, with the balancing written out over whole examples."""

import copy

import torch
import torch.nn.functional as F
import transformers

from megalm.distributed.sharding import WEIGHT
from support.oracle import adamw_for, canonical, loss_of
from support.training import Result, assemble, build_model, on_ranks, pieces_here, run_of

# Sigmoid scores, an expert bias, a shared expert and a dense first layer, as DeepSeek-V3 has them.
DEEPSEEK_LIKE = (
    "--arch qwen3 --vocab-size 211 --num-layers 3 --hidden-size 40 --num-attention-heads 8 --num-query-groups 2 "
    "--kv-channels 6 --ffn-hidden-size 53 --init-method-std 0.1 --num-experts 8 --moe-router-topk 3 "
    "--moe-ffn-hidden-size 9 --moe-layer-freq [0]+[1]*2 --moe-shared-expert-intermediate-size 9 "
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05 "
    "--moe-router-topk-scaling-factor 2.5 "
)


def _first_pieces(run):
    return pieces_here(build_model(run))


def deepseek_like():
    """transformers' dots1, which is Qwen3's attention with DeepSeek's experts, with megalm's initial weights."""
    config = transformers.Dots1Config(
        **dict(vocab_size=211, num_hidden_layers=3, hidden_size=40, num_attention_heads=8, num_key_value_heads=2),
        **dict(head_dim=6, intermediate_size=53, n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=9),
        **dict(first_k_dense_replace=1, n_shared_experts=1, norm_topk_prob=True, routed_scaling_factor=2.5),
        **dict(n_group=1, topk_group=1, rms_norm_eps=1e-6, sliding_window=None),
    )
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    ours = assemble(on_ranks(run_of(DEEPSEEK_LIKE), _first_pieces))[WEIGHT]
    # Numbering every element shows where `canonical` puts it.
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.arange(sum(sizes), dtype=torch.float32)
    torch.nn.utils.vector_to_parameters(flat, model.parameters())
    for name, places in canonical(model).items():
        flat[places.long()] = ours[name]
    return model


def balanced_steps(model, examples, balance=0.0, per_sequence=False, z=0.0, bias_rate=None, exact=1000, size=8):
    """The oracle for `run_steps` on a sparse model. Also returns each step's balance loss and loads."""
    model = copy.deepcopy(model)
    optimizer, result, logged = adamw_for(model), Result([], [], {}, {}), []
    gates = {n: layer.mlp.gate for n, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")}
    seen, previous = {number: [] for number in gates}, {}
    for number, gate in gates.items():
        gate.register_forward_hook(lambda _, __, out, number=number: seen[number].append((out[0], out[2])))
    for start in range(0, len(examples), size):
        total = loss = loss_of(model, examples[start : start + size])
        counts, balances = {}, []
        for number, calls in seen.items():
            logits, picks = (list(part) for part in zip(*calls, strict=True))
            calls.clear()
            experts, tokens = logits[0].shape[1], sum(map(len, logits))
            scores = [F.normalize(x.sigmoid(), p=1) if bias_rate else x.softmax(1) for x in logits]
            each = [torch.bincount(picked.flatten(), minlength=experts) for picked in picks]
            counts[number] = sum(each)
            load, mean = counts[number] / counts[number].sum(), torch.cat(scores).mean(0)
            by_sequence = sum(c / c.sum() @ p.mean(0) * len(p) / tokens for c, p in zip(each, scores, strict=True))
            term = experts * (
                by_sequence if per_sequence else (load if start < exact * size else previous[number]) @ mean
            )
            total = total + balance * term + z * torch.cat(logits).logsumexp(1).square().mean()
            balances.append(experts * (by_sequence if per_sequence else load @ mean).item())
            previous[number] = load
        total.backward()
        result.losses.append(loss.item())
        result.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        result.gradients = result.gradients or canonical(model, lambda parameter: parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        logged.append((sum(balances) / len(balances), counts))
        for number in gates if bias_rate else ():
            gates[number].e_score_correction_bias += bias_rate * (counts[number].float().mean() - counts[number]).sign()
    result.weights = canonical(model)
    for number in gates if bias_rate else ():
        result.weights[f"layers.{number}.mlp.router.expert_bias"] = gates[number].e_score_correction_bias
    return result, logged
