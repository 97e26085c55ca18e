"""A full disk, too little memory and too few file descriptors."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import ckpt_service
from ckpt_service import CheckpointError, Keep, Staging, list_checkpoints, load
from ckpt_service.memory import host
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.processes import run

WITH_OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def fill_the_disk(disk):
    url, state = Path(disk, "run"), {"weights": torch.ones(1 << 18)}
    with Checkpointer(url, state, keep=Keep(last=2)) as ckpt:
        for step in (1, 2):
            ckpt.save(step).wait()
        with pytest.raises(OSError, match="No space"):
            Path(disk, "other").write_bytes(bytes(8 << 20))
        state["weights"] += 1
        with pytest.raises(CheckpointError, match=r"No space left on device \(free some"):
            ckpt.save(3).wait()
        assert "No space left" in command("export", url, f"{disk}/out.pt", status=1)
        assert load(url)["weights"].unique().tolist() == [1]
        assert "removed checkpoint" in command("prune", url, "--keep-last=1")
        Path(disk, "other").unlink()
        ckpt.save(3).wait()
    assert [info.step for info in list_checkpoints(url)] == [2, 3]
    assert load(url)["weights"].unique().tolist() == [2]


def test_a_full_disk_fails_the_save_and_can_be_pruned(tmp_path):
    if not os.environ.get("CI") and subprocess.run([*WITH_OWN_MOUNTS, "true"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    code = f"import {__name__} as m; m.fill_the_disk({str(tmp_path)!r})"
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
    run(*WITH_OWN_MOUNTS, "sh", "-c", mount, tmp_path, sys.executable, "-c", code)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"self/cgroup": "0::/pod/job", "pod/memory.max": 1 << 30, "pod/memory.current": 1000 << 20}
        | {"pod/memory.stat": f"active_file {26 << 20}\ninactive_file {100 << 20}", "pod/job/memory.max": "max"},
        {
            "self/cgroup": "4:memory:/outside",
            "memory/memory.limit_in_bytes": 150 << 20,
            "memory/memory.usage_in_bytes": 0,
        }
        | {"memory/memory.stat": "total_active_file 0\ntotal_inactive_file 0"},
    ],
    ids=["host", "cgroup-2", "cgroup-1"],
)
def test_memory_that_is_not_free_is_never_taken(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(host, "PROC", tmp_path)
    if not files:
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=150 << 20, total=1 << 30))
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    url, state = tmp_path / "run", {"weights": torch.arange(5 << 20)}
    with Checkpointer(url, state) as ckpt, pytest.raises(CheckpointError, match=r"23 MB is free\. Set Staging"):
        ckpt.save(1).wait()
    with Checkpointer(url, state, staging=Staging(host_bytes=16 << 20)) as ckpt:
        ckpt.save(1)
    with pytest.raises(CheckpointError, match="needs 42 MB of host memory, and 23 MB is free"):
        load(url)
    monkeypatch.undo()
    assert torch.equal(load(url)["weights"], state["weights"])


def test_buffers_stop_short_of_where_ray_would_kill_the_keeper(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 << 30, total=100 << 30))
    with Checkpointer(tmp_path / "with no monitor", {"weights": torch.ones(3)}) as ckpt:
        ckpt.save(1).wait()
    ckpt = ckpt_service.Checkpointer(tmp_path / "on ray", {"weights": torch.ones(3)})
    with ckpt, pytest.raises(CheckpointError, match=r"0 MB is free\. Set Staging"):
        ckpt.save(1).wait()


@contextmanager
def no_descriptors(pid):
    """It keeps those that it has."""
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def test_too_few_file_descriptors_fail_a_save_or_a_restore_and_the_next_works(cpu_ranks, tmp_path):
    def scenario(rank):
        state, message = {"weights": torch.ones(3)}, r"Too many open files \(raise the limit"
        with ckpt_service.Checkpointer(tmp_path, state) as ckpt:  # on Ray, so that the keeper has a process
            ckpt.restore(ckpt.save(1).wait().path)
            state["weights"] += 1
            with no_descriptors(ckpt._rank.session.keeper.process.pid), pytest.raises(CheckpointError, match=message):
                ckpt.save(2).wait()
            with no_descriptors(os.getpid()):
                for read in (ckpt.restore, lambda: load(tmp_path)):
                    with pytest.raises(CheckpointError, match=message):
                        read()
            ckpt.save(2).wait()
        return load(tmp_path)["weights"].tolist()

    assert cpu_ranks(1, scenario) == [[2, 2, 2]]
