"""Ray's Prometheus exporter, as Prometheus reads it."""

import re
import urllib.request
from contextlib import suppress

from tests.support.waiting import until


def scrape_until(port, headers, holds, timeout_s=60):
    """Wait until `holds` is true of our metrics' values, and return their labels. Names are without the prefix.

    Ray takes in a report one gauge at a time, so a scrape can mix two reports: `holds` must check every gauge
    that matters, since one says nothing of another.
    """
    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers=headers)
    found = []

    def metrics_are_as_wanted():
        with suppress(OSError), urllib.request.urlopen(request) as reply:
            found[:] = re.findall(r"(?m)^ray_ckpt_service_(\w+)\{(.*)\} (\S+)$", reply.read().decode())
        return holds({name: float(value) for name, _, value in found})

    try:
        until(metrics_are_as_wanted, timeout_s)
    except AssertionError as error:
        error.add_note(f"the last scrape: { {name: value for name, _, value in found} }")
        raise
    return {name: labels for name, labels, _ in found}
