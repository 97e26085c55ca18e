"""A private Ray node, for a job that has no cluster. It is built from Ray's private interfaces.

It has only the processes that the job needs. They end with the thread that starts them.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

from ray._private import parameter, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node

from ckpt_service.actors.runtime.relay_link import NodeSpec
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol.network import split_address

# Logical CPUs cost nothing, and let a small machine try several workers.
_MIN_CPUS = 8
# Only small messages pass through it. The default is 30% of the host's memory.
_OBJECT_STORE_BYTES = 256 << 20
_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "memory_monitor_refresh_ms": 0,  # it would kill keepers for memory that the training uses
    "worker_niceness": 0,  # on a loaded host, an actor that gives way to all else takes minutes to start
    "worker_register_timeout_seconds": 600,
}
# A raylet must have its agents, and ends with them. This stands in for one, and ends with the raylet's pipe.
_NO_AGENT = 'sh -c "exec cat"'
_NO_DASHBOARD = [f"--dashboard_agent_command={_NO_AGENT}", "--dashboard_agent_listen_port=-1"]
_NO_DASHBOARD += ["--metrics-agent-port=-1", "--metrics_export_port=-1"]
_NO_RUNTIME_ENVS = [f"--runtime_env_agent_command={_NO_AGENT}", "--runtime_env_agent_port=1"]


class PrivateNode(Node):
    """Starts a node, and returns once it has joined its cluster, however long that takes."""

    def __init__(self, spec: NodeSpec, folder: str, address: str | None) -> None:
        """`address` is that of the head to join, or the one that a head takes again."""
        self._spec = spec
        self._log_sizes = dict[Path, int]()
        ensure_token_if_auth_enabled()
        options: dict[str, Any] = {"gcs_address": address}
        if spec.is_head:
            port = split_address(address)[1] if address else 0
            options = {"gcs_server_port": port, "_system_config": dict(_CONFIG)}
        if not spec.has_workers:
            options["num_gpus"] = 0
        params = parameter.RayParams(
            node_ip_address=spec.ip,
            num_cpus=max(os.cpu_count() or 1, _MIN_CPUS),
            object_store_memory=_OBJECT_STORE_BYTES * spec.ranks,
            temp_dir=folder,
            no_monitor=True,
            include_log_monitor=cast(Any, spec.has_workers),
            **options,
        )
        super().__init__(params, spec.is_head, shutdown_at_exit=False)

    def print_logs(self) -> None:
        """Pass on what the actors have logged, in place of Ray's log monitor."""
        if not self._spec.has_workers:
            sys.stderr.writelines(line for line in self._new_lines() if not line.startswith(":"))  # Ray's own marks

    def start_api_server(self, **_: Any) -> None:
        """Start no dashboard."""

    def start_raylet(self, *args: Any, **options: Any) -> None:
        start = services.start_ray_process
        flags = list(_NO_DASHBOARD)
        if not self._spec.has_workers:
            flags += _NO_RUNTIME_ENVS
        with patch.object(services, "start_ray_process", lambda line, *a, **k: start(line + flags, *a, **k)):
            super().start_raylet(*args, **options)
        # Ray gives a raylet 30 s from here, which a loaded host can miss.
        raylet = self.all_processes["raylet"][0].process
        client = cast(Any, self.get_gcs_client())
        while self.node_id not in [node.hex() for node in client.get_all_node_info()]:
            if raylet.poll() is not None:
                said = Path(self.get_logs_dir_path(), "raylet.err").read_text(errors="replace").strip()
                raise CheckpointError(f"its raylet ended with status {raylet.returncode}: {said:.500}")
            time.sleep(0.02)

    def _new_lines(self) -> Iterator[str]:
        for path in Path(self.get_logs_dir_path()).glob("worker-*.err"):
            with suppress(OSError), path.open(errors="replace") as file:
                file.seek(self._log_sizes.get(path, 0))
                yield from file.readlines()
                self._log_sizes[path] = file.tell()
