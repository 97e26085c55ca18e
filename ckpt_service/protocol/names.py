"""The names by which a run's services are found. Each job has services of its own, so that a new job on a run never
depends on an old one's code or credentials.
"""

import uuid

from xxhash import xxh3_64_hexdigest

from ckpt_service.protocol.settings import Settings

COORDINATOR = "coordinator/"
# A reader's coordinator has no keepers, and ends with the process that started it.
READER = "reader/"


def run_key(url: str) -> str:
    return xxh3_64_hexdigest(url.encode(errors="surrogatepass"))


def coordinator_prefix(url: str) -> str:
    return f"{COORDINATOR}{run_key(url)}/"


def keeper_prefix(url: str, with_memory: bool) -> str:
    kind = "memory" if with_memory else "plain"
    return f"keeper/{run_key(url)}/{kind}/"


def new_coordinator(settings: Settings) -> str:
    if settings.read_only:
        return READER + uuid.uuid4().hex
    return coordinator_prefix(settings.location.url) + uuid.uuid4().hex


def keepers_of(coordinator: str, settings: Settings) -> str:
    return f"{keeper_prefix(settings.location.url, settings.has_memory_tier)}{coordinator.rpartition('/')[2]}/"
