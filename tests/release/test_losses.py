"""Today's code computes what each release did: after resuming its checkpoints, and from a seed."""

import json
from pathlib import Path

import pytest
import torch

from release.frozen import RELEASES, differences, each_recorded, recorded, same_result, succeed_on_ranks


def test_a_release_is_frozen():
    assert RELEASES


@each_recorded("runs")
def test_a_run_gives_the_recorded_losses(release, key, work):
    if "dropout" in key and not torch.backends.mkl.is_available():
        pytest.skip("torch draws other dropout masks without MKL")
    run = recorded(release, "runs")[key]
    path = Path(run["metrics_file"])

    def records():
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    before = records()
    succeed_on_ranks(run["command"])
    after = records()
    # The old timings are still there only if the run resumed and appended, rather than trained again from step 1.
    assert after[: len(before)] == before
    assert len(after) == len(run["records"])
    assert not list(differences(run["records"], after, same_result))
