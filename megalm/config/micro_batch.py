"""How many tokens a micro-batch gets when --micro-batch-size is not given."""

from megalm.config.context_parallel import ring_size
from megalm.config.settings import Settings
from megalm.distributed.sharding import TPRank
from megalm.models.blocks import Execution
from megalm.models.config import ModelConfig
from megalm.models.spec import model_spec

DEFAULT_TOKENS = 4096
# One rank's work in a layer that keeps an H100 busy for about 2 ms, which is longer than the host needs to launch it.
# TP's collectives make the host's part longer, and its chunks need larger matmuls, so TP doubles this.
LAYER_FLOPS = 2**40
MOST_ACTIVATION_BYTES = 6 << 30  # A micro-batch grows beyond DEFAULT_TOKENS only while a rank's activations fit this.


def gpu_tokens(settings: Settings, model: ModelConfig, seq_length: int) -> int:
    """Enough tokens that the GPU does not wait for the host. Narrow layers, TP and CP need more of them."""
    layout = settings.layout
    tp = TPRank(0, layout.tp, layout.sequence_parallel and layout.tp > 1)
    execution = Execution(tp, layout.cp, ep=layout.ep, ring=ring_size(layout, model, seq_length))
    hidden = model.hidden_size / (tp.size if tp.sequence_parallel else 1)
    flops = values = 0.0
    for layer, count in model_spec(model).layer_kinds.items():
        flops += count * layer.flops(1, 0) / (model.num_layers * layout.tp * layout.cp)
        blocks = layer.attention.activations(execution).saved + layer.ffn.activations(execution).saved
        values += count * (blocks + 4 * hidden) / layout.cp  # The two norms save their inputs and outputs.
    wanted = LAYER_FLOPS * (2 if layout.tp > 1 else 1) / flops
    fitting = MOST_ACTIVATION_BYTES / (values * (4 if settings.training.fp32 else 2))
    return max(DEFAULT_TOKENS, int(min(wanted, fitting)))
