"""The canonical names of the tensors that an optimizer lists."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Role
from ckpt_service.state.modules.tree import ModuleTensor, Tree, trees_of
from ckpt_service.state.parts import is_module
from ckpt_service.state.sharding.dtensor import Locator, ShardedTensor
from ckpt_service.state.values.lifted import tensors_in

# A parameter: the state key of its module, and its name there.
Parameter = tuple[str, str]


class Owners:
    """Walks the modules of a state once, and maps an optimizer's tensors to their members."""

    def __init__(self, state: Mapping[str, Any], locator: Locator) -> None:
        self._state = state
        self._locator = locator
        self._trees: dict[str, list[Tree]] = {}
        self._members: dict[int, list[ModuleTensor]] | None = None

    def trees(self, key: str) -> list[Tree]:
        if key not in self._trees:
            self._trees[key] = trees_of(key, self._state[key], self._locator)
        return self._trees[key]

    def by_name(self, key: str) -> dict[str, ModuleTensor]:
        return {name: member for tree in self.trees(key) for name, member in tree.by_name.items()}

    def knows(self, optimizer: Optimizer) -> bool:
        """Whether all its parameters belong to the state."""
        return all(id(tensor) in self._index() for group in optimizer.param_groups for tensor in group["params"])

    def groups(self, key: str, optimizer: Optimizer) -> list[list[tuple[Tensor, list[ModuleTensor]]]]:
        """List each group's tensors, each with its one member or with those of an FSDP1 unit."""
        members = self._index()
        groups = []
        for number, group in enumerate(optimizer.param_groups):
            for at, tensor in enumerate(group["params"]):
                if id(tensor) not in members:
                    raise CheckpointError(
                        f"parameter {at} of group {number} of state[{key!r}], of shape {tuple(tensor.shape)}, belongs "
                        "to nothing in the state. List its module there, and build the optimizer after wrapping "
                        "the model"
                    )
            groups.append([(tensor, members[id(tensor)]) for tensor in group["params"]])
        return groups

    def members(self) -> list[ModuleTensor]:
        """List the tensors of all modules. One that cannot be described gets its error if it is to be restored."""
        found: list[ModuleTensor] = []
        for key, value in self._state.items():
            with suppress(CheckpointError):
                if is_module(value):
                    found += [member for tree in self.trees(key) for member in tree.members]
        return found

    def in_model_order(self, members: Iterable[ModuleTensor]) -> list[ModuleTensor]:
        wanted = set(members)
        return [
            member for trees in self._trees.values() for tree in trees for member in tree.members if member in wanted
        ]

    def _index(self) -> dict[int, list[ModuleTensor]]:
        if self._members is None:
            self._members = {}
            # By key, so that a module listed twice gives the same names however the dict is ordered.
            for key in sorted(key for key, value in self._state.items() if is_module(value)):
                found: dict[int, list[ModuleTensor]] = {}
                for tree in self.trees(key):
                    own: dict[int, list[ModuleTensor]] = {}
                    for member in tree.members:
                        own.setdefault(id(member.owner), []).append(member)
                    found = own | found
                self._members = found | self._members
            for key, value in self._state.items():
                for name, tensor in tensors_in(value).items():
                    if (
                        not isinstance(tensor, ShardedTensor)
                        and tensor.requires_grad
                        and id(tensor) not in self._members
                    ):
                        shard = self._locator.shard(tensor, (key, name))
                        self._members[id(tensor)] = [ModuleTensor(key, [name], Role.DATA, shard, tensor)]
        return self._members


def parameter_of(member: ModuleTensor) -> Parameter:
    return member.key, member.names[0]
