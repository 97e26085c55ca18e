"""What DeepSpeed keeps of a process group, which would stand in the way of the next one in the same process."""

import importlib
import sys


def forget_engines() -> None:
    """Call it between process groups. It leaves DeepSpeed as it is in a process that has yet to make an engine."""
    if groups := sys.modules.get("deepspeed.utils.groups"):
        importlib.reload(groups)  # its globals are the process groups that it has made
    if offload := sys.modules.get("deepspeed.runtime.zero.parameter_offload"):
        offload.FWD_MODULE_STACK.clear()  # it would keep the old model alive
        # At stage 3 the ranks compare the serial numbers of their modules and parameters.
        offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__ = ([0],)
        offload.Init.param_id = 0
