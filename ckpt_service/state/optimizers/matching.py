"""Matching a live optimizer's parameters and groups to the saved ones."""

import copy
import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ckpt_service.errors import abbreviate
from ckpt_service.format import format_name
from ckpt_service.state.modules.tree import ModuleTensor
from ckpt_service.state.optimizers.describe import class_name
from ckpt_service.state.optimizers.hyperparameters import progress_in, rates_of
from ckpt_service.state.optimizers.owners import Parameter
from ckpt_service.state.optimizers.stored import StoredOptimizer, fingerprint
from ckpt_service.state.optimizers.views import StandIn
from ckpt_service.state.restore_plan import RestorePlan

# Each group's tensors, each with its one member or with those of an FSDP1 unit.
Groups = list[list[tuple[Tensor, list[ModuleTensor]]]]

# These choose kernels or the algorithm, so a change is worth a note.
_VARIANTS = ("fused", "foreach", "capturable", "decoupled_weight_decay")
# Which of these settings an optimizer has tells its family, where a checkpoint does not name its class.
_TELLING = frozenset({"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "momentum_decay", "d", "ns_steps"})


class Matching:
    """`names` has the name that each parameter was saved under, and `saved` those of them that the checkpoint lists."""

    def __init__(
        self, plan: RestorePlan, key: str, optimizer: Optimizer, stored: StoredOptimizer, groups: Groups
    ) -> None:
        self.key = key
        self.optimizer = optimizer
        self.stored = stored
        self.groups = groups
        self._plan = plan
        self._group_of = {name: number for number, group in enumerate(stored.groups) for name in group.parameters}
        self._members = [[member for _, members in group for member in members] for group in groups]
        self.names = {member: self._saved_name(member) for members in self._members for member in members}
        if plan.converted:
            self._follow_conversions()
        self.saved = {member: name for member, name in self.names.items() if name in self._group_of}
        self.listed = {*self.names.values(), *((one.key, name) for one in self.names for name in one.names)}

    def is_same_kind(self) -> bool:
        stored = self.stored.groups
        own = class_name(self.optimizer)
        for group in [stored[at] for at in sorted(self._sources(list(self.saved)))] or stored[:1]:
            was = sorted(_TELLING & group.settings.keys())
            now = sorted(_TELLING & self.optimizer.param_groups[0].keys())
            if group.class_name is None and was != now:
                difference = f"saved with {was}, but {own} has {now}"
            elif group.class_name not in (None, own):
                difference = f"saved {group.class_name}, here {own}"
            elif group.class_name is None:
                break  # its groups are all of one optimizer
            else:
                continue
            self._plan.mismatch("another kind of optimizer", f"{self.key} ({difference})")
            return False
        return True

    def settings(self) -> list[dict[str, Any]]:
        """Report differences in what is trained, and return the settings that each group takes."""
        frozen = self.stored.frozen
        fields = self.stored.fields
        for member, name in self.names.items():
            is_trained = member.owner.requires_grad
            if is_trained and member not in self.saved:
                self._plan.mismatch(f"trained by {self.key} here, but not at the save", format_name(name))
            elif member in self.saved and frozen is not None and (name in frozen) == is_trained:
                if is_trained:
                    self._plan.note("frozen at the save, but not here", format_name(name))
                else:
                    self._plan.note("frozen here, but not at the save", format_name(name))
        found = []
        for number, members in enumerate(self._members):
            trained = [member for member in members if member.owner.requires_grad or self.names[member] in fields]
            found.append(self._settings_for(number, self._sources(trained) or self._sources(members)))
        return found

    def _sources(self, members: list[ModuleTensor]) -> set[int]:
        """Number the saved groups that these were in."""
        return {self._group_of[self.saved[member]] for member in members if member in self.saved}

    def _saved_name(self, member: ModuleTensor) -> Parameter:
        """Find the name that a parameter was saved under. A tied one has several."""
        aliases = self._plan.aliases
        names = [(member.key, name) for name in member.names]
        names += [(member.key, aliases[name]) for name in names if name in aliases]
        found = [name for name in dict.fromkeys(names) if name in self._group_of]
        if len(found) > 1:
            self._plan.note(
                f"tied here, and given the state in {self.key} of the first", abbreviate(map(format_name, found))
            )
        return (found or names)[0]

    def _follow_conversions(self) -> None:
        """A parameter whose module converts its old name takes the state at its place in its group, as in torch."""
        known = set(self.names.values())
        unknown = self._plan.converted - self._group_of.keys()
        for members, group in zip(self._members, self.stored.groups, strict=False):
            for member, old in zip(members, group.parameters, strict=False):
                if len(members) == len(group.parameters) and self.names[member] in unknown and old not in known:
                    label = f"{member.names[0]} (saved as {old[1]})"
                    self._plan.note(f"given the state at its place in {self.key}", label)
                    self.names[member] = old

    def _settings_for(self, number: int, sources: set[int]) -> dict[str, Any]:
        """Choose the settings of group `number`, from the saved groups that its parameters were in."""
        plan = self._plan
        key = self.key
        saved = self.stored.groups
        found = [saved[source].settings for source in sorted(sources or {number}) if source < len(saved)]
        live = self.optimizer.param_groups[number]
        if plan.hyperparameters == "live":
            found = [progress_in(settings, self.optimizer, live) for settings in found]
        origin = f"group {number} has parameters of the saved groups {sorted(sources)}"
        if len({fingerprint(settings, key) for settings in found}) > 1:
            plan.mismatch(f"the settings of {key}, whose parameters are grouped differently", origin)
            return {}
        if sources - {number} and len(self.stored.parts) == 1:
            plan.note(f"the parameters of {key} are grouped differently, and keep their settings", origin)
        settings = found[0] if found else {}
        if isinstance(self.optimizer, StandIn) and (lacking := self.optimizer.lacks(settings)):
            plan.mismatch("saved with a setting that the optimizer here does not have", f"{key} ({', '.join(lacking)})")
        if plan.hyperparameters is None:
            self._note_rate(rates_of(settings, live))
        if plan.hyperparameters == "live":
            for field in [field for field in settings if repr(settings[field]) != repr(live.get(field))]:
                plan.note(f"{key} took saved settings that are none of its arguments", field)
        for field in _VARIANTS:
            if field in settings and field in live and settings[field] != live[field]:
                plan.note(f"{key} took a saved setting", f"{field}={settings[field]} in place of {live[field]}")
        # A scheduler may change a tensor or a list in place, so groups must not share one.
        return copy.deepcopy(settings)

    def _note_rate(self, rates: tuple[float, float] | None) -> None:
        # A rate may have been a float32 tensor on one side.
        if rates and not math.isclose(*rates, rel_tol=1e-6):
            saved, live = rates
            what = f"{self.key} took the saved learning rate; to keep its own, give Source(hyperparameters='live')"
            self._plan.note(what, f"{saved:g} in place of {live:g}")
