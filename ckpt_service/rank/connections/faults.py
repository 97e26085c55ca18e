"""Telling an error that is a rank's own from one that only follows from the loss of another rank."""

import re

import torch.distributed as dist

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.protocol.messages.faults import TERMINATED_STATUS, Fault, FaultKind

# Gloo raises a plain RuntimeError, and so does NCCL in places.
_TRANSPORT = re.compile(r"gloo|NCCL communicator was aborted|ncclRemoteError", re.IGNORECASE)
_MISSING_RANK = re.compile(r"without joining it|did not join|the job is ending: rank")
_MAX_CHAIN = 16


def is_transport_error(error: BaseException) -> bool:
    """Whether a collective has failed, which is more likely the effect of another rank's end than a cause."""
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(_TRANSPORT.search(str(error)))
    )


def fault_of(error: BaseException) -> Fault:
    """Go by the first error of a chain. A framework may wrap it, and a `finally` may fail in a collective after it."""
    text = str(as_checkpoint_error(error))
    chain = [error]
    while len(chain) < _MAX_CHAIN and (earlier := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(earlier)
    if isinstance(error, CheckpointError):
        if _is_effect(error):
            return Fault(FaultKind.EFFECT, text)
        return Fault(FaultKind.SHARED, text)
    if _is_effect(chain[-1]):
        return Fault(FaultKind.EFFECT, text)
    own = next(one for one in chain if not _is_effect(one))
    return Fault(FaultKind.OWN, str(as_checkpoint_error(own)))


def _is_effect(error: BaseException) -> bool:
    if isinstance(error, CheckpointError):
        return isinstance(error, ServiceError) or bool(_MISSING_RANK.search(str(error)))
    if isinstance(error, SystemExit):
        return error.code == TERMINATED_STATUS
    return isinstance(error, KeyboardInterrupt) or is_transport_error(error)
