"""The model that the benchmarks train: a Hugging Face Llama, with FSDP2 on one rank, AdamW and gradient clipping."""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.ports import free_port

CONTEXT = 512


def llama(layers, width):
    """With 22 layers of width 2048 it has TinyLlama's shape, and 1.1B parameters."""
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 512)}
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": width * 125 // 8}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **heads, **sizes))


class Workload:
    def __init__(self, layers, width, is_trained=True, dtype=torch.float32):
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", 0) if self.on_gpu else torch.device("cpu")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        # DCP's background save needs a CPU back end.
        dist.init_process_group("cpu:gloo,cuda:nccl" if self.on_gpu else "gloo", rank=0, world_size=1)
        with self.device:
            self.model = llama(layers, width).to(dtype)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if self.on_gpu else None))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.set_batch(1)
        if is_trained:
            self.step()
            self.nbytes = sum(tensor.nbytes for tensor in self.tensors())
            self._remembered = [torch.empty_like(tensor) for tensor in self.tensors()]

    def fingerprint(self):
        """For comparing with another process."""
        return hash(tuple(tensor.view(torch.int32).sum().item() for tensor in self.tensors()))

    def tensors(self):
        """The weights and both moments."""
        moments = (self.optimizer.state[p][key] for p in self.model.parameters() for key in ("exp_avg", "exp_avg_sq"))
        return [tensor.detach().to_local() for tensor in (*self.model.parameters(), *moments)]

    def remember(self):
        torch._foreach_copy_(self._remembered, self.tensors())
        self._remembered[-1].sum().item()  # waits for that copy

    def restored_s(self, restore):
        """Time a restore of the state that was last remembered, and compare."""
        torch._foreach_zero_(self.tensors())
        self.tensors()[-1].sum().item()
        began = time.perf_counter()
        restore()
        seconds = time.perf_counter() - began
        if not all(map(torch.equal, self.tensors(), self._remembered)):
            raise SystemExit("other values were restored than were saved")
        return seconds

    def peak_gpu_bytes(self, work):
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() if self.on_gpu else 0

    def use(self, batch_size):
        self.set_batch(batch_size)
        self.timed(2)
        self.step_s = self.timed(4) / 4

    def set_batch(self, size):
        self.batch = torch.randint(self.model.config.vocab_size, (size, CONTEXT), device=self.device)

    def calibrate(self, step_s):
        """The size of batch with which a step takes about `step_s`."""
        self.set_batch(32 if self.on_gpu else 1)
        for _ in range(3):
            self.step()
            self.set_batch(max(1, round(len(self.batch) * step_s / (self.timed(2) / 2))))
        return len(self.batch)

    def step(self, before_update=None):
        loss = self.model(self.batch, labels=self.batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        if before_update:
            before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def timed(self, steps):
        began = time.perf_counter()
        for _ in range(steps):
            self.step()
        return time.perf_counter() - began
