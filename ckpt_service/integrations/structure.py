"""What a callback may change in a model while it trains, and no state dict has: what is frozen, and what is trained."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from ckpt_service.state.deepspeed.kinds import is_wrapper, layers_of
from ckpt_service.state.modules.tree import without_wrappers

_SWITCHES = ("training", "track_running_stats")


class Structure:
    """Only what has changed since this was made is saved. So a job may still be started with other settings."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], switches: Sequence[str] = _SWITCHES) -> None:
        self._parameters = {without_wrappers(name): one for name, one in model.named_parameters()}
        self._names = {id(one): name for name, one in self._parameters.items()}
        self.optimizers = optimizers
        self._switches = {f"{name}:requires_grad": (one, "requires_grad") for name, one in self._parameters.items()}
        for name, module in model.named_modules():
            for switch in switches:
                if hasattr(module, switch):
                    self._switches[f"{without_wrappers(name)}:{switch}"] = module, switch
        self._first_switches = self._present_switches()
        self._first_groups = self._groups()

    def state_dict(self) -> dict[str, Any]:
        switches = {name: on for name, on in self._present_switches().items() if on != self._first_switches[name]}
        groups = self._groups()
        if groups == self._first_groups:
            return {"switches": switches, "groups": None}
        return {"switches": switches, "groups": groups}

    def settings(self) -> str:
        """Spell the optimizers' settings, to compare them."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return repr([{name: item for name, item in group.items() if name != "params"} for group in groups])

    def adopt(self, state: dict[str, Any], undo: ExitStack) -> None:
        """Take a saved structure on, before the restore is planned. What does not fit is left for that to report."""
        undo.callback(self._switch, self._present_switches())
        self._switch(self._first_switches | state["switches"])
        wanted = state["groups"] or self._first_groups
        for optimizer, groups, present in zip(self.optimizers, wanted, self._groups(), strict=False):
            if any(map(is_wrapper, layers_of(optimizer, "optimizer"))):
                continue  # DeepSpeed has made flat tensors of its groups
            if groups != present and all(name in self._parameters for group in groups for name in group):
                self._regroup(optimizer, groups, undo)

    def _regroup(self, optimizer: Any, groups: list[list[Any]], undo: ExitStack) -> None:
        """The restore gives each group its settings."""
        live = optimizer.param_groups
        undo.callback(live.__setitem__, slice(None), list(live))
        undo.callback(optimizer.state.update, dict(optimizer.state))
        live[:] = [optimizer.defaults | {"params": [self._parameters[name] for name in names]} for names in groups]
        trained = {id(one) for group in live for one in group["params"]}
        for parameter in [one for one in optimizer.state if id(one) not in trained]:
            del optimizer.state[parameter]

    def _groups(self) -> list[list[list[str | None]]]:
        return [
            [[self._names.get(id(one)) for one in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.optimizers
        ]

    def _present_switches(self) -> dict[str, bool]:
        return {name: getattr(owner, switch) for name, (owner, switch) in self._switches.items()}

    def _switch(self, wanted: dict[str, bool]) -> None:
        for name, (owner, switch) in self._switches.items():
            if getattr(owner, switch) != wanted[name]:
                setattr(owner, switch, wanted[name])
