import json

from megalm.config.validation import resolve_layout
from support.training import run_of, settings_of


def test_a_deepspeed_files_batch_does_not_limit_the_ranks_of_a_run_that_does_not_train(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"gradient_accumulation_steps": 1, "zero_optimization": {"stage": 3}}))
    settings = settings_of(f"--deepspeed-config {tmp_path}/ds.json")
    layout = resolve_layout(settings, run_of("--vocab-size 9").config, 3, trains=False).layout
    assert (layout.dp, layout.zero_stage) == (3, 3)
