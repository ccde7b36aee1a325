from support.finetuning import finetune_run, write_rows
from support.preferences import tiny_folder


def test_training_stops_where_generation_does(tmp_path):
    tiny_folder(folder := tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "of", "completion": "of"}])
    run = finetune_run(f"--init-from {folder} --train-data {rows} --global-batch-size 1 --data-cache-path {tmp_path}")
    assert run.vocabulary.stops == (0, 7)
