"""What we use of Ray's private interfaces, apart from starting a node."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from ckpt_service.protocol import TOKEN_VARIABLE, T

_AUTH_MODE = "RAY_AUTH_MODE"


def own_token() -> str:
    """Give the token that this process shows to Ray. If it has none, it gets one, and no file is written.

    That one stays, since Ray aborts a process whose token goes while a thread of an earlier connection still runs.
    """
    loader = AuthenticationTokenLoader.instance()
    with suppress(AuthenticationError):  # its file is empty, as after a write to a full disk
        if loader.has_token(ignore_auth_mode=True):
            return loader.get_raw_token(ignore_auth_mode=True)
    token = secrets.token_hex(32)
    os.environ[TOKEN_VARIABLE] = token
    loader.reset_cache()
    return token


@contextmanager
def showing_token() -> Iterator[None]:
    """Have a connection that is made meanwhile use this process's token, whatever its environment says."""
    before = os.environ.get(_AUTH_MODE)
    os.environ[_AUTH_MODE] = "token"
    try:
        reread_settings()
        yield
    finally:
        if before is None:
            del os.environ[_AUTH_MODE]
        else:
            os.environ[_AUTH_MODE] = before


def reread_settings() -> None:
    """Have Ray take its settings from the environment again. Not while this process is connected."""
    Config.initialize("")


def keeping_to_loopback(is_local: bool) -> AbstractContextManager[object]:
    """Keep Ray from putting this host's outer address in the place of loopback's."""
    if is_local:
        return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)
    return nullcontext()


def may_autoscale() -> bool:
    """Whether its nodes were started by KubeRay or an autoscaler. Ray does not tell which kinds those may add."""
    worker: Any = ray._private.worker.global_worker
    nodes = worker.gcs_client.get_all_node_info()
    return any(node.instance_id for node in nodes.values())


def free_resources() -> list[dict[str, float]]:
    """What each live node has left."""
    return list(ray._private.state.available_resources_per_node().values())


def raylet_address() -> str:
    node: Any = ray._private.worker._global_node
    return f"{node.node_ip_address}:{node.node_manager_port}"


def is_node_alive(node: str, timeout_s: float) -> bool:
    worker: Any = ray._private.worker.global_worker
    return worker.gcs_client.check_alive([ray.NodeID.from_hex(node)], timeout_s)[0]


def setting(name: str, default: float) -> float:
    """Read one of the cluster's settings, as Ray does: from the head's, or else from the environment."""
    return float(ray._private.state.state.get_system_config().get(name, os.environ.get(f"RAY_{name}", default)))


def is_drivers_handler(handler: object) -> bool:
    """Whether `ray.init` has installed this handler of SIGTERM, which only exits."""
    name = getattr(handler, "__module__", None), getattr(handler, "__qualname__", None)
    return name == ("ray._private.worker", "init.<locals>.sigterm_handler")


def actor_id(handle: Any) -> str:
    return handle._actor_id.hex()


def actor_names_on(node: str) -> list[str]:
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [actor["Name"] for actor in actors if actor["Address"]["NodeID"] == node]


def is_dead(handle: Any) -> bool:
    return ray._private.state.actors(actor_id(handle)).get("State") == "DEAD"


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def ray_train_num_to_keep() -> int | None:
    from ray.train.v2._internal.execution.context import get_train_context

    config = get_train_context().train_run_context.run_config.checkpoint_config
    if not config:
        return None
    return config.num_to_keep


def ray_train_datasets() -> tuple[set[str], dict[str, Any]]:
    """Give the names of the trainer's datasets, and a dict for our shards that lasts as long as this worker's loop."""
    provider = _shard_provider()
    return provider._dataset_names, vars(provider).setdefault("_ckpt_service_shards", {})


def ray_train_desk(name: str, start_dealer: Callable[..., T]) -> T:
    """Have the actor that holds the trainer's datasets start a dealer, once. It is replaced with the workers."""

    def desk_of(manager: Any) -> T:
        desks = vars(manager).setdefault("_ckpt_service_desks", {})
        if name not in desks:
            desks[name] = start_dealer(name, manager._datasets[name], manager._data_config)
            manager._coordinator_actors.append(desks[name].dealer)
        return desks[name]

    return ray.get(_shard_provider()._dataset_manager.__ray_call__.remote(desk_of))


def _shard_provider() -> Any:
    from ray.train.v2._internal.execution.context import get_train_context

    return get_train_context().dataset_shard_provider


def stop_relaying_logs() -> None:
    """Keep the logs of workers and raylets from this driver. `log_to_driver=False` leaves the raylets'."""
    ray._private.worker._worker_logs_enabled = False
