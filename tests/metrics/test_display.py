"""What the progress bar and the plots show must be readable."""

import io
import sys

from megalm.metrics.console import Console
from megalm.metrics.plots import draw


def test_the_bar_keeps_the_time_left_in_80_columns(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    console = Console(300)
    console.wants_bar = True
    console.tick(5)
    console.bar.dynamic_ncols = lambda file: (79, 24)
    console.step({"step": 10, "loss": 3.5, "grad_norm": 1.25, "lr": 1e-3, "tokens_per_s": 12345})
    console.close()
    last = terminal.getvalue().rpartition("\r")[2].rstrip()
    assert last.endswith(" left") and "loss 3.5000, grad norm 1.250, lr 1.00e-03" in last


def test_a_colour_bar_has_numbers_within_one_power_of_ten():
    scale = draw({"run": [{"step": 1, "weight_norm_by_layer": [["0", 2.0], ["1", 7.0]]}]}).axes[-1]
    assert len([tick for tick in scale.get_yticks() if 2 <= tick <= 7]) >= 3
