"""A small awkward model in every layout, and its whole state as stock PyTorch gathers it."""

import re
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH, HIDDEN = 13, 7, 10


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.register_buffer("scale", torch.rand(WIDTH) + 0.5)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh()) * self.scale.to(hidden.dtype)


class Net(nn.Module):
    """Sizes that divide by nothing, a tied head, and blocks of one shape, so that a swap shows."""

    def __init__(self, words=WORDS, hidden=HIDDEN):
        super().__init__()
        self.embed = nn.Embedding(words, WIDTH)
        self.blocks = nn.Sequential(Block(hidden), Block(hidden))
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.head = nn.Linear(WIDTH, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, words):
        return self.head(self.blocks(self.embed(words)) * self.gain)


_FSDP1 = {
    "": {},
    "orig": {"use_orig_params": True},
    "gradop": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "noshard": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    "hybrid": {"sharding_strategy": ShardingStrategy.HYBRID_SHARD},
    "zero2": {"sharding_strategy": ShardingStrategy._HYBRID_SHARD_ZERO2},
    "mixed": {"mixed_precision": fsdp.MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)},
    "offload": {"cpu_offload": fsdp.CPUOffload(offload_params=True)},
}


def wrap(rank, model, layout, units=(Block,)):
    """`layout` is a family and its options, as in "fsdp1-gradop-orig" or "fsdp2-tp"."""
    family, *options = layout.split("-")
    blocks = [module for module in model.modules() if isinstance(module, units)]
    if family == "fsdp1":
        arguments = {name: value for option in options for name, value in _FSDP1.get(option, {}).items()}
        if "hybrid" in options or "zero2" in options:
            arguments["device_mesh"] = rank.mesh(2, rank.size // 2, names=("replicate", "shard"))
        if "ignored" in options:
            arguments["ignored_modules"] = [blocks[0].down.to(rank.device)]
        if "bf16" in options:
            arguments["mixed_precision"] = fsdp.MixedPrecision(torch.bfloat16)
        return FSDP1(model, auto_wrap_policy=ModuleWrapPolicy(units), device_id=rank.device, **arguments)
    if "meta" not in options:
        model.to(rank.device)
    if family == "ddp":
        return DistributedDataParallel(model)
    if family == "fsdp2":
        arguments = {"mesh": rank.mesh(rank.size)}
        if "hsdp" in options:
            arguments["mesh"] = rank.mesh(2, rank.size // 2, names=("replicate", "shard"))
        if "tp" in options:
            mesh = rank.mesh(rank.size // 2, 2, names=("dp", "tp"))
            arguments["mesh"] = mesh["dp"]
            for block in blocks:
                parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if "offload" in options:
            arguments["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=rank.device.type == "cuda")
        if "mixed" in options:
            arguments["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*blocks, model):
            fully_shard(module, reshard_after_forward="kept" not in options, **arguments)
        if "meta" in options:
            model.to_empty(device=rank.device)
    return model


@dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def loss(self, step):
        """Every rank gets the same batch, so that replicas which nothing synchronises stay equal."""
        words = torch.randint(WORDS, (6,), generator=torch.Generator().manual_seed(step)).to(self.device)
        return nn.functional.cross_entropy(self.model(words).float(), words.roll(1))

    def train(self, *steps):
        losses = []
        for step in steps:
            self.optimizer.zero_grad()
            loss = self.loss(step)
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def whole(self):
        return whole(self.model, self.optimizer)


def adamw(parameters):
    # foreach cannot mix the meshes of FSDP over TP.
    return torch.optim.AdamW(parameters, lr=0.01, foreach=False)


def build(rank, layout, seed=0, optimizer=adamw, model=Net):
    torch.manual_seed(seed)
    with torch.device("meta" if "meta" in layout else "cpu"):
        net = model()
    net = wrap(rank, net, layout)
    return Job(net, optimizer(net.parameters()), rank.device)


def clean(name):
    return re.sub(r"^module\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.", "", name)


def full(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu().clone()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().cpu().clone()


def whole(model, optimizer=None):
    """{name: tensor} and {"name/key": optimizer state}, on the CPU. Uses nothing of ckpt-service."""
    states = optimizer.state if optimizer else {}
    if not FSDP1.fsdp_modules(model):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
        found = {clean(name): full(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        for name, parameter in model.named_parameters():
            for key, item in states.get(parameter, {}).items():
                found[f"{clean(name)}/{key}"] = full(item) if torch.is_tensor(item) else item
        return found

    def gathered():
        with FSDP1.summon_full_params(model, writeback=False):
            return {clean(name): full(tensor) for name, tensor in model.named_parameters()}

    found = gathered() | {clean(name): full(tensor) for name, tensor in model.named_buffers()}
    # Stock optim_state_dict is wrong on CPU. So each kind of state takes a turn in the parameters' place.
    keys = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(keys, {key for state in states.values() for key in state})
    kept = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    for key in sorted(set().union(*keys)):
        for parameter, _ in kept:
            parameter.data.copy_(torch.as_tensor(states.get(parameter, {}).get(key, torch.nan)))
        for name, tensor in gathered().items():
            if not tensor.isnan().all():
                found[f"{name}/{key}"] = (
                    tensor.unique().squeeze() if key in ("step", "mu_product", "eta", "mu") else tensor
                )
    for parameter, values in kept:
        parameter.data.copy_(values)
    return found


def from_load(loaded):
    """What `load` gives, in the form of `whole`, by way of an unwrapped model and a plain optimizer."""
    model = Net()
    optimizer = adamw(model.parameters())
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    return whole(model, optimizer)


def averaged(wholes):
    """The mean of the weights, and the last one's optimizer state."""
    found = dict(wholes[-1])
    for name in found:
        if "/" not in name:
            is_constant = torch.stack([one[name] == found[name] for one in wholes]).all(0)
            found[name] = found[name].where(is_constant, sum(one[name] for one in wholes) / len(wholes))
    return found


def resized(saved, live):
    """What is saved where the two overlap. Elsewhere, the live weights and zeros for the optimizer's state."""
    found = dict(saved)
    for name, item in saved.items():
        if torch.is_tensor(item):
            found[name] = torch.zeros_like(live[name]) if "/" in name else live[name].clone()
            both = tuple(slice(min(pair)) for pair in zip(item.shape, live[name].shape, strict=True))
            found[name][both] = item[both]
    return found


def assert_same(found, expected):
    """Bit for bit."""
    assert found.keys() == expected.keys()
    assert found, "there is nothing to compare"
    for name, item in expected.items():
        if torch.is_tensor(item):
            assert (name, found[name].dtype, found[name].shape) == (name, item.dtype, item.shape)
            assert torch.equal(_bytes(found[name]), _bytes(item)), f"{name}: {found[name]} is not {item}"
        else:
            assert found[name] == item, name


def _bytes(tensor):
    return tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
