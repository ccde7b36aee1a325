"""The pretraining recipes resolve, and have the sizes that the manual's table gives."""

import re
from pathlib import Path

import pytest

from megalm.models.hf_config import to_hf
from megalm.models.spec import parameter_count
from megalm.tasks.pretrain.data import outline
from megalm.training.start import find_start
from support.training import settings_of

ROOT = Path(__file__).parents[2]
VOCABULARIES = {"small": 1024, "124m": 50_257, "1b": 128_256, "8b": 128_256, "70b": 128_256}
UNITS = {"M": 1e6, "B": 1e9, "T": 1e12}


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/pretrain/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_is_what_the_manual_says(path):
    settings = settings_of(f"--config {path} --vocab-size {VOCABULARIES[path.stem]}")
    run = outline(settings, find_start(settings), None)
    row = re.search(rf"^\| `{path.name}` \|(.*)\|$", (ROOT / "docs/training.md").read_text(), re.MULTILINE)
    parameters, tokens, batch, optimizer, schedule = (cell.strip() for cell in row[1].split("|"))
    size, steps = settings.training.global_batch_size, settings.training.train_iters
    for stated, actual in [(parameters, parameter_count(run.config)), (tokens, size * steps * run.seq_length)]:
        assert round(actual / UNITS[stated[-1]], len(stated[:-1].partition(".")[2])) == float(stated[:-1])
    assert batch == f"{size:,} x {run.seq_length:,}"
    name, lr = optimizer.split(", ")
    assert (name.lower().removesuffix("w"), float(lr)) == (settings.optimizer.optimizer, settings.optimizer.lr)
    assert schedule.startswith(f"{settings.optimizer.lr_warmup_iters:,}, ")
    assert to_hf(run.config, "bfloat16")["model_type"] == "qwen3"
