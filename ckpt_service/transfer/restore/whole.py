"""A checkpoint's entries as whole CPU state dicts, which unwrapped objects accept."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Entry, Name, Role, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import Saved, chosen_keys
from ckpt_service.memory import host
from ckpt_service.progress import OnProgress
from ckpt_service.state.containers import nested
from ckpt_service.state.merged import union_of
from ckpt_service.state.modules.tensors import stored_names
from ckpt_service.state.optimizers.stored import StoredOptimizer
from ckpt_service.state.pieces import Shard, empty_in_order
from ckpt_service.state.restore_plan import Read, RestorePlan
from ckpt_service.state.union import headers
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Classes
from ckpt_service.transfer.restore.fetch import run_reads

log = logging.getLogger("ckpt_service")


def warn_of_lowest(saved: Saved, keys: Collection[str]) -> None:
    read = (name for name in saved.differing if name not in saved.tensors or saved.tensors[name].role != Role.TRANSIENT)
    if names := sorted(format_name(name) for name in read if name[0] in keys):
        log.warning("different on each rank that saved, and read as the lowest rank's: %s", abbreviate(names))


def parameter_labels(parameters: Collection[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Name an optimizer's parameters as their model does, and with its key in front if there are several models."""
    if len({module for module, _ in parameters}) > 1:
        return {name: format_name(name) for name in parameters}
    return {name: name[1] for name in parameters}


class StateDictBuilder:
    """Makes new tensors, in the form that the checkpoint has. A `StateDictFiller` goes by a dict of the caller's."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._plan = RestorePlan(saved, 0, 1, strict=True)
        self._tensors: dict[Name, Tensor] = {}

    @torch.inference_mode(False)
    def load(self, keys: Collection[str] | None, on_progress: OnProgress | None = None) -> dict[str, Any]:
        entries = self._saved.entries
        keys = chosen_keys(self._saved, keys)
        builders = {Entry.MODULE: self._module, Entry.OPTIMIZER: self._optimizer, Entry.PER_RANK: self._per_rank}
        nbytes = sum(info.nbytes for name, info in self._saved.tensors.items() if name[0] in keys)
        advice = "Choose keys with only=[...], restore it into a sharded model, or export it as safetensors"
        host.require(nbytes, f"loading {self._saved.path}", advice)
        with parsing(self._saved.path):
            loaded = {key: builders.get(entries[key], self._data)(key) for key in keys}
        run_reads(self._saved, self._plan.reads, on_progress)
        warn_of_lowest(self._saved, keys)
        return nested(self._saved, loaded)

    def _module(self, key: str) -> dict[str, Any]:
        return {name: self._item((key, stored)) for name, stored in stored_names(self._saved, key).items()}

    def _optimizer(self, key: str) -> dict[str, Any]:
        stored = StoredOptimizer.read(self._saved, key, Classes(), cpu=True)
        listed = (name for group in stored.groups for name in group.parameters)
        ids = {name: number for number, name in enumerate(listed)}
        labels = parameter_labels(ids)
        groups = [
            {
                **group.settings,
                "params": [ids[name] for name in group.parameters],
                "param_names": [labels[name] for name in group.parameters],
            }
            for group in stored.groups
        ]
        state = {
            number: {field: self._item((key, *name, field)) for field in stored.fields[name]}
            for name, number in ids.items()
            if name in stored.fields
        }
        part = stored.part_for(self._saved, ids)
        if part is None:
            raise MismatchError(
                f"the parts of {key} in {self._saved.path} differ in state that belongs to no parameter, so it has no "
                "whole value. Leave its key out with only=[...], or restore it on the split that saved it"
            )
        state_dict = {"state": state | part.other, "param_groups": groups}
        if part.extras:
            return state_dict | self._value(part.extras)
        return state_dict

    def _per_rank(self, key: str) -> list[Any]:
        stored = self._saved.rank_values((key,), range(self._saved.world_size))
        return [data and codec.decode(data, self._saved.path, cpu=True) for data in stored]

    def _data(self, key: str) -> Any:
        return self._value((key,))

    def _value(self, name: Name) -> Any:
        built: dict[str, Tensor] = {}

        def piece(label: str, form: str, _spread: Any) -> Tensor:
            if label not in built:
                built[label] = codec.in_form(self._tensor((*name, label)), form)
            return built[label]

        saved = self._saved
        if len(name) == 1:
            parts = headers(saved, name[0])
        else:
            parts = [saved.value(name)]
        return union_of(
            codec.decode(data, saved.path, {"piece": piece}, cpu=True, objects=saved.objects) for data in parts
        )

    def _item(self, name: Name) -> Any:
        saved = self._saved
        bound = name in saved.per_rank or (name in saved.tensors and saved.tensors[name].role is Role.BOUND)
        if bound or name in saved.unequal:
            raise MismatchError(
                f"{format_name(name)} in {saved.path} is different on each rank that saved it, and has no whole value. "
                "Leave its key out with only=[...], or restore it on the layout that saved it"
            )
        if name in saved.tensors:
            return self._tensor(name)
        return self._value(name)

    def _tensor(self, name: Name) -> Tensor:
        if name not in self._tensors:
            info = self._saved.tensors[name]
            if name in self._saved.unequal:
                self._item(name)
            # Weights are row-major, as other tools need them to be.
            order = None
            if info.role not in (Role.PARAMETER, Role.BUFFER):
                order = info.order
            tensor = empty_in_order(info.shape, order, self._plan.dtype(name), "cpu")
            self._tensors[name] = tensor
            self._plan.reads.append(Read(name, Shard.whole(tensor.detach())))
        return self._tensors[name]
