"""One Ray cluster, one S3 server and one set of ranks for each size serve the whole suite."""

import functools
import gc
import multiprocessing
import os
import uuid
from contextlib import suppress
from pathlib import Path

# Nothing in the tests may call out of this machine.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
_PATHS = str(Path(__file__).parents[1]), str(Path(__file__).parent / "support/site"), os.getenv("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
os.environ.pop("RAY_ADDRESS", None)
# Hundreds of processes import the package, and none of them needs more than one thread for its arithmetic.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Ray would make its actors give way to the other tests, until they miss their heartbeats.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112

import psutil
import pytest
import ray
import torch

from ckpt_service.protocol.coordinator.saving import tier_save
from tests.support import loader_workers, sweeps
from tests.support.cluster import hosted
from tests.support.cluster.nodes import unended_actors
from tests.support.ranks import Pools
from tests.support.stores import s3
from tests.support.waiting import until

pytest.register_assert_rewrite("tests.support.zoo")
# From Python 3.14 on, each worker of each loader would make its imports anew. Some tests ask for that.
multiprocessing.set_start_method("fork", force=True)

_POOLS, _RANKS = pytest.StashKey[Pools](), pytest.mark.xdist_group("ranks")
_PATIENT_S = 60.0


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    made = yield
    if isinstance(made, list):
        sweeps.thin_out(made)
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # One process of the suite keeps the ranks warm. On a GPU, whose host has cores to spare, each does.
    for item in items:
        if "pools" in item.fixturenames and not item.get_closest_marker("gpu"):
            item.add_marker(_RANKS)
    gc.freeze()  # or each full collection goes over all that torch has imported
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_runtest_teardown(item, nextitem):
    # Idle, the warm ranks and their services take half a core from the tests that follow the group.
    is_last = _RANKS.mark in item.own_markers and nextitem and _RANKS.mark not in nextitem.own_markers
    if is_last and item.config.getoption("loadgroup", False):
        item.config.stash[_POOLS].close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster():
    ray.init(
        "local",
        num_cpus=8,
        include_dashboard=False,
        object_store_memory=256 << 20,
        _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False}
        | {"enable_metrics_collection": False, "task_events_report_interval_ms": 0},  # idle actors would spend a core
    )
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def pools(cluster, tmp_path_factory, pytestconfig):
    pools = pytestconfig.stash[_POOLS] = Pools(tmp_path_factory)
    yield pools
    pools.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def ranks(pools, device):
    """`ranks(n, function, *args)` calls `function(rank, *args)` on n real ranks, over gloo or NCCL."""
    return lambda size, function, *args: pools.run(size, device, function, *args)


@pytest.fixture
def cpu_ranks(pools):
    return lambda size, function, *args: pools.run(size, "cpu", function, *args)


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return str(tmp_path / "run") if request.param == "folder" else request.getfixturevalue("s3_url")


@pytest.fixture
def nothing_left(cluster):
    """No actor, process or reservation of the test outlives it."""

    def surviving():
        return [(actor["ActorClassName"], pid) for actor in actors if (pid := actor["Pid"]) and psutil.pid_exists(pid)]

    # With the dead, whose process ids other processes may have by now.
    before = ray._private.state.actors()
    yield
    actors = [actor for name, actor in ray._private.state.actors().items() if name not in before]
    assert [actor for name, actor in unended_actors().items() if name not in before] == []
    with suppress(AssertionError):
        until(lambda: not surviving())
    assert surviving() == []
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


@pytest.fixture
def no_save_is_deferred(request, monkeypatch):
    """Have the coordinators of `local` wait for a small save, however slow the disk, so that each keeps its step."""
    if "pools" in request.fixturenames:
        request.addfinalizer(functools.partial(hosted.wait_for_small_saves, tier_save._SMALL_S))
        hosted.wait_for_small_saves(_PATIENT_S)
    monkeypatch.setattr(tier_save, "_SMALL_S", _PATIENT_S)


@pytest.fixture
def placed(device):
    return {"resources_per_worker": {"GPU": 0.25 if device == "cuda" else 0}}


@pytest.fixture
def tiny_llama(tmp_path):
    """The default model's architecture at a size for CI, with a tokenizer of bytes."""
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 30, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=384, tie_word_embeddings=True, **sizes)).save_pretrained(tmp_path / "tiny")
    ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture(autouse=True)
def end_loader_workers():
    with loader_workers.ended():
        yield
