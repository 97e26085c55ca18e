import pytest

from ckpt_service.integrations import plugin
from ckpt_service.rank.rank import Rank
from tests.support import local


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(plugin, "default_transport", lambda: local.TRANSPORT)


@pytest.fixture
def opened(monkeypatch):
    """The ranks that plug-ins have opened."""
    ranks, join = [], Rank.join
    monkeypatch.setattr(Rank, "join", lambda *args: ranks.append(join(*args)) or ranks[-1])
    return ranks
