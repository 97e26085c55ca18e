"""The zoo's model in an engine of each kind, and its whole state as DeepSpeed gathers it."""

import torch
from torch import nn

from tests.support import zoo

_OPTIONS = {
    "bf16": {"bf16": {"enabled": True}},
    # The scale overflows at first, and then doubles and overflows by turns.
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 15, "loss_scale_window": 2, "hysteresis": 2}},
    "fp32grads": {"data_types": {"grad_accum_dtype": "fp32"}},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "accumulate": {"gradient_accumulation_steps": 3},
}
_ZERO_OPTIONS = {
    "offload": {"offload_optimizer": {"device": "cpu"}},
    "pinned": {"offload_optimizer": {"device": "cpu", "pin_memory": True}},
    "params": {"offload_param": {"device": "cpu"}},
    "shuffled": {"round_robin_gradients": True, "parameter_alignment": True},
    "subgroups": {"sub_group_size": 40},
}


def config_of(layout, **more):
    """`layout` is a stage and its options, as in "zero2-bf16-offload"."""
    stage, *options = layout.split("-")
    # At stage 3 the biases stay gathered, and the matrices do not.
    zero = {"stage": int(stage[-1]), "stage3_param_persistence_threshold": 20}
    zero |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 100}
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_clipping": 1.0, "zero_force_ds_cpu_optimizer": False}
    for option in options:
        zero |= _ZERO_OPTIONS.get(option, {})
        config |= _OPTIONS.get(option, {})
    return config | {"zero_optimization": zero, "zero_allow_untested_optimizer": True} | more


def groups_of(model):
    decayed = [one for one in model.parameters() if one.ndim > 1]
    return [{"params": decayed}, {"params": [one for one in model.parameters() if one.ndim <= 1], "weight_decay": 0.0}]


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Job:
    """With "own" the optimizer and the scheduler are DeepSpeed's, and otherwise torch's."""

    def __init__(self, rank, layout, seed=0, model=zoo.Net, **config):
        import deepspeed

        options = layout.split("-")
        torch.manual_seed(seed)
        model = model().to(rank.device)
        if "frozen" in options:
            model.blocks[0].up.requires_grad_(False)
        config = config_of(layout, **config)
        if "own" in options:
            config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.01}}
            config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}}
            given = {"model_parameters": groups_of(model)}
        elif "untrained" in options:
            given = {}
        elif "sgd" in options:
            given = {"optimizer": torch.optim.SGD(groups_of(model), 0.1, momentum=0.9), "lr_scheduler": schedule}
        else:
            given = {"optimizer": zoo.adamw(groups_of(model)), "lr_scheduler": schedule}
        self.engine, *_ = deepspeed.initialize(model=model, config=config, **given)
        self.state = {"model": self.engine}
        self._rank = rank

    def loss(self, number):
        generator = torch.Generator().manual_seed(1000 * self._rank.number + number)
        words = torch.randint(zoo.WORDS, (6,), generator=generator).to(self._rank.device)
        return nn.functional.cross_entropy(nn.functional.dropout(self.engine(words).float(), 0.1), words.roll(1))

    def take_batch(self):
        """The engine's own count picks the batch."""
        loss = self.loss(self.engine.micro_steps)
        self.engine.backward(loss)
        self.engine.step()
        return loss.item()

    def train(self, steps):
        losses = [self.take_batch() for _ in range(steps * self.engine.gradient_accumulation_steps())]
        # DeepSpeed makes its views of the moments when only the first group has any.
        getattr(self.engine.optimizer, "_relink_hp_params_optimizer_state", int)()
        return losses

    def counters(self):
        engine = self.engine
        scale = engine._get_optimizer_loss_scale()
        return engine.global_steps, engine.global_samples, engine.skipped_steps, scale, engine.get_lr()

    def working(self):
        """The weights that a forward pass reads."""
        import deepspeed

        module = self.engine.module
        with deepspeed.zero.GatheredParameters(list(module.parameters())):
            return {name: zoo.full(parameter) for name, parameter in module.named_parameters()}

    def masters(self):
        """This rank's, as they lie in memory."""
        return dict(enumerate(zoo.full(master) for master in self.engine.basic_optimizer.state))

    def whole(self):
        """The masters and the moments, in the form of `zoo.whole`. It is for stages 1 to 3."""
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        found = {}
        for name, parameter in self.engine.module.named_parameters():
            found[name] = zoo.full(safe_get_full_fp32_param(parameter))
            for field in ("exp_avg", "exp_avg_sq"):
                found[f"{name}/{field}"] = zoo.full(safe_get_full_optimizer_state(parameter, field))
            steps = {float(state["step"]) for state in self.engine.basic_optimizer.state.values()}
            (found[f"{name}/step"],) = map(torch.tensor, steps)
        return found | {name: zoo.full(buffer) for name, buffer in self.engine.module.named_buffers()}
