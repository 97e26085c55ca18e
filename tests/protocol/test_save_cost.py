"""What a save costs training, and the schedule that follows from it."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from ckpt_service import CheckpointError, Schedule, list_checkpoints
from ckpt_service.protocol import Settings, now
from ckpt_service.protocol.coordinator.control.commands import Commands
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.messages.job import RankProgress
from ckpt_service.rank.saving.cost import SaveCost
from ckpt_service.state.describer import Describer
from tests.support import zoo
from tests.support.clock import on_a_virtual_clock
from tests.support.local import Checkpointer
from tests.support.waiting import until


def test_the_cost_of_a_save_is_what_it_held_up_and_slowed_but_no_evaluation():
    cost = SaveCost()
    for _ in range(3):
        cost.on_boundary(1.0, 0.0, False)
    cost.on_save()
    for step_s, is_saving in ((1.3, True), (60, True), (1.05, True)):
        cost.on_boundary(step_s, 0.2, is_saving)
    assert cost.seconds is None
    cost.on_boundary(1.0, 0.2, False)
    assert cost.seconds == pytest.approx(0.2 + 0.1 + 0.05)


def test_a_model_with_tied_weights_is_described_once_until_they_are_untied():
    model = zoo.Net()
    describer = Describer({"model": model}, 1)
    first = describer.describe()
    assert describer.describe().recipe is first.recipe is not None
    model.head.weight = torch.nn.Parameter(model.embed.weight.detach().clone())
    assert len(describer.describe().pieces) == len(first.pieces) + 1


def test_a_schedule_by_overhead_saves_and_reports_the_cost(tmp_path):
    with Checkpointer(tmp_path, {"weights": torch.zeros(3)}, schedule=Schedule(overhead=0.5)) as ckpt:
        steps = iter(range(1, 10**6))
        until(
            lambda: (
                ckpt.step(next(steps))
                and len(list_checkpoints(tmp_path)) > 1
                and ckpt._rank.progress.report().save_cost_s
            )
        )
    for wrong in (0, 1, 5, "1%", True):
        with pytest.raises(CheckpointError, match="overhead must be a share"):
            Schedule(overhead=wrong)


@pytest.mark.parametrize(
    ("every_s", "costs", "interval_s"), [(None, (0.2, 0.5), 50), (20, (0.5, 0.2), 20), (None, (None,), 3)]
)
@on_a_virtual_clock
async def test_the_interval_is_the_highest_cost_over_the_overhead(every_s, costs, interval_s):
    async def carry_out(_):
        given.append(now())

    async def generation():
        progress = {rank: RankProgress(0, 0, 0, cost) for rank, cost in enumerate(costs)}
        return SimpleNamespace(progress=progress, ballots=SimpleNamespace(carry_out=carry_out))

    given, schedule = [], Schedule(every_s=every_s, overhead=0.01)
    commands = Commands(Settings.of("unused", schedule), generation, Journal())
    commands.start(SimpleNamespace(last_began=0, commits=SimpleNamespace(settle=lambda: asyncio.sleep(0))))
    await asyncio.sleep(2.5 * interval_s)
    assert given == pytest.approx([interval_s, 2 * interval_s])
