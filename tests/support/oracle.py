"""What transformers and torch.optim compute, one example at a time and under dense masks."""

import copy
import re

import torch
import torch.nn.functional as F

from support.training import Result

NAMES = {
    r"wte|embed_in|embed_tokens": "embedding",
    r"wpe": "positions",
    r"lm_head|embed_out": "head",
    r"ln_f|final_layer_norm": "norm",
    r"^h\b": "layers",
    r"ln_1|input_layernorm": "attention_norm",
    r"ln_2|post_attention_layernorm": "mlp_norm",
    r"attn\.c_proj|attention\.dense|self_attn\.o_proj": "attention.out",
    r"self_attn|attn(?=\.c_attn)": "attention",
    r"c_fc|dense_h_to_4h": "up",
    r"c_proj|dense_4h_to_h": "down",
    r"mlp\.gate\.": "mlp.router.",
    r"shared_experts": "shared",
    r"_proj": "",
}
POST_NORM_NAMES = {
    "post_attention_layernorm": "attention_post_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_post_norm",
}


def canonical(model, pick=lambda parameter: parameter):
    """The parameters, or what `pick` takes from each, under megalm's names."""
    tensors = {}
    has_post_norms = any("post_feedforward" in name for name, _ in model.named_parameters())
    names = POST_NORM_NAMES | NAMES if has_post_norms else NAMES
    for theirs, parameter in model.named_parameters():
        tensor, name = pick(parameter).detach().clone(), re.sub(r"^(transformer|gpt_neox|model)\.", "", theirs)
        tensor = tensor.t() if ".c_" in theirs else tensor
        for pattern, ours in names.items():
            name = re.sub(pattern, ours, name)
        if "c_attn" in name:
            tensors |= {name.replace("c_attn", part): third for part, third in zip("qkv", tensor.chunk(3), strict=True)}
        elif "query_key_value" in name:
            by_head = tensor.unflatten(0, (model.config.num_attention_heads, 3, -1))
            tensors |= {
                name.replace("query_key_value", part): by_head[:, n].flatten(0, 1) for n, part in enumerate("qkv")
            }
        elif ".qkv." in name:
            keys = len(tensor) // (model.config.num_attention_heads // model.config.num_key_value_heads + 2)
            parts = tensor.split([len(tensor) - 2 * keys, keys, keys])
            tensors |= {name.replace("qkv", part): rows for part, rows in zip("qkv", parts, strict=True)}
        elif ".mlp.gate_up." in name:
            tensors |= {
                name.replace("gate_up", p): rows for p, rows in zip(("gate", "up"), tensor.chunk(2), strict=True)
            }
        elif ".experts." in name:
            block, _, stack = name.rpartition(".")
            parts = stack.split("_")
            for number, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    tensors[f"{block}.{number}.{part}.weight"] = matrix
        else:
            tensors[name] = tensor
    return tensors


def dense_mask(example):
    seen = torch.zeros(len(example.tokens), len(example.tokens), dtype=torch.bool)
    for start, end, prefix in zip(example.offsets[:-1], example.offsets[1:], example.prefixes, strict=True):
        seen[start:end, start:end] = torch.ones(end - start, end - start).tril().bool()
        seen[start : start + prefix, start : start + prefix] = True
    return torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]


def logits_of(model, example):
    tokens, positions = (torch.from_numpy(array)[None] for array in (example.tokens, example.positions))
    mask = dense_mask(example).to(model.dtype)
    if window := getattr(
        model.config, "sliding_window", None
    ):  # transformers adds no window to a mask that it is given.
        distances = (torch.arange(tokens.shape[1]) - torch.arange(tokens.shape[1])[:, None]).abs()
        masks = {"full_attention": mask, "sliding_attention": mask.masked_fill(distances >= window, -torch.inf)}
        mask = masks if hasattr(model.config, "layer_types") else masks["sliding_attention"]
        if len(example.prefixes) == 1 and not example.prefixes[0]:
            mask = None
    return model(tokens, attention_mask=mask, position_ids=positions, use_cache=False).logits[0]


def loss_of(model, examples):
    losses = [F.cross_entropy(logits_of(model, e), torch.from_numpy(e.targets), reduction="none") for e in examples]
    weights = torch.cat([torch.from_numpy(example.weights) for example in examples])
    return (torch.cat(losses) * weights).sum() / weights.sum()


def adamw_for(model, lr=1e-2, eps=1e-3, weight_decay=0.1, **options):
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": weight_decay * decays}
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=lr, eps=eps, **options)


def reference_steps(model, examples, size=8, clip=1.0, loss=loss_of, optimizer_for=adamw_for):
    """The oracle for `run_steps` under its common flags."""
    model = copy.deepcopy(model)
    optimizer, result = optimizer_for(model), Result([], [], {}, {})
    for start in range(0, len(examples), size):
        value = loss(model, examples[start : start + size])
        value.backward()
        result.losses.append(value.item())
        result.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        result.gradients = result.gradients or canonical(model, lambda parameter: parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
    result.weights = canonical(model)
    return result
