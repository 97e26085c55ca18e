"""A foreign checkpoint, presented under our names, so that the one restore path serves it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Entry, Name, Role, Saved, StoredPiece, TensorInfo, values
from ckpt_service.format.regions import Region, Shape, intersect, slabs
from ckpt_service.interop.formats.lazy import Chunk, LazyTensor, Unbuilt
from ckpt_service.interop.matching.finding import as_step
from ckpt_service.interop.matching.pairing import Groups, state_of
from ckpt_service.state.optimizers.describe import SCALAR_KEYS
from ckpt_service.state.optimizers.owners import Parameter
from ckpt_service.state.optimizers.views import settings_of
from ckpt_service.state.pieces import Shard, dtype_name
from ckpt_service.state.restore_plan import Read
from ckpt_service.state.values import codec
from ckpt_service.state.values.lifted import label_of
from ckpt_service.storage.stores import in_parallel
from ckpt_service.transfer.restore.fetch import run_reads


class Foreign(Saved):
    """Another tool's checkpoint, once its entries have been added."""

    world_size = 1
    has_state_dicts = True

    def __init__(self, path: str, step: int, notes: list[str], trust_pickle: bool) -> None:
        self.path = path
        self.step = step
        self.notes: list[str] = notes
        self.entries: dict[str, Entry] = {}
        self.tensors: dict[Name, TensorInfo] = {}
        self.values: dict[Name, bytes] = {}
        self.objects: list[Any] = []
        self.offered: list[str] = []
        self.adapters: list[str] = []
        self.excused: set[Name] = set()
        self._lazy: dict[Name, LazyTensor] = {}
        self._trust_pickle = trust_pickle

    def add_module(self, key: str, items: Mapping[str, Any]) -> dict[str, str]:
        """Returns each name with the one that it is stored under, which differs for ties."""
        names: dict[str, str] = {}
        first: dict[object, str] = {}
        for name, item in items.items():
            if isinstance(item, LazyTensor) and not name.endswith("_extra_state"):
                if item.identity is None:
                    names[name] = name
                else:
                    names[name] = first.setdefault(item.identity, name)
                self._add_tensor((key, names[name]), item, Role.PARAMETER)
            else:
                names[name] = name
                self._add_value((key, name), item)
        self._add_value((key,), {"names": names})
        self.entries[key] = Entry.MODULE
        return names

    def add_optimizer(
        self,
        key: str,
        saved: Mapping[str, Any],
        groups: Groups,
        shapes: Mapping[Parameter, Shape],
        tensor_steps: bool,
        extras: bool,
    ) -> None:
        """Add an optimizer's state. With `tensor_steps` a step that is a number becomes a tensor, as in torch.

        With `extras`, the rest of the state dict is added too, for the optimizer's own code to load.
        """
        for group, names in zip(saved["param_groups"], groups, strict=True):
            for number, name in zip(group["params"], names, strict=True):
                for field, item in state_of(saved, number).items():
                    if field == "step" and isinstance(item, str) and (step := as_step(item)) is not None:
                        item = step
                    if field == "step" and tensor_steps and isinstance(item, int | float):
                        item = LazyTensor.of(torch.tensor(float(item)))
                    if not isinstance(item, LazyTensor):
                        self._add_lifted((key, *name, field), item, Role.DERIVED)
                    elif item.numel == 1 and (field in SCALAR_KEYS or item.shape == () != shapes.get(name)):
                        self._add_tensor((key, *name, field), item, Role.SCALAR)
                    else:
                        if shapes.get(name, item.shape) == item.shape:
                            role = Role.ELEMENTWISE
                        else:
                            role = Role.DERIVED
                        self._add_tensor((key, *name, field), item, role)
        fields = settings_of(saved["param_groups"])
        if all(group.get("lr") == 0 for group in fields):
            self.notes.append(
                f"the learning rate of {key} is 0, as at the end of a schedule: set a new one to train on"
            )
        parameters = [[part for name in names for part in name] for names in groups]
        header: dict[str, Any] = {"class": None, "groups": fields, "parameters": parameters, "frozen": None}
        numbers = {str(number) for group in saved["param_groups"] for number in group["params"]}
        other = {at: item for at, item in saved.get("state", {}).items() if extras and str(at) not in numbers}
        if rest := {name: item for name, item in saved.items() if extras and name not in ("state", "param_groups")}:
            header["extras"] = "extras"
            self._add_lifted((key, "extras"), rest, Role.DATA)
        self._add_value((key,), header | {"other": other, "is_state_dict": True, "is_raw": not rest})
        self.entries[key] = Entry.OPTIMIZER

    def add_data(self, key: str, value: Any) -> None:
        self._add_lifted((key,), value, Role.DATA)
        self.entries[key] = Entry.DATA

    def _add_lifted(self, name: Name, value: Any, role: Role) -> None:
        def lift(tensor: LazyTensor, path: values.Path) -> list[Any]:
            label = label_of(path[len(name) :])
            self._add_tensor((*name, label), tensor, role)
            return ["piece", label, "", False]

        self._add_value(name, value, lift)

    def own_region(self, name: Name) -> Region | None:
        return None

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        needed = [
            [chunk for chunk in self._lazy[name].chunks if _overlaps(chunk, region, self._lazy[name].shape)]
            for name, region in wanted
        ]
        pieces = iter(in_parallel(lambda chunk: chunk.find(), [chunk for chunks in needed for chunk in chunks]))
        return [[next(pieces) for _ in chunks] for chunks in needed]

    def value(self, name: Name) -> bytes:
        return self.values[name]

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        return [self.values.get(name) for _ in ranks]

    def _add_tensor(self, name: Name, tensor: LazyTensor, role: Role) -> None:
        self._lazy[name] = tensor
        self.tensors[name] = TensorInfo(dtype_name(tensor.dtype), tensor.dtype.itemsize, tensor.shape, role, "cpu")

    def _add_value(
        self, name: Name, value: Any, lift: Callable[[LazyTensor, values.Path], list[Any]] | None = None
    ) -> None:
        def extension(item: Any, path: values.Path) -> list[Any] | values.Tagged | None:
            if isinstance(item, LazyTensor):
                if lift:
                    return lift(item, path)
                return codec.torch_object(self._read(item), path)
            if isinstance(item, Unbuilt):
                raise CheckpointError(
                    f"{values.format_path(path)} in {self.path} is a {item.name}, which only its own code could "
                    "build. If you trust the file, pass Source(path, trust_pickle=True)"
                )
            # What a trusted pickle has built is passed on as it is.
            is_ours = isinstance(item, torch.Tensor | torch.dtype | torch.device | torch.Size) or not self._trust_pickle
            tree = None
            if is_ours:
                tree = codec.torch_object(item, path)
            if tree is None and self._trust_pickle:
                self.objects.append(item)
                return ["object", len(self.objects) - 1]
            return tree

        self.values[name] = values.encode(value, name, extension)

    def _read(self, lazy: LazyTensor) -> torch.Tensor:
        """Read a small tensor that is part of a value."""
        return read_whole(lazy, self.path)


def read_whole(lazy: LazyTensor, path: str) -> torch.Tensor:
    alone = Foreign(path, 0, [], False)
    alone._add_tensor(("",), lazy, Role.DATA)
    tensor = torch.empty(lazy.shape, dtype=lazy.dtype, device="cpu")
    run_reads(alone, [Read(("",), Shard.whole(tensor))])
    return tensor


def _overlaps(chunk: Chunk, region: Region, shape: Shape) -> bool:
    wanted = [slab.box for slab in slabs(region, shape)]
    return any(intersect(held.box, box) is not None for held in slabs(chunk.region, shape) for box in wanted)
