"""Which boundaries save, with the coordinator's answers scripted."""

from types import SimpleNamespace

from ckpt_service import Schedule
from ckpt_service.protocol.messages.commands import Action, Command
from ckpt_service.rank.saving.metrics import RecentMetrics
from ckpt_service.rank.saving.scheduler import Scheduler
from ckpt_service.rank.saving.states import SaveState
from ckpt_service.rank.stopwatch import Stopwatch


class Saves:
    """Stands in for the Saver. It defers the saves of the steps in `deferred`, and finds those in `spoiled` so."""

    def __init__(self, deferred=(), spoiled=(), accumulating=(), **schedule):
        self.is_accumulating = lambda step: step in accumulating
        self.blocked_time = Stopwatch()
        self.metrics = RecentMetrics()
        self.requests = []
        self.held = None
        self._deferred, self._spoiled = deferred, spoiled
        self.scheduler = Scheduler(Schedule(**schedule), self, self.start)

    def start(self, request, _boundary=None):
        self.requests.append(request)
        self.hold()
        job = SimpleNamespace(request=request, skips_storage=request.step in self._deferred, changed_tensors=None)
        job.state = SaveState.POSTPONED if request.is_accumulating else SaveState.UPLOADING
        outcome = {"changed_tensors": ["weight"], "skips_storage": True} if request.step in self._spoiled else {}
        vars(job).update(error=None, wait=lambda: True, wait_past=lambda _: True)
        job.await_check = lambda: vars(job).update(outcome)
        return job

    def hold(self):
        self.held = "a boundary"

    def fence(self):
        pass

    hurry_uploads = fence

    def run(self, steps, actions=None):
        for step in steps:
            low, high = self.scheduler.quiet_steps
            if step in (actions or {}) or not low <= step < high:
                self.scheduler.at_boundary(step, None, Command(actions[step]) if step in (actions or {}) else None)
        return [request.step if request.durable else f"snapshot {request.step}" for request in self.requests]


def test_a_save_is_due_on_reaching_or_passing_a_multiple_and_takes_a_snapshots_place():
    assert Saves(every_steps=6, memory_every_steps=3).run([1, 3, 4, 7, 8, 9, 12]) == ["snapshot 3", 7, "snapshot 9", 12]


def test_a_timed_save_needs_a_step_since_the_last_and_moves_no_multiple():
    assert Saves(every_steps=10).run([3, 3, 9, 10], {3: Action.TIMED}) == [3, 10]


def test_a_count_that_goes_back_saves_at_its_own_multiples():
    assert Saves(every_steps=10).run([90, 9, 10, 11]) == [90, 10]


def test_a_deferred_save_is_made_up_once_at_the_coordinators_command():
    assert Saves({10}, every_steps=10).run(range(1, 20), {14: Action.CATCH_UP, 16: Action.CATCH_UP}) == [10, 14]


def test_a_spoiled_save_is_made_up_at_the_next_step_with_nothing_copied_late():
    saves = Saves(spoiled={10}, every_steps=10)
    assert saves.run([9, 10, 10, *range(11, 22)]) == [10, 11, 20]
    assert [request.overlap for request in saves.requests] == [True, False, True]


def test_a_save_or_a_snapshot_that_is_postponed_is_tried_at_each_step_and_moves_no_multiple():
    assert Saves(accumulating={10, 11}, every_steps=10).run(range(1, 21)) == [10, 11, 12, 20]
    assert Saves(accumulating={3}, memory_every_steps=3).run(range(1, 7)) == ["snapshot 3", "snapshot 4", "snapshot 6"]


def test_closing_saves_the_last_boundary_of_a_deferred_save_unless_the_state_has_changed(caplog):
    for held, steps in (("held", [10, 12]), (None, [10])):
        (saves := Saves({10}, every_steps=10)).run(range(1, 13))
        saves.held = held
        assert saves.scheduler.save_deferred() is None
        assert saves.run([]) == steps
    assert caplog.messages == ["the save of step 12 was deferred and never made: the state has changed"]
