"""A checkpoint's entries as whole CPU state dicts, which unwrapped objects accept."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ckpt_service.errors import MismatchError
from ckpt_service.format import Entry, Name, Region, Role, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import Saved, chosen_keys
from ckpt_service.memory import host
from ckpt_service.progress import OnProgress
from ckpt_service.state import codec
from ckpt_service.state.modules.tensors import stored_names
from ckpt_service.state.optimizers.restore import StoredOptimizer
from ckpt_service.state.pieces import Shard
from ckpt_service.state.restore_plan import Read, RestorePlan
from ckpt_service.transfer.restore.fetch import run_fetches
from ckpt_service.transfer.restore.plan import plan_fetches


class Loader:
    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._plan = RestorePlan(saved, 0, 1, strict=True)
        self._tensors: dict[Name, Tensor] = {}

    @torch.inference_mode(False)
    def load(self, keys: Collection[str] | None, on_progress: OnProgress | None = None) -> dict[str, Any]:
        entries, keys = self._saved.entries, chosen_keys(self._saved, keys)
        builders = {Entry.MODULE: self._module, Entry.OPTIMIZER: self._optimizer, Entry.PER_RANK: self._per_rank}
        nbytes = sum(info.nbytes for name, info in self._saved.tensors.items() if name[0] in keys)
        advice = "Choose keys with only=[...], restore it into a sharded model, or export it as safetensors"
        host.require(nbytes, f"loading {self._saved.path}", advice)
        with parsing(self._saved.path):
            loaded = {key: builders.get(entries[key], self._data)(key) for key in keys}
        run_fetches(plan_fetches(self._saved, self._plan.reads), on_progress)
        return loaded

    def _module(self, key: str) -> dict[str, Any]:
        return {name: self._item((key, stored)) for name, stored in stored_names(self._plan, key).items()}

    def _optimizer(self, key: str) -> dict[str, Any]:
        stored = StoredOptimizer.read(self._saved, key, cpu=True)
        ids = {name: number for number, name in enumerate(name for group in stored.parameters for name in group)}
        several = len({module for module, _ in ids}) > 1
        groups = [
            {
                **fields,
                "params": [ids[name] for name in names],
                "param_names": [format_name(name) if several else name[1] for name in names],
            }
            for fields, names in zip(stored.groups, stored.parameters, strict=True)
        ]
        state = {
            number: {field: self._item((key, *name, field)) for field in stored.fields[name]}
            for name, number in ids.items()
            if name in stored.fields
        }
        return {"state": state | stored.other, "param_groups": groups}

    def _per_rank(self, key: str) -> list[Any]:
        stored = self._saved.rank_values((key,), range(self._saved.world_size))
        return [data and codec.decode(data, self._saved.path, cpu=True) for data in stored]

    def _data(self, key: str) -> Any:
        built: dict[str, Tensor] = {}

        def piece(name: str, form: str, _was_sharded: bool) -> Tensor:
            if name not in built:
                built[name] = codec.in_form(self._tensor((key, name)), form)
            return built[name]

        return codec.decode(self._saved.value((key,)), self._saved.path, piece, cpu=True, objects=self._saved.objects)

    def _item(self, name: Name) -> Any:
        saved = self._saved
        bound = name in saved.per_rank or (name in saved.tensors and saved.tensors[name].role is Role.BOUND)
        if bound or name in saved.diverged:
            raise MismatchError(
                f"{format_name(name)} in {saved.path} is different on each rank that saved it, and has no whole value. "
                "Leave its key out with only=[...], or restore it on the layout that saved it"
            )
        return self._tensor(name) if name in saved.tensors else codec.decode(saved.value(name), saved.path, cpu=True)

    def _tensor(self, name: Name) -> Tensor:
        if name not in self._tensors:
            shape = self._saved.tensors[name].shape
            tensor = self._tensors[name] = torch.empty(shape, dtype=self._plan.dtype(name), device="cpu")
            self._plan.reads.append(Read(name, Shard(shape, Region.whole(shape), tensor.detach())))
        return self._tensors[name]
