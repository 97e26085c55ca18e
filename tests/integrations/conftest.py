import sys

import pytest
from torch.distributed import checkpoint as stock

from ckpt_service.integrations import dcp, plugin
from tests.support import local, table
from tests.support.frameworks.dcp import close_services


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, no_save_is_deferred):
    monkeypatch.setattr(plugin, "default_transport", lambda: local.TRANSPORT)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Accelerate keeps its device and its precision for the life of a process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def opened():
    """The ranks that plug-ins have opened."""
    with table.noting_ranks() as ranks:
        yield ranks


@pytest.fixture
def cold():
    """Leave no service of DCP's functions to the next test."""
    yield
    close_services()


@pytest.fixture(params=[dcp, stock], ids=["ours", "stock"])
def writer(request):
    return request.param
