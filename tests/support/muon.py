"""Muon from its definition, on a transformers model in one process."""

import math

import torch

TORCH_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)] * 5


def match_rms_adamw(rows, columns):
    return 0.2 * math.sqrt(max(rows, columns))


def orthogonalised(matrix, coefficients):
    """An iteration keeps the singular vectors, and maps each singular value s to as + bs^3 + cs^5."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / matrix.norm().clamp(min=1e-7)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def matrices_in(name, tensor):
    """Views of each [outputs, inputs] matrix in a parameter. transformers fuses some, and GPT-2 transposes them."""
    if tensor.dim() == 3:
        return [matrix for expert in tensor for matrix in expert.chunk(2 if "gate_up" in name else 1)]
    return tensor.T.chunk(3 if "c_attn" in name else 1) if ".c_" in name else [tensor]


class PlainMuon:
    """Under the common flags of `run_steps`. AdamW trains whatever is not a matrix of a layer."""

    def __init__(self, model, momentum=0.95, nesterov=True, coefficients=TORCH_COEFFICIENTS, scale=match_rms_adamw):
        self.model, self.momentum, self.nesterov = model, momentum, nesterov
        self.coefficients, self.scale = coefficients, scale
        named = dict(model.named_parameters())
        self.hidden = {name: p for name, p in named.items() if p.dim() > 1 and (".layers." in name or ".h." in name)}
        self.buffers = {name: torch.zeros_like(parameter) for name, parameter in self.hidden.items()}
        groups = [
            {"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for name, p in named.items() if name not in self.hidden
        ]
        self.adamw = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)

    @torch.no_grad()
    def step(self):
        self.adamw.step()
        for name, parameter in self.hidden.items():
            new = (1 - self.momentum) * parameter.grad
            buffer = self.buffers[name] = self.momentum * self.buffers[name] + new
            direction = self.momentum * buffer + new if self.nesterov else buffer
            parameter *= 1 - 1e-2 * 0.1
            for weight, matrix in zip(matrices_in(name, parameter), matrices_in(name, direction), strict=True):
                weight -= 1e-2 * self.scale(*matrix.shape) * orthogonalised(matrix, self.coefficients)

    def zero_grad(self):
        self.model.zero_grad()
