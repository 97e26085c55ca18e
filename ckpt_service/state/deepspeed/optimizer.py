"""An engine's optimizer in the form of one of torch's.

At stage 3 its groups list no tensors between steps. And DeepSpeed picks one of three Adams by the device and the
offload, which differ only in how they keep the same numbers. Each is stored as torch's, so that all load each other's.
"""

from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

from ckpt_service.errors import CheckpointError
from ckpt_service.state.deepspeed import kinds
from ckpt_service.state.deepspeed.partitions import master_groups
from ckpt_service.state.optimizers.views import StandIn, saves_itself

_CPU_ADAM = "DeepSpeedCPUAdam"
# Settings of torch's Adam that DeepSpeed's do not have: those that only choose a kernel, and those that they lack.
_KERNELS = ("foreach", "fused", "capturable", "differentiable")
_VARIANTS = ("amsgrad", "maximize", "decoupled_weight_decay")
# And the other way round. A group's "step" is never counted up.
_UNSAVED = ("step", "bias_correction", "amsgrad")
# Below this a power of a beta no longer changes its correction in fp32.
_NEGLIGIBLE = 1e-9


def optimizer_of(key: str, engine: Any) -> Optimizer:
    stepper = kinds.stepper_of(engine)
    if _is_adam(stepper):
        return _AdamStandIn(engine)
    if not engine.zero_optimization_partition_weights():
        return stepper
    if saves_itself(stepper):
        raise CheckpointError(
            f"state[{key!r}] trains with a {type(stepper).__name__}, which has a state_dict of its own. That is "
            "supported only below ZeRO stage 3"
        )
    return _EngineStandIn(engine)


class _EngineStandIn(StandIn):
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        stepper = kinds.stepper_of(engine)
        self.kind = type(stepper)
        self.defaults = stepper.defaults
        self.state = stepper.state
        groups = zip(stepper.param_groups, master_groups(engine), strict=True)
        self.param_groups = [group | {"params": masters} for group, masters in groups]

    def real(self) -> Any:
        return kinds.stepper_of(self._engine)

    def write_back(self) -> None:
        for live, group in zip(self.real().param_groups, self.param_groups, strict=True):
            live.update(group, params=live["params"])


class _AdamStandIn(_EngineStandIn):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        stepper = kinds.stepper_of(engine)
        self.kind = Adam
        if stepper.adam_w_mode:
            self.kind = AdamW
        for group in self.param_groups:
            _drop(group, _UNSAVED)
        states = {owner: dict(fields) for owner, fields in stepper.state.items() if fields}
        for together in self._counted_together(states):
            steps = max(fields["step"] for fields in together)
            for fields in together:
                fields["step"] = fields["step"] or steps
        self.state = {owner: fields | {"step": _as_torchs(fields["step"])} for owner, fields in states.items()}  # type: ignore[assignment]

    def lacks(self, settings: dict[str, Any]) -> list[str]:
        found = [name for name in _VARIANTS if settings.get(name)]
        return [name for name in found if not (name == "decoupled_weight_decay" and self.kind is AdamW)]

    def write_back(self) -> None:
        stepper = self.real()
        for group in self.param_groups:
            _drop(group, (*_KERNELS, *_VARIANTS, "step"))
        super().write_back()
        stepper.state.clear()
        stepper.state.update({owner: fields | {"step": int(fields["step"])} for owner, fields in self.state.items()})
        for together in self._counted_together(stepper.state):
            steps = max(fields["step"] for fields in together)
            for fields in [fields for fields in together if fields["step"] == steps][:-1]:
                fields["step"] = 0
        if any(owner.is_cpu for owner in stepper.state):
            _recount(stepper)

    def _counted_together(self, states: dict[Any, Any]) -> list[list[dict[str, Any]]]:
        """Group the states of which FusedAdam counts only the last, so that the others' steps stay at zero."""
        if not kinds.is_a(self.real(), "FusedAdam"):
            return []
        groups = ([states[one] for one in group["params"] if one in states] for group in self.real().param_groups)
        return list(filter(None, groups))


def _is_adam(stepper: Any) -> bool:
    is_deepspeeds = kinds.is_a(stepper, "FusedAdam") or kinds.is_a(stepper, _CPU_ADAM)
    return is_deepspeeds and all(group["bias_correction"] for group in stepper.param_groups)


def _as_torchs(step: int) -> torch.Tensor:
    return torch.tensor(step, dtype=torch.float32, device="cpu")


def _drop(group: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        group.pop(name, None)


def _recount(stepper: Any) -> None:
    """Take the kernel for CPUs through the steps so far, with no weights.

    It multiplies up the powers of the betas from step to step, and after a jump it computes them afresh. The two round
    differently, so a resumed run would drift from an unbroken one.
    """
    steps = max(fields["step"] for fields in stepper.state.values())
    betas = stepper.param_groups[-1]["betas"]
    if max(betas) ** steps < _NEGLIGIBLE:
        return
    zero = torch.zeros(1, device="cpu")
    for step in range(steps + 1):
        if kinds.is_a(stepper, _CPU_ADAM):
            stepper.ds_opt_adam.adam_update(stepper.opt_id, step, 0.0, *betas, 1.0, 0.0, False, *[zero] * 4)
        else:
            stepper.multi_tensor_adam(1, zero, [[zero]] * 4, 0.0, *betas, 1.0, step, stepper.adam_w_mode, 0, 0.0)
