"""The models that the benchmarks train: two of Hugging Face's, with FSDP2 on one rank, AdamW and gradient clipping."""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.support.ports import free_port

CONTEXT = 512
# The mixture of experts takes passes of this many sequences and words. Launching its kernels is the limit.
MOE_BATCH = 5, 2048


def llama(layers, width):
    """With 22 layers of width 2048 it has TinyLlama's shape, and 1.1B parameters."""
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 512)}
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": width * 125 // 8}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **heads, **sizes))


def moe(layers, width):
    """A Qwen3 mixture of experts. With 16 layers of width 1024 it has 1.05B parameters."""
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 256)}
    sizes = {"hidden_size": width, "moe_intermediate_size": width // 2, "vocab_size": width * 100_000 // 1024}
    experts = {"num_experts": 32, "num_experts_per_tok": 4}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=layers, use_cache=False, **heads, **sizes, **experts))


# Each with the layers and the width that make about 13 GB of state.
MODELS = {"llama": (llama, 22, 2048), "moe": (moe, 16, 1024)}


class Workload:
    def __init__(self, layers, width, is_trained=True, dtype=torch.float32, model="llama"):
        self.name = model
        self.passes = 1
        self.on_gpu = torch.cuda.is_available()
        if self.on_gpu:
            self.device = torch.device("cuda", 0)
            backend = "cpu:gloo,cuda:nccl"  # DCP's background save needs a CPU back end
            compute_dtype = torch.bfloat16
        else:
            self.device = torch.device("cpu")
            backend = "gloo"
            compute_dtype = None
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        dist.init_process_group(backend, rank=0, world_size=1)
        with self.device:
            self.model = MODELS[model][0](layers, width).to(dtype)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(compute_dtype))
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
        if not self.on_gpu:
            work()
            return 0
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()

    def use(self, size):
        self.set_batch(size)
        self.timed(2)
        self.step_s = self.timed(4) / 4

    def set_batch(self, size):
        """Give the Llama so many sequences, or the mixture of experts so many passes."""
        shape = size, CONTEXT
        if self.name == "moe":
            self.passes = size
            shape = MOE_BATCH if self.on_gpu else (1, CONTEXT)
        self.batch = torch.randint(self.model.config.vocab_size, shape, device=self.device)

    def calibrate(self, step_s):
        """Find the size with which a step takes about `step_s`."""
        size = 32 if self.on_gpu and self.name == "llama" else 1
        for _ in range(2):
            self.set_batch(size)
            self.step()
            size = max(1, round(size * step_s / (self.timed(2) / 2)))
        return size

    def step(self, before_update=None):
        for _ in range(self.passes):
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
