"""The present timeout of a process group's collectives. This touches the private interface of torch's groups."""

import math
import weakref

import torch.distributed as dist


class GroupTimeout:
    """Implements `Limit`. A call takes a few microseconds, on any thread. It does not keep the group alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)

    def __call__(self) -> float:
        if (group := self._group()) is None:
            return math.inf
        options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
        return min((item._timeout.total_seconds() for item in options if item), default=math.inf)
