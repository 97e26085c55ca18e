"""Matching what a foreign checkpoint holds to the keys of a state, or with no state to keys of its own."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckpt_service.errors import CheckpointError, MismatchError, abbreviate
from ckpt_service.format import Entry, Role, Shape
from ckpt_service.format.saved import is_under
from ckpt_service.interop.formats.dcp import with_integer_keys
from ckpt_service.interop.formats.lazy import Contents, Unbuilt, leaves
from ckpt_service.interop.matching import finding
from ckpt_service.interop.matching.adapters import file_names, live_names
from ckpt_service.interop.matching.finding import Finder, Path, as_model, format_name, is_optimizer, title
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.interop.matching.naming import new_names
from ckpt_service.interop.matching.pairing import Evidence, pair
from ckpt_service.interop.matching.rules import Rules
from ckpt_service.source import Source
from ckpt_service.state.data import accessors
from ckpt_service.state.entries import entry_of
from ckpt_service.state.modules.tree import ModuleTensor
from ckpt_service.state.optimizers.owners import Owners, Parameter, parameter_of
from ckpt_service.state.optimizers.views import has_own_code, kind_of
from ckpt_service.state.parts import components_of, is_module, optimizers_of
from ckpt_service.state.sharding.dtensor import Locator

_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def bind(contents: Contents, path: str, source: Source, state: Mapping[str, Any] | None, optimizers: bool) -> Foreign:
    """Match a file's contents to a state. With no state and no `optimizers`, those are left out."""
    binder = _Binder(contents, path, source, state)
    if state is None:
        return binder.alone(optimizers)
    return binder.to_state(state)


class _Binder:
    def __init__(self, contents: Contents, path: str, source: Source, state: Mapping[str, Any] | None) -> None:
        self._contents = contents
        self._source = source
        finder = Finder(contents.tree, path)
        self._finder = finder
        self._owners = None
        if state is not None:
            self._owners = Owners(state, Locator())
        self._used: set[Path] = set()
        self._models: dict[str, dict[str, str]] = {}  # by state key: each name, and the one it is stored under
        self._renamed: dict[str, Parameter] = {}  # by the checkpoint's own name
        if found := finder.step():
            place, step = found
            self._notes = [f"read as {contents.format}, at the step in {place!r}"]
        else:
            step = 0
            self._notes = [f"read as {contents.format}, which names no step"]
        self._saved = Foreign(path, step, self._notes, source.trust_pickle)
        if unbuilt := sorted(
            {leaf.name for item in finder.others.values() for leaf in leaves(item) if isinstance(leaf, Unbuilt)}
        ):
            self._notes.append(f"left unbuilt, so that none of their code ran: {abbreviate(unbuilt)}")
        if not (finder.models or finder.optimizers or source.keys):
            if isinstance(contents.tree, dict):
                top = abbreviate(contents.tree)
            else:
                top = type(contents.tree).__name__
            raise CheckpointError(
                f"{path} holds no state dict of a model or an optimizer, only: {abbreviate([top, *unbuilt])}"
            )

    def to_state(self, state: Mapping[str, Any]) -> Foreign:
        finder = self._finder
        owners = self._owners
        assert owners is not None
        wanted = [key for key in state if self._source.only is None or is_under(key, self._source.only)]
        modules = [key for key, value in state.items() if is_module(value)]
        optimizers = [key for key, value in state.items() if optimizers_of(value)]
        # An optimizer's names come by way of its model, even if that is not restored.
        wants_optimizer = not set(wanted).isdisjoint(optimizers)
        for key in [key for key in modules if wants_optimizer or key in wanted]:
            names = owners.by_name(key)
            fits = functools.partial(self._shares_names, target=names)
            if found := self._find(key, finder.models, finding.USUAL_MODEL, len(modules) == 1, fits):
                self._add_module(key, found, names)
        for key in wanted:
            value = state[key]
            if key in optimizers:
                if found := self._find(key, finder.optimizers, finding.USUAL_OPTIMIZER, len(optimizers) == 1, bool):
                    parts = optimizers_of(value)
                    is_torchs = kind_of(parts[0]).__module__.startswith("torch.")
                    self._add_optimizer(key, found, self._evidence_of(key, parts), is_torchs, has_own_code(parts[0]))
            elif entry_of(value) in (Entry.DATA, Entry.STATEFUL):
                usual, is_only = _usual_keys(value, state.values())
                if found := self._find(key, finder.others | finder.models, usual, is_only, lambda _: False):
                    self._add_data(key, found[1], value)
        unused = [
            format_name(path) for path in (*finder.models, *finder.optimizers, *finder.others) if path not in self._used
        ]
        if unused and self._source.only is None:
            self._notes.append(f"in the checkpoint, but not in the state: {abbreviate(unused, 20)}")
        self._saved.offered = [
            format_name(path) or "model" for path in (*finder.models, *finder.optimizers, *finder.others)
        ]
        return self._saved

    def alone(self, optimizers: bool) -> Foreign:
        finder = self._finder
        only = self._source.only
        chosen = {key: finder.at(dotted) for key, dotted in (self._source.keys or {}).items()}
        taken = [path for path, _ in chosen.values()]
        kinds = [
            (finder.models, finding.USUAL_MODEL),
            (finder.optimizers, finding.USUAL_OPTIMIZER),
            (finder.others, finding.USUAL_SCHEDULER),
        ]
        for among, usual in kinds:
            for path, item in among.items():
                is_usual = [other for other in among if title(other) in usual or not other] == [path]
                if is_usual or (len(among) == 1 and among is not finder.others):
                    key = usual[0]
                else:
                    key = format_name(path)
                if not any(other[: len(path)] == path for other in taken):
                    chosen.setdefault(key, (path, item))
        for key, found in chosen.items():
            if as_model(found[1]):
                self._add_module(key, found, None)
        for key, found in chosen.items():
            if key in self._models or (only is not None and key not in only):
                continue
            if is_optimizer(found[1]):
                if optimizers:
                    self._add_optimizer(key, found, self._evidence_alone(), True)
            elif only is not None or not any(isinstance(leaf, Unbuilt) for leaf in leaves(found[1])):
                self._add_data(key, found[1], None)
            else:
                self._notes.append(f"left out, since it holds an object that was not built: {key}")
        return self._saved

    def _find(
        self, key: str, among: Mapping[Path, Any], usual: tuple[str, ...], is_only: bool, fits: Any
    ) -> tuple[Path, Any] | None:
        if key in (self._source.keys or {}):
            path, item = self._finder.at((self._source.keys or {})[key])
        elif (found := self._finder.choose(key, among, usual, is_only, fits)) is not None:
            path = found
            item = among[found]
            if path and format_name(path) != key:
                self._notes.append(f"took {key} from {format_name(path)!r}")
        else:
            return None
        self._used.add(path)
        return path, item

    def _shares_names(self, model: dict[str, Any], target: Collection[str]) -> bool:
        target = {*target, *file_names(target).values()}
        return any(name in target for name in new_names(model, self._source.rename, target, lambda _: None).values())

    def _add_module(self, key: str, found: tuple[Path, Any], target: Collection[str] | None) -> None:
        def note(text: str) -> None:
            self._notes.append(f"{key}: {text}")

        model = as_model(found[1])
        if model is None:
            raise MismatchError(f"{format_name(found[0])!r} in {self._saved.path} is not the state dict of a model")
        if target is not None and "n_averaged" in model and "n_averaged" not in target:
            model = {name: item for name, item in model.items() if name != "n_averaged"}
            note("took the weights of an AveragedModel, without its count")
        rules = None
        if self._owners and target:
            rules = Rules.of(self._owners.trees(key), self._saved.path, note)
        names = None
        if target:
            names = self._adapter_names(key, model, target)
        if rules and not (names or self._source.rename) and (converted := rules.converted(model)):
            model = converted
            self._contents.keeps_order = False
        names = names or new_names(model, self._source.rename, target, note)
        items = {names[name]: item for name, item in model.items()}
        excused: list[str] = []
        if rules:
            items, excused = rules.completed(items)
        # Old BatchNorm layers had no such counter, and PyTorch's own loading keeps the live one too.
        excused += [name for name in target or () if name.endswith("num_batches_tracked") and name not in items]
        if excused:
            note(f"not in the checkpoint, and left as they are: {abbreviate(dict.fromkeys(excused))}")
        self._saved.excused.update((key, name) for name in excused)
        self._models[key] = self._saved.add_module(key, items)
        self._renamed = {old: (key, new) for old, new in names.items()} | self._renamed

    def _adapter_names(self, key: str, model: Collection[str], target: Collection[str]) -> dict[str, str] | None:
        """Match the file of an adapter, which has none of the base model's weights, to a model that has it."""
        assert self._owners is not None
        if all(name in target for name in model):
            return None
        needed, allowed = live_names(self._owners.trees(key))
        own = set(needed.values())
        if not own:
            return None
        live = {name: name for name in target if name not in own} | allowed
        names = new_names(model, self._source.rename, live, lambda _: None)
        if not needed.keys() <= set(names.values()):
            return None
        self._saved.adapters.append(key)
        self._notes.append(f"{key}: the checkpoint has only the adapter, and the base model is left as it is")
        return {old: live.get(new, new) for old, new in names.items()}

    def _add_data(self, key: str, saved: Any, live: Any) -> None:
        if self._contents.has_string_keys:
            if access := accessors(live):
                live = access.get()
            saved = with_integer_keys(saved, live)
        self._saved.add_data(key, saved)

    def _add_optimizer(
        self, key: str, found: tuple[Path, Any], evidence: Evidence, tensor_steps: bool, extras: bool = False
    ) -> None:
        if not is_optimizer(found[1]):
            raise MismatchError(
                f"{format_name(found[0])!r} in {self._saved.path} is not the state dict of an optimizer"
            )
        given = self._source.param_names
        if isinstance(given, Mapping):
            given = given.get(key)
        groups, source = pair(key, found[1], given, evidence)
        self._notes.append(f"{key}: parameters were matched by {source}")
        self._saved.add_optimizer(key, found[1], groups, evidence.shapes, tensor_steps, extras)

    def _evidence_of(self, key: str, optimizers: list[Optimizer]) -> Evidence:
        owners = self._owners
        assert owners is not None
        listed = [
            [member for _, members in group for member in members]
            for one in optimizers
            for group in owners.groups(key, one)
        ]
        trees = [
            tree
            for module in dict.fromkeys(
                member.key for group in listed for member in group if member.role is not Role.DATA
            )
            for tree in owners.trees(module)
        ]
        members = [member for tree in trees for member in tree.members if member.role is Role.PARAMETER]
        place = {member: at for at, member in enumerate(members)}
        is_reordered = not any(tree.fsdp1_prefixes for tree in trees) and any(
            [place.get(member, -1) for member in group] != sorted(place.get(member, len(place)) for member in group)
            for group in listed
        )
        order_source = "the model here, as it was before wrapping"
        if self._contents.keeps_order and all(tree.key in self._models for tree in trees):
            order_source = "the checkpoint's state dict"
            saved = (tree.by_name.get(name) for tree in trees for name in self._models[tree.key])
            members = list(dict.fromkeys(member for member in saved if member in place))
        canonical = {(tree.key, name): parameter_of(member) for tree in trees for name, member in tree.by_name.items()}
        return Evidence(
            shapes={parameter_of(member): self._saved_shape(member) for member in members},
            order_source=order_source,
            named=functools.partial(self._named, canonical),
            groups=[[parameter_of(member) for member in group] for group in listed],
            settings=[group for one in optimizers for group in one.param_groups],
            frozen=frozenset(parameter_of(member) for member in members if not member.owner.requires_grad),
            is_reordered=is_reordered,
        )

    def _saved_shape(self, member: ModuleTensor) -> Shape:
        """Give the shape that a parameter's state was saved for. It is its own, unless the model has been resized."""
        stored = self._models.get(member.key, {})
        infos = (self._saved.tensors.get((member.key, stored[name])) for name in member.names if name in stored)
        return next((info.shape for info in infos if info), member.shard.shape)

    def _evidence_alone(self) -> Evidence:
        """Guess the parameters with no model to ask: each floating tensor that is no statistic may be one."""
        if "model" in self._models and len(self._finder.optimizers) == 1:
            keys = ["model"]
        else:
            keys = list(self._models)
        canonical = {(key, name): (key, stored) for key in keys for name, stored in self._models[key].items()}
        shapes: dict[Parameter, Shape] = {}
        for name in canonical.values():
            info = self._saved.tensors.get(name)
            if info and not name[1].endswith(_NORM_BUFFERS) and not info.dtype.startswith(("int", "uint", "bool")):
                shapes[name] = info.shape
        order_source = None
        if self._contents.keeps_order and keys:
            order_source = "the checkpoint's state dict"
        return Evidence(shapes, order_source, functools.partial(self._named, canonical))

    def _named(
        self, canonical: Mapping[Parameter, Parameter], names: Sequence[str], from_user: bool
    ) -> list[Parameter]:
        """Names may be the checkpoint's, the model's, or a state key and a name where there are several models."""
        known = {name: parameter for (_, name), parameter in reversed(list(canonical.items()))}
        known |= {
            f"{key}.{name}": parameter for (key, name), parameter in canonical.items() if f"{key}.{name}" not in known
        }
        as_saved = {old: canonical[new] for old, new in self._renamed.items() if new in canonical}
        if from_user and all(name in known for name in names):
            return [known[name] for name in names]
        if all(name in as_saved for name in names):
            return [as_saved[name] for name in names]
        renamed = new_names(list(dict.fromkeys(names)), self._source.rename, known or None, lambda _: None)
        module = next(iter(canonical), ("model", ""))[0]
        return [known.get(renamed[name], (module, renamed[name])) for name in names]


def _usual_keys(value: Any, values: Collection[Any]) -> tuple[tuple[str, ...], bool]:
    """The keys that people save such a value under, and whether it is the only one of its kind."""
    for kind, usual in ((LRScheduler, finding.USUAL_SCHEDULER), (torch.amp.GradScaler, finding.USUAL_SCALER)):
        if isinstance(components_of(value)[0].value, kind):
            return usual, sum(isinstance(components_of(other)[0].value, kind) for other in values) == 1
    return (), False
