import pytest

from benchmarks.plan_published import RECIPES, TABLES, estimate, tokens_per_gpu


@pytest.mark.parametrize("run", [*TABLES, *RECIPES], ids=lambda run: run.name)
def test_what_has_run_is_predicted_to_fit(run):
    plan = estimate(run)
    assert plan.memory.total <= plan.candidate.problem.machine.room
    if run.tokens_per_gpu:  # Other trainers' speeds, so this only catches a model that has gone badly wrong.
        assert 0.6 < tokens_per_gpu(plan) / run.tokens_per_gpu < 1.5
