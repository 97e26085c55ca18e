import pytest

from tests.support.stores.gated import Gate


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
