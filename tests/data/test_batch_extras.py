from dataclasses import replace

import numpy as np
import torch

from megalm.data.batch import pack
from megalm.data.example import texts_apart
from megalm.distributed.layout import Layout
from megalm.distributed.mesh import Group, build_mesh


def test_extras_are_cut_like_tokens_while_labels_and_marks_stay_whole():
    examples = [texts_apart([np.array([1, 2]), np.array([3])], y=np.array([7])), texts_apart([np.array([4, 5])], y=[8])]
    examples = [replace(example, extras={"twice": 2.0 * example.tokens}) for example in examples]
    mesh = build_mesh(Layout(1, 1, 1, 1, False), torch.device("cpu"), 1)
    for rank, twice in enumerate(([2, 4, 6], [8, 10, 0])):
        extras = pack(examples, replace(mesh, cp=Group((0, 1), rank))).extras
        assert {name: value.tolist() for name, value in extras.items()} == dict(twice=twice, y=[7, 8], ends=[1, 2, 4])
    assert pack([], mesh).extras == {}
