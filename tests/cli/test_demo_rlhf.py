import json
import statistics

import pytest

from megalm.cli.demo.rlhf import make_rows, samples_of, true_score
from megalm.cli.main import main


def test_the_pairs_follow_the_rule_and_no_held_out_prompt_is_trained_on():
    assert true_score("Tell Ann some foods:", " rice dog cake rice") == 0.75 and true_score("foods:", "") == 0
    rows = make_rows(0)
    held_out = {row["prompt"] for row in rows["held-out"]}
    assert not held_out & {row["prompt"] for name in ("answers", "pairs", "prompts") for row in rows[name]}
    assert all(true_score(r["prompt"], r["chosen"]) > true_score(r["prompt"], r["rejected"]) for r in rows["pairs"])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ppo_improves_the_true_rule_within_a_bounded_kl(tmp_path, capfd):
    assert main(["demo-rlhf", "--output", str(tmp_path), "--seed", "1"]) == 0
    before, after = (statistics.mean(true_score(*s) for s in samples_of(tmp_path, stage)) for stage in ("sft", "ppo"))
    assert after > before + 0.3 and f"after PPO  {after:.3f}" in capfd.readouterr().out
    records = [json.loads(line) for line in (tmp_path / "ppo-metrics.jsonl").read_text().splitlines()]
    # Keeping to the topic costs about ln 2 a word. Collapsing to one word costs ln 6 more: over 8 in four words.
    assert max(record.get("kl", 0) for record in records) < 8 and records[-1]["eval_stopped"] > 0.9
    assert (tmp_path / "ppo.png").stat().st_size
