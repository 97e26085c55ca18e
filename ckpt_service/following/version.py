"""One version of a run, as a follower reads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ckpt_service.errors import CheckpointError, DamageError, MismatchError, abbreviate
from ckpt_service.following.leases import Lease
from ckpt_service.format import Entry, Name, Region, Saved
from ckpt_service.interop.matching.renamed import as_asked
from ckpt_service.interop.matching.state_dicts import for_state, with_models
from ckpt_service.options import chosen_buffers
from ckpt_service.rank.connections.mailbox import ALONE, Group, on_all_ranks
from ckpt_service.source import Source
from ckpt_service.state.casts import require_fit
from ckpt_service.state.containers import Members
from ckpt_service.state.deepspeed.kinds import is_partitioned
from ckpt_service.state.modules.tensors import stored_tensors
from ckpt_service.state.parts import Parts, is_module
from ckpt_service.state.pieces import Shard, dtype_named
from ckpt_service.state.restore_plan import Read
from ckpt_service.storage.run.standing import mark_damage
from ckpt_service.transfer.restore.atomic import AtomicRestore, Loaded, contents_of
from ckpt_service.transfer.restore.fetch import run_reads

# `tensors` reads this much at a time, or one tensor if that is larger.
BATCH_BYTES = 256 << 20


@dataclass
class Seen:
    """What a follower has had from earlier versions, by the numbers that stand for the stored bytes."""

    streamed: dict[Name, int] = field(default_factory=dict)
    loaded: Loaded = field(default_factory=dict)


class Version:
    """The state of a run after one step. Every byte is checked as it is read, so it never mixes two steps.

    Attributes:
        step: The step that it is of.
        metrics: Those that were saved with it.
        tier: "memory" or "storage".
    """

    def __init__(self, lease: Lease, keys: list[str], seen: Seen, group: Group) -> None:
        self._lease = lease
        self._keys = keys
        self._seen = seen
        self._group = group
        self.step: int = lease.checkpoint.step
        self.metrics: dict[str, float] = dict(lease.checkpoint.manifest.metrics)
        self.tier: str = lease.tier.value

    def __repr__(self) -> str:
        return f"Version(step={self.step}, tier={self.tier!r})"

    def tensors(
        self,
        dtype: torch.dtype | None = None,
        *,
        device: torch.device | str = "cpu",
        changed: bool = False,
        key: str | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield a model's tensors, whole and under their names in its state dict, as an engine's `load_weights` takes.

        Args:
            dtype: Cast floating-point tensors to this.
            device: Where to put them.
            changed: Leave out those that are the same as when this method last yielded them, for any version.
            key: Which of the keys in `only`. By default, the first.
        """
        with self._reading():
            key = self._key(key)
            saved = with_models(self._lease.checkpoint, [key])
            models = [one for one, entry in saved.entries.items() if entry is Entry.MODULE]
            if key not in models:
                raise MismatchError(f"{key} is no model. The version of step {self.step} has {abbreviate(models)}")
            names = stored_tensors(saved, key)
            wholes = [(stored, Region.whole(saved.tensors[stored].shape)) for stored in names.values()]
            contents = dict(zip(names, contents_of(saved, wholes), strict=True))
        streamed = self._seen.streamed
        wanted = [name for name in names if not changed or streamed.get((key, name)) != contents[name]]
        while wanted:
            batch = self._read_batch(saved, [names[name] for name in wanted], dtype, device)
            while wanted and names[wanted[0]] in batch:
                name = wanted.pop(0)
                yield name, batch[names[name]]
                streamed[key, name] = contents[name]
            del batch

    def load_into(
        self, module: nn.Module | Parts, *, key: str | None = None, strict: bool = True, buffers: str | None = None
    ) -> None:
        """Give a module these weights. If that fails, the module is left as it was.

        It reads only the tensors, or the shards of them, that the module does not hold already. They are checked in
        spare memory before any is written, on the module's device if that has the room.

        Args:
            module: A plain, wrapped or sharded module. All the ranks of a sharded one must make the call.
            key: Which of the keys in `only`. By default, the first.
            strict: If false, load what matches, as for a pipeline stage.
            buffers: "saved" or "live", as for `Checkpointer`.
        """
        if not is_module(module):
            raise CheckpointError(f"load_into takes a module, not a {type(module).__name__}")
        key = self._key(key)
        state: dict[str, Any] = {key: module}
        source = Source(self._lease.checkpoint.path, only=[key])
        restores = list[AtomicRestore]()

        def read() -> str:
            with self._reading():
                saved = for_state(as_asked(self._lease.checkpoint, source, Members(state)), source, Members(state))
                restores.append(AtomicRestore(saved, state, [key], strict, self._seen.loaded, chosen_buffers(buffers)))
            return f"version (step {self.step} at {self._lease.attempt.position.name}; give follow the process_group)"

        try:
            on_all_ranks(self._group_for(module), "load", read)
        except BaseException:
            for restore in restores:
                restore.abandon()
            raise
        restores[0].write()

    def _group_for(self, module: nn.Module | Parts) -> Group:
        if self._group is ALONE and _spans_all_ranks(module):
            return None  # the default process group
        return self._group

    def _key(self, key: str | None) -> str:
        if key is None:
            return self._keys[0]
        if key not in self._keys:
            raise CheckpointError(f"follow was given only={self._keys}, which lacks {key!r}")
        return key

    def _read_batch(
        self, saved: Saved, names: list[Name], dtype: torch.dtype | None, device: Any
    ) -> dict[Name, Tensor]:
        """Read the first of `names`, as many as make a batch."""
        batch = dict[Name, Tensor]()
        room = BATCH_BYTES
        for name in dict.fromkeys(names):
            info = saved.tensors[name]
            room -= info.nbytes
            if room < 0 and batch:
                break
            batch[name] = torch.empty(info.shape, dtype=dtype_named(info.dtype), device=device)
        with self._reading():
            run_reads(saved, [Read(name, Shard.whole(tensor)) for name, tensor in batch.items()])
        for name, one in batch.items():
            if dtype and one.is_floating_point():
                require_fit(name, one, dtype)
                batch[name] = one.to(dtype)
        return batch

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            if self._lease.snapshot is None:
                mark_damage(self._lease.checkpoint.folder, error)
            raise DamageError(
                f"the version of step {self.step} cannot be read: {error}. A version is kept only until the next is "
                f"asked for, for at most lease_s={self._lease.seconds:g}, and in memory only while its keepers live. "
                "Go on to the next"
            ) from None


def _spans_all_ranks(module: Any) -> bool:
    """Whether it is sharded over the default process group, whose ranks must then load one version."""
    if not (dist.is_initialized() and isinstance(module, nn.Module)):
        return False
    if is_partitioned(module):
        return True
    meshes = (getattr(parameter, "device_mesh", None) for parameter in module.parameters())
    is_flat = hasattr(module, "_handle") and getattr(module, "world_size", 0) == dist.get_world_size()
    return is_flat or any(mesh is not None and mesh.size() == dist.get_world_size() for mesh in meshes)
