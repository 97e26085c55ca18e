"""A Ray cluster of several nodes on this machine. The head holds no worker, and each other node has one slot."""

import os
import signal
from contextlib import suppress

import psutil
import ray
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from ckpt_service.actors.runtime.transport import NAMESPACE, RayTransport
from tests.support.ports import free_port

SLOT = {"slot": 1}
_NODE = {"num_cpus": 2, "object_store_memory": 200 << 20}


class Nodes:
    def __init__(self, count, **options):
        os.environ.pop("RAY_ADDRESS", None)
        self.metrics_port = free_port()
        config = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
        config |= {"health_check_period_ms": 1000}  # a lost node is noticed in 5 s, not 15
        head = {"include_dashboard": False, "metrics_export_port": self.metrics_port, "_system_config": config}
        self._cluster = Cluster(True, True, _NODE | head | options)
        self.head, self.live = self._cluster.head_node, {}
        for _ in range(count):
            self.add()

    def add(self, **options):
        node = self._cluster.add_node(wait=False, resources=dict(SLOT), **_NODE | options)
        self.live[node.node_id] = node
        return node.node_id

    def lose(self, *ids):
        """As when machines fail: all their processes end at once, and tell nobody."""
        nodes = [self.live.pop(node) for node in ids]
        raylets = [psutil.Process(node.all_processes["raylet"][0].process.pid) for node in nodes]
        for process in [*raylets, *(child for raylet in raylets for child in raylet.children(recursive=True))]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for node in nodes:
            self._cluster.remove_node(node, allow_graceful=False)

    def drain(self, node):
        client = ray._private.worker.global_worker.gcs_client
        accepted, _ = client.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, b"a test", 0)
        assert accepted

    def __enter__(self):
        return self

    def __exit__(self, *_):
        ray.shutdown()
        self._cluster.shutdown()


def actors(kind=""):
    """The processes of the live actors whose class has `kind` in its name, with their nodes."""
    found = {}
    for actor in ray._private.state.actors().values():
        if actor["State"] == "ALIVE" and kind in actor["ActorClassName"]:
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(actor["Pid"])).status() != psutil.STATUS_ZOMBIE:
                    found[process] = actor["Address"]["NodeID"]
    return found


def actor_named(prefix):
    return next((ray.get_actor(name, NAMESPACE) for name in RayTransport().names(prefix)), None)


def crash(actor):
    os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def unended_actors():
    """Ray's records of the actors that it does not know to be dead, by id. It hears of an end after the process's."""
    return {name: actor for name, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"}
