"""`follower.py URL LOG [STALLS]` follows a job whose weights count its steps, and logs each version that it reads."""

import json
import os
import signal
import sys

import torch

from ckpt_service import CheckpointError, follow

if __name__ == "__main__":
    url, log, *stalls = sys.argv[1:]
    model = torch.nn.Linear(5, 6, bias=False)
    for version in follow(url, lease_s=2 if stalls else 300):
        if stalls and stalls.pop():
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            version.load_into(model)
            read = [model.weight, *(tensor for _, tensor in version.tensors())]
            values = torch.cat(read).unique().tolist()
        except CheckpointError as error:
            values = str(error)
        with open(log, "a") as file:
            print(json.dumps([version.step, version.tier, values]), file=file)
