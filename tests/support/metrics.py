"""Ray's Prometheus exporter, as Prometheus reads it."""

import re
import urllib.request
from contextlib import suppress


def scrape(port, headers):
    """The labels and the value of each of our metrics, by its name after the prefix."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers=headers)
    with suppress(OSError), urllib.request.urlopen(request) as reply:
        found = re.findall(r"(?m)^ray_ckpt_service_(\w+)\{(.*)\} (\S+)$", reply.read().decode())
        return {name: (labels, float(value)) for name, labels, value in found}
    return {}
