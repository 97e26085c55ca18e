"""Which of a group's hosts can be reached, from the driver and from each other.

A worker may be too busy to answer for a long time, but its host's kernel accepts a connection at once. So a host is
known by its raylet's address, and is probed there.
"""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent import futures

from ckpt_service.protocol.network import Reply, answers, probe

# Time for a lost packet to be sent again.
PROBE_S = 2.5
_THREADS = 64


class SilenceWatch:
    """Probes, in the background, the hosts whose workers are late."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._probes: dict[str, futures.Future[bool]] = {}

    def check(self, late: Mapping[str, float]) -> dict[str, bool]:
        """Say which hosts are silent, of those whose probes have ended. `late` has each one's time with no answer."""
        self._probes = {host: self._probes.get(host) or self._start(host, late_s) for host, late_s in late.items()}
        return {host: self._probes.pop(host).result() for host in late if self._probes[host].done()}

    def _start(self, host: str, late_s: float) -> futures.Future[bool]:
        def keep_probing() -> None:
            deadline = time.monotonic() + max(self._timeout_s - late_s, min(PROBE_S, self._timeout_s))
            while (reply := probe(host, 1)) is Reply.SILENT and time.monotonic() < deadline:
                time.sleep(0.05)
            if reply is not Reply.SILENT:
                time.sleep(1)  # before a busy host is asked again
            outcome.set_result(reply is Reply.SILENT)

        outcome = futures.Future[bool]()
        threading.Thread(target=keep_probing, name="ckpt-probe", daemon=True).start()
        return outcome


def unreachable(hosts: Sequence[str]) -> list[str]:
    """Find those of `hosts` that this process cannot connect to."""
    with futures.ThreadPoolExecutor(_THREADS) as threads:
        reached = list(threads.map(lambda host: answers(host, PROBE_S), hosts))
    return [host for host, is_reached in zip(hosts, reached, strict=True) if not is_reached]


def hosts_to_leave_out(cuts: Iterable[tuple[str, str]], present: Collection[str]) -> set[str]:
    """Choose hosts without which all others reach each other. Those that are not `present` in the group go first."""
    left = {frozenset(cut) for cut in cuts}
    chosen = set()
    while left:
        counts = Counter(host for cut in left for host in cut)
        worst = max(counts, key=lambda host: (host not in present, counts[host], host))
        chosen.add(worst)
        left = {cut for cut in left if worst not in cut}
    return chosen
