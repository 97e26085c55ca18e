"""The only module that touches Ray's private interfaces."""

from typing import Any

import ray

# Keeps `ray.init` from starting an idle process for each logical CPU.
NO_IDLE_WORKERS = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}


def started_cluster_address() -> str | None:
    """The address that `ray start` left on this host."""
    return ray._private.services.find_bootstrap_address(None)


def may_autoscale() -> bool:
    """Whether its nodes were started by KubeRay or an autoscaler. Ray does not tell which kinds those may add."""
    worker: Any = ray._private.worker.global_worker
    nodes = worker.gcs_client.get_all_node_info()
    return any(node.instance_id for node in nodes.values())


def free_resources() -> list[dict[str, float]]:
    """What each live node has left."""
    return list(ray._private.state.available_resources_per_node().values())


def count_drivers() -> int:
    return sum(not job["IsDead"] for job in ray._private.state.jobs()) if ray.is_initialized() else 0


def is_dead(handle: Any) -> bool:
    return ray._private.state.actors(handle._actor_id.hex()).get("State") == "DEAD"


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def ray_train_num_to_keep() -> int | None:
    from ray.train.v2._internal.execution.context import get_train_context

    config = get_train_context().train_run_context.run_config.checkpoint_config
    return config.num_to_keep if config else None


def stop_relaying_logs() -> None:
    """Keep the logs of workers and raylets from this driver. `log_to_driver=False` leaves the raylets'."""
    ray._private.worker._worker_logs_enabled = False
