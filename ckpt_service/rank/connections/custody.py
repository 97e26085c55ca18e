"""Snapshots that outlive a private cluster: leaving them with custodians, and taking over those of an earlier job.

On a cluster of the user's, a dead job's keepers simply linger. A private one ends with its job, or with its first host.
"""

import json
import logging
import os
import subprocess
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ckpt_service.errors import CheckpointError, explain
from ckpt_service.memory import custodian
from ckpt_service.memory.arena import ArenaHandle
from ckpt_service.memory.custodian import Charge, lock_for_rank
from ckpt_service.protocol import MARGIN_S, Peer, Settings, Transport, names
from ckpt_service.protocol.keeper.heir import Heir
from ckpt_service.protocol.processes import Process, command_lines, start_apart

log = logging.getLogger("ckpt_service")


@dataclass(frozen=True)
class _Held:
    """An arena that this rank has locked."""

    lock: int
    custodian: Process


class Custody:
    """One rank's. The first rank of a host `inherits` what earlier jobs on the run have left there."""

    def __init__(self, transport: Transport, settings: Settings, coordinator: str, inherits: bool) -> None:
        self._transport = transport
        self._settings = settings
        self._job = coordinator
        self._run_key = names.run_key(settings.location.url)
        self._own: _Held | None = None
        self._inherited: dict[str, tuple[Peer[Heir], _Held]] = {}  # by the heir's name
        if inherits:
            for pid, charge in self._custodians():
                with suppress(OSError):  # it has just ended
                    self._inherit(pid, charge)

    def take_over(self) -> None:
        """Have the heirs offer their snapshots. Call it once the job has claimed its run."""
        for name, (heir, _) in list(self._inherited.items()):
            try:
                heir.call(Heir.take_over)
            except CheckpointError as error:
                log.warning("snapshots that an earlier job has left on this host cannot be used: %s", error)
                self._disinherit(name)

    def guard(self, arena: ArenaHandle) -> None:
        """Give the arena of this rank's keeper a custodian, in place of that of the keeper before."""
        before = self._own
        try:
            self._own = self._start_custodian(arena)
        except OSError as error:
            raise CheckpointError(f"cannot start a process to hold this rank's snapshots: {explain(error)}") from error
        if before:
            before.custodian.kill()
            os.close(before.lock)
            for name in list(self._inherited):  # they may have died with that keeper's node
                self._disinherit(name)

    def close(self, linger: bool) -> None:
        """Leave the snapshots for a successor, or else free them. Those of a rank that is stuck go too."""
        if not linger:
            of_this_job = [Process(pid) for pid, charge in self._custodians() if charge.job == self._job]
            for process in [*of_this_job, *(held.custodian for _, held in self._inherited.values())]:
                process.kill()
        for name in list(self._inherited):
            self._disinherit(name)
        own = self._own
        self._own = None
        if own:
            os.close(own.lock)

    def _disinherit(self, name: str) -> None:
        """End an heir, and leave its arena to its custodian, for `linger_s`."""
        heir, held = self._inherited.pop(name)
        heir.tell(Heir.exit)
        os.close(held.lock)

    def _start_custodian(self, arena: ArenaHandle) -> _Held:
        # A lock belongs to one opening of a file, so the custodian gets another.
        with open(arena.path, "r+b") as ours, open(arena.path, "r+b") as theirs:
            lock_for_rank(ours.fileno())
            linger_s = self._settings.staging.linger_s
            charge = Charge(self._run_key, self._job, theirs.fileno(), arena.buffer_bytes, arena.buffers, linger_s)
            arguments = custodian.__name__, json.dumps(charge)
            process = start_apart(arguments, [theirs.fileno()], self._settings.signals, os.environ, subprocess.DEVNULL)
            threading.Thread(target=process.wait, name="ckpt-custodian", daemon=True).start()
            return _Held(os.dup(ours.fileno()), Process(process.pid))

    def _inherit(self, pid: int, charge: Charge) -> None:
        with open(f"/proc/{pid}/fd/{charge.descriptor}", "r+b") as file:
            if not lock_for_rank(file.fileno()):
                return  # its job is alive
            lock = os.dup(file.fileno())
        arena = ArenaHandle(os.getpid(), lock, os.fstat(lock).st_ino, charge.buffer_bytes, charge.buffers, 1.0)
        name = names.keepers_of(self._job, self._settings) + uuid.uuid4().hex
        heir = self._transport.start(Heir, name, arena, os.getpid())
        peer = replace(heir, title="their holder", timeout_s=self._settings.timeout_s + MARGIN_S)
        self._inherited[name] = peer, _Held(lock, Process(pid))

    def _custodians(self) -> Iterator[tuple[int, Charge]]:
        """Find those of this run on this host."""
        for pid, line in command_lines():
            if line[-3:-1] == ["-m", custodian.__name__]:
                with suppress(ValueError, TypeError):  # it is of another release
                    charge = Charge(*json.loads(line[-1]))
                    if charge.run_key == self._run_key:
                        yield pid, charge
