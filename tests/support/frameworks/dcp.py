"""What the tests of DCP's functions share."""

import torch

from ckpt_service.integrations import dcp

EXACT = {"rtol": 0, "atol": 0}


def close_services():
    while dcp._services:
        dcp._services.pop().rank.close()


def nested(seed):
    torch.manual_seed(seed)
    lists = [torch.rand(2), {"inner": torch.rand(1), "n": seed}, [seed, seed]]
    return {
        "w": torch.rand(3, 4).t(),
        "a": {"b": torch.rand(5).bfloat16(), 7: seed, "pair": (torch.rand(2), seed)},
        "l": lists,
    }
