"""Which tensors of a checkpoint are weights, and what the other checkpoints of an average call them."""

from collections.abc import Collection
from typing import NamedTuple

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Entry, Name, Role, Saved, format_name
from ckpt_service.format.saved import is_under
from ckpt_service.interop.matching.state_dicts import weights_in_dicts
from ckpt_service.state.modules.tensors import stored_tensors
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Verbatim

_WIDE = ("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128")


class Weights(NamedTuple):
    floating: list[Name]
    # The mean of codes and the mean of their scales do not make the mean of the weights. So these must not change.
    quantized: list[Name]


def weights_of(saved: Saved, only: Collection[str] | None) -> Weights:
    """Take the parameters and buffers of its modules, and the parameters that the state lists by themselves.

    Plain dicts of tensors count as models only if no module has a parameter.
    """
    keys = {key for key in saved.entries if only is None or is_under(key, only)}
    modules = {key for key, entry in saved.entries.items() if entry is Entry.MODULE}
    roles = {name: info.role for name, info in saved.tensors.items() if name[0] in modules}
    names = [name for name, role in roles.items() if name[0] in keys and role in (Role.PARAMETER, Role.BUFFER)]
    names += _bare_parameters(saved, keys)
    if Role.PARAMETER not in roles.values():
        names += weights_in_dicts(saved, only)
    # A tensor subclass is stored as its inner tensors, under its own name with one more part.
    coded = {name[:2] for name in roles if len(name) > 2 and saved.tensors[name].dtype not in _WIDE}
    weights = Weights([], [])
    for name in dict.fromkeys(names):
        if name[:2] in coded or _holds_codes(saved, name):
            weights.quantized.append(name)
        elif saved.tensors[name].dtype in _WIDE:
            weights.floating.append(name)
    if not weights.floating:
        under = abbreviate(only or saved.entries)
        raise MismatchError(f"{saved.path} has no model's weights to average under {under}: leave out average")
    return weights


def names_in(saved: Saved, newest: Saved, weights: list[Name]) -> dict[Name, Name]:
    """Find what a checkpoint has stored each weight as. A tied one may be under another of its names."""
    modules = {name[0] for name in weights if saved.entries.get(name[0]) is Entry.MODULE}
    ties: dict[Name, Name] = {
        (key, alias): stored for key in modules for alias, stored in stored_tensors(saved, key).items()
    }
    names = {weight: ties.get(weight, weight) for weight in weights}
    problems = []
    for weight, name in names.items():
        shape = newest.tensors[weight].shape
        if name not in saved.tensors:
            problems.append(f"{format_name(weight)} (missing)")
        elif saved.tensors[name].shape != shape:
            problems.append(f"{format_name(weight)} ({saved.tensors[name].shape}, and {shape} at step {newest.step})")
        elif name in saved.unequal:
            problems.append(f"{format_name(weight)} (different on each rank that saved it)")
    if problems:
        raise MismatchError(f"{saved.path} cannot be part of the average: {abbreviate(problems, 20)}")
    return names


def _holds_codes(saved: Saved, name: Name) -> bool:
    """Whether it is a parameter of a narrow dtype, or a matrix of bytes. Counters and flags are neither."""
    info = saved.tensors[name]
    if info.dtype in _WIDE or info.dtype == "bool":
        return False
    is_matrix_of_bytes = info.itemsize == 1 and len(info.shape) > 1
    return info.role is Role.PARAMETER or is_matrix_of_bytes or info.dtype.startswith("float")


def _bare_parameters(saved: Saved, keys: set[str]) -> list[Name]:
    found: list[Name] = []
    for key in sorted(keys & {name[0] for name in saved.tensors}):
        if saved.entries[key] is not Entry.DATA:
            continue
        forms: dict[str, str] = {}
        lifted = {"piece": lambda label, form, _, forms=forms: forms.setdefault(label, form)}
        codec.decode(saved.value((key,)), saved.path, lifted, cpu=True, classes=Verbatim())
        found += [(key, label) for label, form in forms.items() if "parameter" in form]
    return found
