"""LoRA's oracle: PEFT's models with random adapters, and their tensors under megalm's names."""

import copy
import re
import warnings
from types import SimpleNamespace

import pytest
import torch

from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.models.lora import lora_trains
from support.models import tiny_model
from support.oracle import adamw_for, canonical, loss_of
from support.training import Result, run_steps

KINDS = {"lora_A.default.weight": "lora_A", "lora_B.default.weight": "lora_B"}
KINDS |= {"token_adapter.trainable_tokens_delta.default": "token_rows", "modules_to_save.default.weight": "weight"}


def peft_model(family, folder, changes=None, **lora):
    """Its base is saved in folder/base, and its adapters in folder/adapter. No B is zero."""
    peft = pytest.importorskip("peft")
    base = tiny_model(family, folder / "base", **changes or {})
    base.name_or_path = str(folder / "base")
    settings = dict(r=3, lora_alpha=5, target_modules="all-linear", task_type="CAUSAL_LM") | lora
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for parameter in trained(model):
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def canonical_adapters(model, pick=lambda parameter: parameter):
    """What PEFT trains, under megalm's names. A B is split into queries, keys and values as its weight is."""
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            module, suffix = re.fullmatch(rf"base_model\.model\.(.*)\.({'|'.join(KINDS)})", name).groups()
            tensor, kind = pick(parameter).detach().clone(), KINDS[suffix]
            rows = (
                tensor if kind == "lora_B" else torch.zeros(model.get_base_model().get_submodule(module).weight.shape)
            )
            rows = rows.t() if ".c_" in module and kind == "lora_B" else rows
            stand_in = SimpleNamespace(config=model.config, named_parameters=[(f"{module}.weight", rows)].copy)
            parts = {name.removesuffix("weight") + kind: part for name, part in canonical(stand_in).items()}
            found |= parts if kind == "lora_B" else {next(iter(parts)): tensor}
    return found


def peft_steps(model, examples, size=8, clip=1.0, optimizer_for=adamw_for):
    """The oracle for `lora_steps`."""
    model = copy.deepcopy(model)
    optimizer, result = optimizer_for(model), Result([], [], {}, {})
    for start in range(0, len(examples), size):
        loss = loss_of(model, examples[start : start + size])
        loss.backward()
        result.losses.append(loss.item())
        result.norms.append(torch.nn.utils.clip_grad_norm_(trained(model), clip).item())
        result.gradients = result.gradients or canonical_adapters(model, lambda parameter: parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
    result.weights = canonical_adapters(model)
    return result


def lora_steps(flags, examples, **options):
    """`run_steps`, with only the trained weights in its result."""
    result = run_steps(flags, examples, **options)
    result.weights = {name: weight for name, weight in result.weights.items() if lora_trains(name)}
    return result


def whole_tensors(source):
    """The weights that a stored model holds itself."""
    tensors = {name: torch.empty(stored.shape) for name, stored in source.weights.items()}
    source.read_into(TensorShard(WEIGHT, name, t.shape, (0,) * t.dim(), t, True) for name, t in tensors.items())
    return tensors
