"""How each Hugging Face family names, fuses and transposes our tensors. Import and export read the same table."""

from collections import defaultdict
from dataclasses import dataclass

from megalm.checkpoint.tensor_files import Shape
from megalm.models.config import PRESETS, ModelConfig
from megalm.models.spec import global_shapes


@dataclass(frozen=True)
class Naming:
    body: str  # The prefix of everything but the head.
    layers: str
    head: str
    modules: dict[str, str]  # Ours: theirs. Modules with the same name there are fused, in our order.
    by_head: bool = False  # Fused as q, k, v of the first head, then of the second, and so on.
    transposed: bool = False  # A layer's matrices are [inputs, outputs].


_QKV = ("attention.q", "attention.k", "attention.v")
_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "attention_norm": "ln_1",
    **dict.fromkeys(_QKV, "attn.c_attn"),
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "norm": "ln_f",
}
_NEOX = {
    "embedding": "embed_in",
    "attention_norm": "input_layernorm",
    **dict.fromkeys(_QKV, "attention.query_key_value"),
    "attention.out": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
    "norm": "final_layer_norm",
}
_LLAMA = {
    "embedding": "embed_tokens",
    "attention_norm": "input_layernorm",
    **{f"attention.{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attention.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    **{f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "norm": "norm",
}
# A family that has no row of its own names its tensors as Llama does.
NAMINGS = dict.fromkeys(PRESETS, Naming("model", "layers", "lm_head", _LLAMA)) | {
    "gpt2": Naming("transformer", "h", "lm_head", _GPT2, transposed=True),
    "neox": Naming("gpt_neox", "layers", "embed_out", _NEOX, by_head=True),
}


@dataclass(frozen=True)
class Run:
    """Rows [start, start + size) of our tensor are the outputs of theirs from `at` on."""

    name: str
    global_shape: Shape
    start: int
    size: int
    at: int

    @property
    def global_offset(self) -> Shape:
        return (self.start, 0)[: len(self.global_shape)]


@dataclass(frozen=True)
class Fused:
    """One of their tensors."""

    shape: Shape
    transposed: bool
    runs: list[Run]


def their_tensors(config: ModelConfig) -> dict[str, Fused]:
    """By their names, in the order of use."""
    naming, shapes = NAMINGS[config.arch], global_shapes(config)
    members = defaultdict(list)
    for name in shapes:
        members[_their_name(naming, name)].append(name)
    tensors = {}
    for theirs, ours in members.items():
        turns = config.num_attention_heads if naming.by_head and len(ours) > 1 else 1
        runs, at = [], 0
        for turn in range(turns):
            for name in ours:
                size = shapes[name][0] // turns
                runs.append(Run(name, shapes[name], turn * size, size, at))
                at += size
        shape = (at, *shapes[ours[0]][1:])
        transposed = naming.transposed and len(shape) == 2 and ours[0].startswith("layers.")
        tensors[theirs] = Fused(shape[::-1] if transposed else shape, transposed, runs)
    return tensors


def _their_name(naming: Naming, name: str) -> str:
    module, _, kind = name.rpartition(".")
    if module == "score":
        return name
    if module == "head":
        return f"{naming.head}.{kind}"
    if module.startswith("layers."):
        _, layer, module = module.split(".", 2)
        return f"{naming.body}.{naming.layers}.{layer}.{naming.modules[module]}.{kind}"
    return f"{naming.body}.{naming.modules[module]}.{kind}"
