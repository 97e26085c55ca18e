"""The names by which a run's actors are found. Each job has actors of its own, so that a new job on a run never
depends on an old one's code or credentials.
"""

import uuid

import ray
from xxhash import xxh3_64_hexdigest

from ckpt_service.protocol.settings import Settings

NAMESPACE = "ckpt-service"


def run_key(url: str) -> str:
    return xxh3_64_hexdigest(url.encode(errors="surrogatepass"))


def coordinators(url: str) -> str:
    return f"coordinator/{run_key(url)}/"


def keepers(url: str, with_memory: bool) -> str:
    return f"keeper/{run_key(url)}/{'memory' if with_memory else 'plain'}/"


def new_coordinator(settings: Settings) -> str:
    return ("reader/" if settings.read_only else coordinators(settings.location.url)) + uuid.uuid4().hex


def keepers_of(coordinator: str, settings: Settings) -> str:
    return f"{keepers(settings.location.url, settings.has_memory_tier)}{coordinator.rpartition('/')[2]}/"


def live(prefix: str) -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [item["name"] for item in actors if item["namespace"] == NAMESPACE and item["name"].startswith(prefix)]
