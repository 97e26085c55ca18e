"""Waiting for what happens in other processes, which gives no event."""

import time


def until(holds, timeout_s=60):
    """Return the first true result of `holds`."""
    deadline = time.monotonic() + timeout_s
    while not (result := holds()):
        assert time.monotonic() < deadline, f"{holds.__name__} did not come true within {timeout_s} s"
        time.sleep(0.02)
    return result
