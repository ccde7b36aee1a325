"""A run imports torch's compiler, which takes seconds, only if it needs it."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from support.corpora import write_pair

FLAGS = (
    "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size 64 --data-path data --split 80,20,0 "
    "--seq-length 8 --global-batch-size 4 --train-iters 2 --eval-iters 1 --eod-token 0 --reset-attention-mask --cpu"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "times"),
    [("--save run", 0), ("--tp 2 --pp 2 --sequence-parallel", 0), ("--pp 2 --checkpoint-activations", 1)],
)
def test_the_compiler_is_imported_only_where_needed_and_then_once_for_all_ranks(tmp_path, flags, times):
    write_pair(tmp_path / "data", np.random.default_rng(0).integers(0, 64, (40, 12)).tolist())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONPROFILEIMPORTTIME": "1"}
    command = [sys.executable, "-m", "megalm", "pretrain", *FLAGS.split(), *flags.split()]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    imported = re.findall(r"\| +([\w.]+)$", run.stderr, re.MULTILINE)
    assert imported.count("megalm.training.step") == 1
    assert imported.count("torch._dynamo.config") == imported.count("sympy") == times
