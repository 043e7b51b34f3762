"""Conversion of a growth rate between kinds of step."""

from fitprobe.analysis.step_rates import convert_rate


def test_limit_prefers_the_mark_name_of_the_same_case():
    assert convert_rate("EPOCH", 6, "epoch", {"epoch": 10, "EPOCH": 20}) == 3
