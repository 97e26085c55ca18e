"""What a checkpoint says about the optimizers under one key, taken together."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ckpt_service.format import Name, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.state.optimizers.owners import Parameter
from ckpt_service.state.union import headers, in_model_order
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Classes


class StoredGroup(NamedTuple):
    class_name: str | None  # of its optimizer; None if the format does not say
    settings: dict[str, Any]
    parameters: list[Parameter]


class StoredPart(NamedTuple):
    """What one optimizer held beside its groups and the state of its parameters."""

    parameters: frozenset[Parameter]
    other: dict[Any, Any]  # its state that belongs to no parameter
    extras: Name | None  # the value with the rest of its state dict
    is_state_dict: bool  # it went through the optimizer's own code, if that has any
    is_raw: bool  # and that code has passed each tensor on as it was


@dataclass(frozen=True)
class StoredOptimizer:
    groups: list[StoredGroup]
    parts: list[StoredPart]
    frozen: set[Parameter] | None  # None if the format does not say
    fields: dict[Parameter, list[str]]

    @classmethod
    def read(cls, saved: Saved, key: str, classes: Classes, *, cpu: bool = False) -> Self:
        decoded = [codec.decode(data, saved.path, cpu=cpu, classes=classes) for data in headers(saved, key)]
        fields: dict[Parameter, list[str]] = {}
        for name in dict.fromkeys([*saved.tensors, *saved.values]):
            if name[0] == key and len(name) == 4:
                fields.setdefault((name[1], name[2]), []).append(name[3])
        with parsing(saved.path):
            found = [part for header in decoded for part in header.get("parts", [header])]
            groups = [
                [
                    StoredGroup(header["class"], dict(settings), _pairs(names))
                    for settings, names in zip(header["groups"], header["parameters"], strict=True)
                ]
                for header in found
            ]
            parts = [
                StoredPart(
                    frozenset(name for group in own for name in group.parameters),
                    dict(header["other"]),
                    _extras_name(saved, key, header.get("extras")),
                    bool(header.get("is_state_dict")),
                    bool(header.get("is_raw")),
                )
                for header, own in zip(found, groups, strict=True)
            ]
            is_known = all(header["frozen"] is not None for header in found)
            frozen = None
            if is_known:
                frozen = {name for header in found for name in _pairs(header["frozen"])}
            if len(groups) == 1:
                return cls(groups[0], parts, frozen, fields)
            return cls(_merged(groups, key), parts, frozen, fields)

    def part_for(self, saved: Saved, parameters: Collection[Parameter]) -> StoredPart | None:
        """Find the one that trained just these parameters, or else any that trained some, if they all agree."""
        if same := [part for part in self.parts if part.parameters == set(parameters)]:
            return same[0]
        found = [part for part in self.parts if not part.parameters.isdisjoint(parameters)] or self.parts
        has_pieces = any(name[:2] == part.extras for part in found if part.extras for name in saved.tensors)
        contents = {(codec.encode(part.other, ()), part.extras and saved.value(part.extras)) for part in found}
        if len(found) == 1 or (len(contents) == 1 and not has_pieces):
            return found[0]
        return None


def fingerprint(settings: dict[str, Any], key: str) -> bytes:
    """Give bytes that are equal for equal settings."""
    return codec.encode(sorted(settings.items(), key=lambda item: str(item[0])), (key,))


def _merged(optimizers: list[list[StoredGroup]], key: str) -> list[StoredGroup]:
    """Join each optimizer's groups to those of the others that have the same settings."""
    alike: dict[Any, list[StoredGroup]] = {}
    for groups in optimizers:
        counts = Counter[Any]()
        for group in groups:
            kind = (group.class_name, fingerprint(group.settings, key))
            counts[kind] += 1
            alike.setdefault((kind, counts[kind]), []).append(group)
    merged = []
    for groups in alike.values():
        names = {".".join(name): name for group in groups for name in group.parameters}
        order = in_model_order([list(map(".".join, group.parameters)) for group in groups])
        merged.append(groups[0]._replace(parameters=[names[name] for name in order]))
    return merged


def _extras_name(saved: Saved, key: str, label: str | None) -> Name | None:
    if label is not None and (key, label) not in saved.values:
        raise ValueError(f"{key} lacks a part of its state dict")
    if label is None:
        return None
    return (key, label)


def _pairs(names: list[str]) -> list[Parameter]:
    if type(names) is not list or not all(type(name) is str for name in names):
        raise ValueError("an optimizer's parameters are not a list of names")
    return list(zip(names[::2], names[1::2], strict=True))
