"""Which cores share a NUMA node with a GPU."""

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

PCI_DEVICES = Path("/sys/bus/pci/devices")


@functools.cache
def cpus_near(device: torch.device) -> set[int] | None:
    """Give those that this process may use. None if that is all of them or none, or if the host does not say."""
    card: Any = torch.cuda.get_device_properties(device)
    allowed = os.sched_getaffinity(0)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    with suppress(OSError, ValueError):
        mask = int((PCI_DEVICES / address / "local_cpus").read_text().replace(",", ""), 16)
        near = {cpu for cpu in allowed if mask >> cpu & 1}
        if near and near != allowed:
            return near
        return None
    return None
