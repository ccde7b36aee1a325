"""Real sizes, for ranks that hold no numbers."""

import numpy as np

from megalm.data.example import Example

LLAMA_8B = (
    "--arch llama --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
    "--num-query-groups 8 --vocab-size 128256"
)


def row_of(length, document):
    zeros, offsets = np.zeros(length, np.int64), np.array([*range(0, length, document), length])
    return Example(
        zeros, zeros, np.ones(length, np.float32), np.arange(length), offsets, np.zeros(len(offsets) - 1, np.int64)
    )
