"""A run that is put through failures, kills, races, divergence and damage, and a record of what it has promised."""

import functools
import random
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ckpt_service import CheckpointError, Keep, list_checkpoints, load
from ckpt_service.errors import DamageError, DivergedError, StorageError, SupersededError
from ckpt_service.format.index import INDEX, base_in_index
from ckpt_service.format.manifest import Kind
from ckpt_service.format.part import data_name
from ckpt_service.protocol.coordinator.reporting import recorder
from ckpt_service.storage.run import reading
from ckpt_service.storage.run.marks import IntentMarkers, Purpose
from ckpt_service.storage.run.pruning import prune
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.run.verify import verify
from ckpt_service.storage.stores.location import Location
from tests.faults.job import HANG_S, Job, check_loaded
from tests.faults.stores import CountingLocation

# What may rightly go wrong when storage fails or others are at work.
EXPLAINED = (
    *("storage failed", "has taken over", "pruned as abandoned", "is being removed", "has no checkpoint of step"),
    *("has diverged", "fail their checksum"),
)


@dataclass
class Event:
    """A save, or a restore. The run may go on from one that was not acknowledged, and must from one that was."""

    epoch: int
    step: int | None
    is_acknowledged: bool = False
    was_latest: bool = False  # a restore that asked for the latest


class Process:
    def __init__(self, world):
        self.world, self.location = world, CountingLocation.of(world.url)
        self.points = self.location.points


class Trainer(Process):
    """As a user's loop: it restores first, and again after a restore that has failed."""

    def __init__(self, world, keep=None, incremental=None):
        super().__init__(world)
        self.job = world.stack.enter_context(
            Job(self.location, keep, incremental=world.is_incremental if incremental is None else incremental)
        )
        self.may_save = False

    def start(self):
        self.job.open()
        self.restore()

    def save(self, kind=Kind.SHARDED, diverges=False):
        assert self.may_save
        self.world.steps += 1
        event = Event(self.job.epoch, self.world.steps)
        if diverges:
            self.world.diverged.add(event.step)
        else:
            self.world.events.append(event)
        trained = torch.nn.Parameter(torch.full([3], torch.nan if diverges else 1.0))
        assert self.job.save(event.step, kind, lambda _: {"trained": trained}).is_good != diverges
        event.is_acknowledged = True

    def restore(self, step=None):
        self.world.events.append(event := Event(self.job.epoch, None, was_latest=step is None))
        self.may_save = False
        try:
            event.step = self.job.restore(step)
            event.is_acknowledged = self.may_save = True
        except CheckpointError:
            event.step = self.job.tried and Attempt.parse(self.job.tried.rpartition("/")[2]).step
            raise


class Pruner(Process):
    def prune(self, keep, abandoned_s=0):
        prune(Run(self.location.open()), keep, abandoned_s)


class Reader(Process):
    step = None

    def load(self):
        """Returns the step, whose values it has checked."""
        with mock.patch.object(reading, "Location", SimpleNamespace(of=lambda *_: self.location)):
            loaded = load(self.world.url)
        check_loaded(loaded, loaded["step"])
        self.step = loaded["step"]
        return self.step


class World:
    def __init__(self, url, incremental=False):
        self.url, self.stack, self.is_incremental = str(url), ExitStack(), incremental
        self.events, self.steps = [], 0
        self.diverged, self.harmed = set(), set()  # by step
        self._verified, self._noticed = set(), set()

    def __enter__(self):
        # A job writes its record only as it starts and ends. Writes by the clock would shift the points.
        self.stack.enter_context(mock.patch.object(recorder, "WRITE_EVERY_S", 3600))
        return self

    def __exit__(self, *_):
        self.stack.close()

    def trainer(self, keep=None, saves=0):
        (trainer := Trainer(self, keep)).start()
        for _ in range(saves):
            trainer.save()
        return trainer

    def disturb(self, process, action, point, how):
        """Fail or kill at a point of `action`. Returns whether it has that many points."""
        process.points.at(point, getattr(process.points, how))
        attempt(action)
        was_reached = process.points.passed > point
        process.points.at(None, None)
        return was_reached

    def interleave(self, first, action, point, second, other_action, other_point):
        """Hold `first` at its point, run `second` up to its own, let `first` end, and then `second`."""
        second_waits, first_ended, errors = threading.Event(), threading.Event(), []

        def hold_second():
            second_waits.set()
            assert first_ended.wait(HANG_S)

        def run_second():
            try:
                attempt(other_action, is_racing=True)
            except BaseException as error:
                errors.append(error)
            second_waits.set()

        def hold_first():
            thread.start()
            assert second_waits.wait(HANG_S)

        thread = threading.Thread(target=run_second)
        first.points.at(point, hold_first)
        second.points.at(other_point, hold_second)
        attempt(action, is_racing=True)
        was_reached = first.points.passed > point
        first.points.at(None, None)
        first_ended.set()
        if thread.ident:
            thread.join()
        second.points.at(None, None)
        if errors:
            raise errors[0]
        return was_reached

    @property
    def run(self):
        return Run(Location.of(self.url).open())

    def lineage(self):
        """The steps that lead to the present, newest first. Nothing else may be at work."""
        run = self.run
        return [item.step for item in run.lineage() if run.is_committed(item)]

    def sound(self):
        """Those of them that are truly good, whatever the run knows."""
        return [step for step in self.lineage() if step not in self.diverged | self.harmed]

    def harm(self, rng):
        """Flip a byte of a checkpoint, unless it is the last sound one or may be a base. Nobody is told."""
        sound, run = self.sound(), self.run
        infos = [
            info for info in list_checkpoints(self.url) if info.step in sound and (info.base or not self.is_incremental)
        ]
        if len(sound) > 1 and infos:
            info = rng.choice(infos[-2:])
            folder = run.folder_of(run.attempt_at(info.path))
            data = folder.get(name := data_name(0, 0))
            folder.put(name, bytes(byte ^ 1 for byte in data))
            self.harmed.add(info.step)
            self.events.append(Event(run.newest_epoch(), self.sound()[0]))

    def check(self):
        """The run lists only whole checkpoints, and its last good one is one that it has a right to go on from."""
        allowed = {None}
        for event in sorted(self.events, key=lambda event: event.epoch):
            assert not (event.was_latest and event.is_acknowledged) or event.step in allowed, self.events
            if event.step is not None:
                allowed = {event.step} if event.is_acknowledged else allowed | {event.step}
        last_good = next(iter(self.sound()), None)
        assert last_good in allowed, f"the last good checkpoint is lost: {self.events}"
        listed = list_checkpoints(self.url)
        assert self.harmed <= {info.step for info in listed} | self._unnoticed(listed)
        for info in listed:
            assert bool(info.diverged) == (info.step in self.diverged)
            if info.step not in self.harmed:
                assert not info.damaged
                assert verify(Location.of(info.path).open(), every_byte=info.path not in self._verified) == []
                self._verified.add(info.path)
        if last_good is not None:
            check_loaded(load(self.url, step=last_good), last_good)
        latest = next(iter(self.lineage()), None)
        if latest is None or latest in self.diverged:
            with pytest.raises(CheckpointError, match="has diverged" if latest else "there is no checkpoint at"):
                load(self.url)
        elif latest == last_good:  # otherwise a read would tell the run of the damage
            assert load(self.url)["step"] == latest
        return [info.step for info in listed]

    def _unnoticed(self, listed):
        """The harmed steps that a rule may have deleted, since they were never marked."""
        self._noticed |= {info.step for info in listed if info.damaged}
        return self.harmed - self._noticed

    def check_it_goes_on(self):
        self.check()
        run = self.run
        (marks := IntentMarkers(run)).clear(marks.all(Purpose.READING))  # as they lapse, if a reader was killed
        (trainer := Trainer(self, Keep(last=1), incremental=False)).start()
        trainer.save()
        # A save that has its index may yet be committed by the job that was replaced, so its base stays too.
        unfinished = [run.folder_of(item) for item in run.attempts() if not run.is_committed(item)]
        bases = [folder.read(INDEX, base_in_index) for folder in unfinished if INDEX in folder.names()]
        left = set(self.check()) - {base.step for base in bases if base}
        bad = [info for info in list_checkpoints(self.url) if not info.is_good]
        left -= {info.step for info in bad} | {run.attempt_at(info.base).step for info in bad if info.base}
        assert left == {self.steps} and sum(bool(info.diverged) for info in bad) <= 1


def attempt(action, is_racing=False):
    try:
        action()
    except CheckpointError as error:
        # A checkpoint can go between being chosen and being marked.
        is_gone = is_racing and isinstance(error, DamageError) and "is missing" in str(error)
        if not (is_gone or any(words in str(error) for words in EXPLAINED)):
            raise


def run_schedule(seed, url):
    """Six turns, in each of which something goes wrong with a start, a save, a rollback, a pruning or a read.

    Some saves diverge, and some checkpoints rot. The jobs of an odd seed are incremental.
    """
    rng = random.Random(seed)

    def a_keep():
        return rng.choice([Keep(last=1), Keep(last=1), Keep(last=2), Keep(last=1, every_steps=3), Keep()])

    def own_action():
        step = rng.choice(listed) if listed and rng.random() < 0.4 else None
        if step or not trainer.may_save:
            return trainer, functools.partial(trainer.restore, step)
        return trainer, functools.partial(trainer.save, rng.choice(list(Kind)), bool(listed) and rng.random() < 0.3)

    def pruning():
        return (pruner := Pruner(world)), functools.partial(pruner.prune, a_keep())

    def read():
        return (reader := Reader(world)), reader.load

    def rival():
        def take_over(step=rng.choice([None, *listed]), saves=rng.random() < 0.5):  # noqa: B008
            other.job.open()
            other.restore(step)
            if saves:
                other.save()

        return (other := Trainer(world, a_keep())), take_over

    def a_point():
        return rng.randrange(rng.choice([30, 60, 120]))

    with World(url, incremental=seed % 2 == 1) as world:
        trainer = world.trainer(a_keep(), saves=rng.randrange(4))
        for _ in range(6):
            if rng.random() < 0.3:
                world.harm(rng)
            listed = [step for step in world.check() if step not in world.diverged | world.harmed]
            before, latest = len(world.events), world.lineage()[:1]
            readers = [read] if latest else []
            if rng.random() < 0.5:
                parties = [rng.choice([own_action, own_action, pruning, rival, *readers])()]
                world.disturb(*parties[0], a_point(), rng.choice(["fail", "kill"]))
            else:
                parties = [
                    make() for make in rng.sample([own_action, pruning, rng.choice([pruning, rival]), *readers], 2)
                ]
                world.interleave(*parties[0], a_point(), *parties[1], a_point())
            for party, _ in parties:
                if isinstance(party, Reader) and party.step is not None:
                    assert party.step in [*latest, *(event.step for event in world.events[before:])], (
                        "it is an older one"
                    )
            newest = world.run.newest_epoch()
            alive = [one for one in (trainer, *(party for party, _ in parties)) if not one.points.is_dead]
            holders = [one for one in alive if isinstance(one, Trainer) and one.job.epoch == newest]
            if trainer not in holders and trainer.may_save:
                with suppress(SupersededError, StorageError, DivergedError):
                    trainer.save()
                    raise AssertionError("a job that was replaced or killed has committed")
            trainer = holders[0] if holders else world.trainer(a_keep())
        world.check_it_goes_on()
