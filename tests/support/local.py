"""The public interface for tests that need no Ray: one rank runs on the in-process transport, and several on Ray."""

import torch.distributed as dist

import ckpt_service
from ckpt_service.protocol import names
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.settings import Settings
from ckpt_service.rank.checkpointer import as_checkpointer
from ckpt_service.rank.rank import Rank

TRANSPORT = InProcessTransport()


def _has_several_ranks():
    return dist.is_initialized() and dist.get_world_size() > 1


def Checkpointer(url, state, init_from=None, **options):
    if _has_several_ranks():
        return ckpt_service.Checkpointer(url, state, init_from=init_from, **options)
    return as_checkpointer(Rank.join(TRANSPORT, Settings.of(url, **options), state, init_from))


def connect(url):
    if _has_several_ranks():
        return ckpt_service.connect(url)
    client = ckpt_service.RunClient(url).__enter__()
    client._transport = TRANSPORT
    return client


def keepers(url):
    """Those that may hold snapshots of the run."""
    transport = ckpt_service.rank.checkpointer.ray_transport() if _has_several_ranks() else TRANSPORT
    return transport.names(names.keeper_prefix(str(url), with_memory=True))
