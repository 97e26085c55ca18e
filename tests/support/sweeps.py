"""A sweep tries one thing in many variants. `.ci/run` runs a few of them, and `make faults` the others.

    @pytest.mark.sweep("fsdp2-local", "ddp-sharded")

names the cases that stay in CI, by their ids. The others are marked `soak`, apart from those that need a GPU.
"""

import pytest


def thin_out(cases):
    """Mark the cases of one test function."""
    sweep = cases and cases[0].get_closest_marker("sweep")
    if not sweep:
        return
    ids = [case.callspec.id for case in cases]
    if not sweep.args or not set(ids).issuperset(sweep.args):
        pytest.fail(f"the sweep {cases[0].originalname} must keep some of {ids}, and names {sweep.args}", pytrace=False)
    for case in cases:
        if case.callspec.id not in sweep.args and not case.get_closest_marker("gpu"):
            case.add_marker(pytest.mark.soak)
