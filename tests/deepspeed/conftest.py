import os

import pytest

from tests.support import deepspeed
from tests.support.ranks import Pools


@pytest.fixture(scope="package")
def deepspeed_pools(cluster, tmp_path_factory):
    if not (deepspeed.HOME.exists() or os.getenv("CI")):
        pytest.skip("DeepSpeed is missing: run `make .tools/deepspeed`")
    pools = Pools(tmp_path_factory, deepspeed.prepare)
    yield pools
    pools.close()


@pytest.fixture
def ranks(deepspeed_pools, device):
    return lambda size, function, *args: deepspeed_pools.run(size, device, function, *args)


@pytest.fixture
def cpu_ranks(deepspeed_pools):
    return lambda size, function, *args: deepspeed_pools.run(size, "cpu", function, *args)
