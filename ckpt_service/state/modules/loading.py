"""Running a module's own code for loading.

The modules' tensors are restored in place first. A module with load code is then given its own state dict, with what
the checkpoint has beyond that: its own entries, tensors of other shapes, and names that it may know how to convert. So
its code sees what it would under torch's `load_state_dict`, and needs no second copy of a large model.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import _IncompatibleKeys

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import format_name, values
from ckpt_service.state.modules.own_code import (
    EXTRA_STATE,
    additions,
    address,
    has_extra,
    holds_fsdp1,
    outermost,
    saves_itself,
    stored_versions,
)
from ckpt_service.state.modules.tree import ModuleTensor, Tree, without_wrappers
from ckpt_service.state.pieces import device_of_type, empty_in_order, is_like
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.sharding import dtensor
from ckpt_service.state.sharding.dtensor import ShardedTensor
from ckpt_service.state.values import codec
from ckpt_service.state.values.lifted import UNFIT

# Their code for loading only brings older versions of torch's own layers up to date, or serves a wrapper.
_ROUTINE = ("torch.nn.modules.", "torch.distributed.", "torch.jit.", "torch._dynamo.")
# Up to this much of a state dict is a copy, in case load code resets a tensor before it reads the new value.
COPY_BYTES = 256 << 20
_MISSING = "missing from the checkpoint"
NOT_IN_MODEL = "in the checkpoint, but not in the model"


class Loading:
    """Plans the load code of one tree.

    `stored` has the checkpoint's names, and those that it takes go into `taken`. `listed` has those that all this
    rank's parts have a place for, and it adds its own.
    """

    def __init__(
        self, plan: RestorePlan, tree: Tree, stored: Mapping[str, str], taken: set[str], listed: set[str]
    ) -> None:
        self._plan = plan
        self._tree = tree
        self._stored = stored
        self._taken = taken
        self._listed = listed
        self._authors = {prefix: found for prefix, module in tree.modules if (found := _authors(prefix, module))}
        self.versions = functools.cache(functools.partial(stored_versions, plan.saved, tree.key))
        writers = [prefix for prefix, module in tree.modules if saves_itself(module)]
        self._sites = {
            prefix: _Site(self, prefix, module) for prefix, module in outermost(tree, [*self._authors, *writers])
        }
        own = [prefix + EXTRA_STATE for prefix, module in tree.modules if has_extra(module)]
        listed.update(
            map(tree.global_name, [*own, *(name for site in self._sites.values() for name in site.additions)])
        )

    def defers(self, member: ModuleTensor, source: str | None) -> bool:
        """Leave a tensor to its module's code if that alone can take it. `source` is its name in the checkpoint."""
        if not self._sites or member.working or (self._tree.is_engine and member.is_sharded):
            return False  # its code cannot reach an engine's partitions
        site = self._site_of(member.local_names[0])
        return bool(site and site.loads_itself and site.defers(member, source))

    def finish(self) -> None:
        """Plan the calls, once each tensor has been planned or deferred."""
        plan = self._plan
        tree = self._tree
        called = []
        for prefix, site in self._sites.items():
            if site.finish():
                called.append(prefix)
        for prefix, module in tree.modules:
            if has_extra(module) and not prefix.startswith(tuple(called)):
                value = self.take(prefix + EXTRA_STATE, module.get_extra_state)
                if value is not UNFIT:
                    self.call(prefix, functools.partial(module.set_extra_state, value))
        for prefix, module in reversed(tree.modules):
            hooks = [hook for hook in module._load_state_dict_post_hooks.values() if _is_users(_author(hook))]
            if holds_fsdp1(tree, prefix):
                if hooks or any(map(_is_users, self._authors.get(prefix, ()))):
                    plan.note("restored in place, without running their own code for loading", self.label(prefix))
                if saves_itself(module):
                    what = "only parameters, buffers and extra state were restored, since its own state_dict"
                    plan.note(f"{what} would gather FSDP1", self.label(prefix))
            elif not prefix.startswith(tuple(called)):
                for hook in hooks:
                    self.call(prefix, functools.partial(hook, module, _IncompatibleKeys([], [])))

    def call(self, prefix: str, function: Callable[[], Any]) -> None:
        self._plan.load_code.append((self.label(prefix), function))

    def label(self, local: str) -> str:
        return format_name((self._tree.key, local.rstrip(".")))

    def take(self, local: str, live: Callable[[], Any], like: Tensor | None = None) -> Any:
        """Read an entry into memory of its own. Returns UNFIT after reporting why it cannot be.

        `live` gives the present entry, and `like` a tensor of the module, by which a new one is placed.
        """
        plan = self._plan
        name = self._tree.global_name(local)
        if name not in self._stored:
            if self._tree.key not in plan.saved.adapters:
                plan.mismatch(_MISSING, format_name((self._tree.key, name)))
            return UNFIT
        self._taken.add(name)
        source = self._tree.key, self._stored[name]
        if (info := plan.saved.tensors.get(source)) is None:
            return plan.value(source, None, live, UNFIT)
        present = live()
        dtype = plan.dtype(source)
        if isinstance(present, Tensor):
            like = present
        if isinstance(present, ShardedTensor):
            target: Tensor = present
        elif isinstance(present, DTensor) and present.shape == info.shape:
            target = torch.empty_like(present, dtype=dtype)
        elif isinstance(like, DTensor):
            target = dtensor.replicated(info.shape, dtype, like)
        else:
            device = device_of_type(info.device) if like is None else like.device
            target = empty_in_order(info.shape, info.order, dtype, device)
        fits = all([plan.fill(source, shard) for shard in plan.locator.shards(target, source)])
        if fits:
            return target
        return UNFIT

    def unknown_under(self, prefix: str, is_wanting: bool) -> list[str]:
        """List the checkpoint's names there that load code may know. Under a `rename`, their local names are lost.

        Those of a module that this rank lacks are likely another rank's, unless some tensor here `is_wanting` a value.
        """
        if self._tree.is_renamed:
            return []
        known = self._taken | self._listed
        left = [name for name in self._stored if name.startswith(prefix) and name not in known]
        if is_wanting or self._plan.world_size == 1:
            return left
        present = {inner for inner, _ in self._tree.modules}
        return [name for name in left if name[: name.rfind(".") + 1] in present]

    def _site_of(self, name: str) -> "_Site | None":
        ends = (at + 1 for at, letter in enumerate(name) if letter == ".")
        return next((self._sites[name[:end]] for end in (0, *ends) if name[:end] in self._sites), None)


class _Site:
    """One outermost module with code of its own for saving or loading."""

    def __init__(self, loading: Loading, prefix: str, module: nn.Module) -> None:
        self._loading = loading
        self._prefix = prefix
        self._module = module
        self._plan = loading._plan
        self._tree = loading._tree
        authors = [author for inner, found in loading._authors.items() if inner.startswith(prefix) for author in found]
        self.loads_itself = bool(authors)
        self._is_users = any(map(_is_users, authors))
        self._live = self._entries()
        self.additions = additions(self._tree, "", self._live)
        self._given: dict[str, Any] = {}
        self._versions: dict[str, int] = {}
        self._missing: dict[str, ModuleTensor | None] = {}

    def defers(self, member: ModuleTensor, source: str | None) -> bool:
        plan = self._plan
        local = member.local_names[0]
        if source is None:
            self._missing |= dict.fromkeys(member.local_names, member)
            plan.converted.add((member.key, member.names[0]))
            return True
        has_other_shape = plan.saved.tensors[member.key, source].shape != member.shard.shape
        if has_other_shape and not member.is_observed:  # an observer takes the shape that it is given
            has_other_shape = not plan.may_resize((member.key, source), member.shard.shape)
        # Another tool has stored what the module's state dict had, where we store the tensor itself.
        if not (has_other_shape or (plan.saved.has_state_dicts and self._is_transformed(member))):
            return False
        value = self._loading.take(local, lambda: self._live.get(local), member.owner)
        self._given |= dict.fromkeys(member.local_names, value)
        return True

    def finish(self) -> bool:
        """Plan what it needs. Returns whether that is a call of its `load_state_dict`."""
        plan = self._plan
        loading = self._loading
        prefix = self._prefix
        for name, present in self.additions.items():
            if self._is_users and self._tree.global_name(name) not in loading._stored:
                plan.note("not in the checkpoint, and left to its module's code for loading", loading.label(name))
                self._missing[name] = None
                continue
            value = loading.take(name, functools.partial(self.additions.get, name))
            self._given[name] = value
            if isinstance(value, Tensor) and not (self.loads_itself or is_like(present, value)):
                plan.mismatch("of another shape or dtype", loading.label(name))
                self._given[name] = UNFIT
        if self.loads_itself:
            like = next((member.owner for member in self._missing.values() if member), None)
            for name in loading.unknown_under(prefix, bool(self._missing)):
                self._given[name] = loading.take(name, lambda: None, like)
        self._given = {name: value for name, value in self._given.items() if value is not UNFIT}
        if not (self._is_users or (self.loads_itself and (self._given or self._missing))):
            self._live = {}
            if self._given:
                loading.call(prefix, lambda: self._put_in_place(list(self._given)))
            return False
        for inner, module in self._tree.modules:
            if inner.startswith(prefix) and has_extra(module):
                value = loading.take(inner + EXTRA_STATE, module.get_extra_state)
                if value is not UNFIT:
                    self._given[inner + EXTRA_STATE] = value
        self._versions = self._saved_versions()
        self._live = {name: value for name, value in self._live.items() if self._is_member(name)}
        loading.call(prefix, self._load)
        return True

    def _saved_versions(self) -> dict[str, int]:
        """Give the `_version` of each module as it was saved, by which its code may convert a value."""
        tree = self._tree
        authors = self._loading._authors
        versions = {}
        if not tree.is_renamed:
            versions = self._loading.versions()
        for prefix, module in tree.modules:
            is_users = prefix.startswith(self._prefix) and any(map(_is_users, authors.get(prefix, ())))
            if is_users and prefix not in versions and "_version" in vars(type(module)):
                self._plan.note(
                    "loaded as of their present _version, since none was saved", self._loading.label(prefix)
                )
        return versions

    def _is_member(self, name: str) -> bool:
        return name in self._tree.by_local_name

    def _is_transformed(self, member: ModuleTensor) -> bool:
        entry = self._live.get(member.local_names[0])
        return (
            address(entry) not in (None, address(member.shard.tensor))
            and type(entry) is Tensor
            and not member.is_sharded
        )

    def _entries(self) -> dict[str, Any]:
        return {self._prefix + without_wrappers(name): value for name, value in self._module.state_dict().items()}

    def _load(self) -> None:
        members = {self._tree.by_local_name[name] for name in self._live if name not in self._given}
        # Its code may round on the way out, as when it saves in half precision.
        exact = [(item.shard.tensor, item.shard.tensor.clone()) for item in members if self._is_transformed(item)]
        missing, unexpected = self._call(self._state_dict())
        if not self._missing:
            for tensor, kept in exact:
                tensor.copy_(kept)
        self._put_in_place([name for name in unexpected if name in self.additions and name in self._given])
        self._report(_MISSING, [name for name in missing if name in self._missing])
        unknown = [name for name in unexpected if name in self._given and name not in self.additions]
        if self._plan.world_size == 1:
            self._report(NOT_IN_MODEL, unknown)
        else:
            self._plan.leave(self._tree.key, NOT_IN_MODEL, map(self._loading.label, unknown))

    def _state_dict(self) -> Any:
        """Make its state dict as it was saved."""
        module = self._module
        prefix = self._prefix
        state_dict: Any = module.state_dict()
        own_names = {prefix + without_wrappers(name): name for name in state_dict}
        for name in self._missing.keys() & own_names.keys():
            del state_dict[own_names[name]]
        sizes = {name: address(value) for name, value in state_dict.items()}
        room = COPY_BYTES
        for nbytes, name in sorted((found[1], name) for name, found in sizes.items() if found):
            if (room := room - nbytes) >= 0:
                state_dict[name] = state_dict[name].clone()
        # A compiled module's names have one more part in a state dict.
        compiled = [f"{name}." for name, _ in module.named_modules() if name.endswith("_orig_mod")]
        for name, value in self._given.items():
            own = name.removeprefix(prefix)
            for outer in compiled:
                stem = outer.removesuffix("_orig_mod.")
                if own.startswith(stem):
                    own = outer + own.removeprefix(stem)
            state_dict[own_names.get(name, own)] = value
        for path, metadata in getattr(state_dict, "_metadata", {}).items():
            inner = prefix
            if path:
                inner += without_wrappers(f"{path}.")
            if inner in self._versions:
                metadata["version"] = self._versions[inner]
        return state_dict

    def _call(self, state_dict: Any) -> tuple[list[str], list[str]]:
        """Load it, and return the names that were missing and those that were not expected."""
        module = self._module
        base = self._prefix
        results = list[Any]()
        if not _is_called_itself(base, module):
            # Under stand-ins for its parents, so that its code sees the names that it would in the whole model.
            metadata = {(base + path).rstrip("."): item for path, item in getattr(state_dict, "_metadata", {}).items()}
            state_dict = OrderedDict((base + name, value) for name, value in state_dict.items())
            state_dict._metadata = metadata
            for name in reversed(base.rstrip(".").split(".")):
                parent = nn.Module()
                parent._modules[name] = module
                module = parent
            base = ""
        options = {}
        if "strict" in inspect.signature(module.load_state_dict).parameters:
            options = {"strict": False}
        # An override may not pass torch's result on.
        with nn.Module.register_load_state_dict_post_hook(module, lambda _, result: results.append(result)):
            module.load_state_dict(state_dict, **options)
        if not results:  # it does all by itself, and has not said what it took
            known = self.additions.keys() | self._tree.by_local_name.keys() | self._loading._listed
            return list(self._missing), [name for name in self._given if name not in known]
        missing, unexpected = ([base + without_wrappers(name) for name in names] for names in results[-1])
        return missing, unexpected

    def _put_in_place(self, names: list[str]) -> None:
        """Restore entries that no code loads. One that is no view of live memory must have become equal by itself."""
        if not names:
            return
        present = self._entries()
        for name in names:
            live = present.get(name)
            saved = self._given[name]
            if isinstance(live, Tensor) and not isinstance(live, ShardedTensor) and is_like(live, saved):
                live.copy_(saved)
        present = self._entries()
        differing = [name for name in names if not _is_same(present.get(name), self._given[name])]
        self._report("different from what was saved, and no code of the module loads it", differing)

    def _report(self, what: str, names: list[str]) -> None:
        labels = list(map(self._loading.label, names))
        if labels and self._plan.strict:
            raise MismatchError(f"{self._plan.saved.path} does not fit the state:\n  {what}: {abbreviate(labels, 20)}")
        for label in labels:
            self._plan.note(f"not restored, {what}", label)


def _is_same(present: Any, saved: Any) -> bool:
    def extension(item: Any, path: values.Path) -> Any:
        if isinstance(item, ShardedTensor):
            return values.Tagged("shards", {"": [shard.tensor for shard in item.local_shards()]})
        if isinstance(item, DTensor):
            local = item.to_local()
        else:
            local = item
        if type(local) is Tensor:
            local = local.detach().cpu().contiguous()
        return codec.torch_object(local, path)

    return values.encode(present, (), extension) == values.encode(saved, (), extension)


def _is_called_itself(prefix: str, module: nn.Module) -> bool:
    """Torch calls only the root's `load_state_dict`. Another's counts if it is the other half of its `state_dict`."""
    return not prefix or type(module).state_dict is not nn.Module.state_dict


def _authors(prefix: str, module: nn.Module) -> list[str]:
    """Name the Python modules that its code for loading comes from."""
    kind = type(module)
    functions: list[Any] = [kind._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]
    if _is_called_itself(prefix, module):
        functions.append(kind.load_state_dict)
    return [author for author in map(_author, functions) if not f"{author}.".startswith(_ROUTINE)]


def _author(function: Any) -> str:
    function = getattr(function, "hook", function)
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def _is_users(author: str) -> bool:
    return not author.startswith("torch.")
