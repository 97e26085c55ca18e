"""The public interface without the seconds that it takes to start actors.

One rank has its services on threads of its own process, and needs no Ray. Several share one actor that stays up.
"""

import torch.distributed as dist

from ckpt_service import RunClient
from ckpt_service.protocol import names
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.settings import Settings
from ckpt_service.rank.checkpointer import JoinedCheckpointer
from ckpt_service.rank.rank import Rank
from tests.support.cluster.hosted import HostedTransport

TRANSPORT = InProcessTransport()


def _transport():
    return HostedTransport() if dist.is_initialized() and dist.get_world_size() > 1 else TRANSPORT


def Checkpointer(url, state, init_from=None, process_group=None, **options):
    return JoinedCheckpointer(Rank.join(_transport(), Settings.of(url, **options), state, init_from, process_group))


def connect(url, **options):
    client = RunClient(url, **options).__enter__()
    client._transport = _transport()
    return client


def keepers(url):
    """Those that may hold snapshots of the run."""
    return _transport().names(names.keeper_prefix(str(url), with_memory=True))


def saved_at(url, state):
    with Checkpointer(url, state) as ckpt:
        return ckpt.save(1).wait().path
