"""Lightning resumes as if it had never stopped."""

import functools
import signal
from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging

from ckpt_service import Keep, Schedule, list_checkpoints, load
from ckpt_service.integrations.lightning import CheckpointCallback
from tests.support import frameworks, local
from tests.support.frameworks import Crash, asked, crash
from tests.support.frameworks.lightning_job import SAMPLES, Task, fit
from tests.support.offline import restore
from tests.support.zoo import assert_same

launched = functools.partial(frameworks.launched, "lightning_job")


def steps(url):
    return [info.step for info in list_checkpoints(url)]


def after(step, batches):
    return [batch for batch in batches if batch[0] > step]


@pytest.mark.parametrize(
    ("every", "crashed", "arguments"),
    [
        (3, 4, {}),
        (None, 10, {}),
        (5, 11, {"val_check_interval": 6, "loader": {"generator": True}}),
        (5, 11, {"loader": {"num_workers": 1, "persistent_workers": True}}),
        (3, 4, {"loader": {"num_workers": 1}, "max_steps": 13}),
        (5, 11, {"loader": {"stateful": True}}),
        (8, 9, {"loader": {"stateful": True}}),
    ],
)
def test_a_resume_has_the_losses_of_an_unbroken_run(tmp_path, every, crashed, arguments):
    def callback():
        return CheckpointCallback(tmp_path, schedule=every and Schedule(every_steps=every))

    fit(stock := Task(), **arguments)
    with pytest.raises(Crash):
        fit(Task({crashed: crash}), callback(), **arguments)
    resumed = steps(tmp_path)[-1]
    trainer = fit(ours := Task(seed=7), callback(), **arguments)
    assert resumed == crashed // (every or 8) * (every or 8) and ours.batches == after(resumed, stock.batches)
    assert ours.seen == stock.seen and steps(tmp_path)[-1] == trainer.global_step
    assert_same(load(tmp_path, only="model")["model"], stock.state_dict())
    fit(again := Task(), callback(), **arguments)
    assert again.batches == []


def test_a_finished_run_goes_on_for_more_epochs(tmp_path):
    fit(stock := Task())
    fit(Task(), CheckpointCallback(tmp_path), max_epochs=1)
    fit(ours := Task(seed=7), CheckpointCallback(tmp_path))
    assert ours.batches == after(8, stock.batches)


@pytest.mark.parametrize("width", [16, 600])
def test_averaged_weights_and_early_stopping_resume_and_keep_goes_by_a_logged_metric(tmp_path, width):
    def callbacks():
        return WeightAveraging(), EarlyStopping("val_loss", min_delta=100, patience=3)

    def ours():
        return CheckpointCallback(tmp_path / "run", keep=Keep(best=1, metric="val_loss"))

    fit(stock := Task(width=width), *callbacks(), max_epochs=9, default_root_dir=tmp_path)
    with pytest.raises(Crash):
        fit(Task({18: crash}, width=width), *callbacks(), ours(), max_epochs=9)
    trainer = fit(task := Task(seed=7, width=width), *callbacks(), ours(), max_epochs=9)
    assert task.batches == after(16, stock.batches) and trainer.global_step == 32
    assert_same(task.state_dict(), stock.state_dict())
    kept = list_checkpoints(tmp_path / "run")
    assert len(kept) <= 2 and kept[-1].metrics == {"val_loss": trainer.callback_metrics["val_loss"].item()}


def test_it_takes_over_from_a_stock_checkpoint_and_then_prefers_its_own(tmp_path):
    fit(Task(), stock := ModelCheckpoint(tmp_path / "stock"), max_epochs=1)
    for epochs, first in ((2, 9), (3, 17)):
        fit(task := Task(), CheckpointCallback(tmp_path / "run"), ckpt_path=stock.best_model_path, max_epochs=epochs)
        assert (task.batches[0][0], task.seen) == (first, epochs * SAMPLES)


def test_a_file_of_a_run_that_averaged_its_weights_gives_the_trained_ones(tmp_path):
    fit(Task(), WeightAveraging(), stock := ModelCheckpoint(tmp_path), max_epochs=1)
    saved, model = torch.load(stock.best_model_path, weights_only=False), Task()
    restore({"model": model}, stock.best_model_path)
    assert_same(model.state_dict(), saved["current_model_state"])
    restore({"model": model}, stock.best_model_path, keys={"model": "state_dict"})
    assert_same(model.state_dict(), saved["state_dict"])


def test_an_operator_rolls_it_back_across_an_epoch_and_then_stops_it(tmp_path, opened):
    fit(stock := Task())
    task = Task({10: asked(opened, lambda one: one.restore(step=3)), 13: asked(opened, lambda one: one.stop())})
    fit(task, CheckpointCallback(tmp_path, schedule=Schedule(every_steps=3)), min_epochs=3)
    assert task.batches == [one for one in stock.batches if one[0] <= 11] + [
        one for one in stock.batches if 3 < one[0] <= 14
    ]
    assert steps(tmp_path)[-1] == 14


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "model_parallel", "fsdp1"])
def test_two_ranks_that_are_killed_resume_exactly_and_then_on_one(tmp_path, strategy):
    stock = launched(tmp_path / "stock", 2, strategy=strategy, stock=True)
    launched(tmp_path, 2, status=-signal.SIGKILL, strategy=strategy, kill_after=4)
    second = launched(tmp_path, 2, status=-signal.SIGKILL, strategy=strategy, kill_after=7, seed=7)
    assert second == [[batch for batch in batches if 3 < batch[0] <= 7] for batches in stock]
    model, last = Task(), tmp_path / "stock/last.ckpt"
    state = {"model": model, "optimizer": (optimizer := model.configure_optimizers()[0][0])}
    with local.Checkpointer(tmp_path / "taken", state) as ckpt:
        assert last.is_dir() == (strategy != "ddp") and ckpt.restore(last).step == 12
    assert {one["step"].item() for one in optimizer.state.values()} == {12}
    fit(alone := Task(seed=7), CheckpointCallback(tmp_path / "run"))
    assert alone.batches[0][0] == 7 and Counter(len(batch[1]) for batch in alone.batches) == {2: 10 + 22}


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_a_run_on_a_gpu_that_is_killed_resumes_exactly(tmp_path, strategy):
    options = {"strategy": strategy, "accelerator": "cuda"}
    (stock,) = launched(tmp_path / "stock", 1, stock=True, **options)
    launched(tmp_path, 1, status=-signal.SIGKILL, kill_after=4, **options)
    assert launched(tmp_path, 1, seed=7, **options) == [after(3, stock)]


@pytest.mark.slow
def test_sigterm_saves_at_a_boundary_and_then_ends_the_process(tmp_path):
    launched(tmp_path, 1, status=-signal.SIGTERM, kill_after=4, signal=int(signal.SIGTERM))
    stopped = steps(tmp_path / "run")[-1]
    fit(stock := Task())
    fit(ours := Task(seed=7), CheckpointCallback(tmp_path / "run"))
    assert stopped > 4 and ours.batches == after(stopped, stock.batches) != []
