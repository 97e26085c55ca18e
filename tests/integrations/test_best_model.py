"""Trainer's best model is that of the branch that it is on, whatever has been rolled back, deleted or lost."""

import copy
import os

import pytest
import transformers
from transformers import TrainingArguments

from ckpt_service import CheckpointError, Keep, list_checkpoints, load
from ckpt_service.integrations.transformers import Trainer
from tests.support.frameworks import asked
from tests.support.frameworks.trainer import After
from tests.support.offline import command
from tests.support.stores.gated import Gate
from tests.support.table.data import Rows
from tests.support.table.trainer import Model
from tests.support.zoo import assert_same


def scored(folder, scores, steps, kind=Trainer, limit=2, actions=(), source=None, **options):
    """Train with these losses by step, and 9 at any other. `weights` has the last of each evaluated step."""

    class Scored(kind):
        def evaluate(self, **_):
            weights[self.state.global_step] = copy.deepcopy(self.model.state_dict())
            self.log(metrics := {"eval_loss": float(scores.get(self.state.global_step, 9))})
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    often = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": limit}
    arguments = TrainingArguments(str(folder), max_steps=steps, load_best_model_at_end=True, use_cpu=True, **often)
    trainer = Scored(Model(), arguments, None, Rows(), Rows(), callbacks=[After(actions)], **options)
    weights = trainer.weights = {}
    trainer.train(resume_from_checkpoint=source)
    return trainer


def paths(folder):
    return {info.step: info.path for info in list_checkpoints(folder / "ckpt-service")}


@pytest.mark.sweep("4-later0-best0", "2-later2-best2")
@pytest.mark.parametrize(
    ("back_to", "later", "best"),
    [(4, {}, ("first", 4)), (6, {}, ("first", 4)), (2, {4: 0.1}, ("second", 4)), (2, {8: 3.5}, ("second", 8))],
)
def test_after_a_rollback_it_is_that_of_the_new_branch_and_the_best_of_all_stays_too(tmp_path, back_to, later, best):
    runs = {"first": scored(tmp_path, {2: 5, 4: 4, 8: 2}, 8, limit=4)}
    second = runs["second"] = scored(tmp_path, later, 14, limit=1, source=paths(tmp_path)[back_to])
    assert_same(second.model.state_dict(), runs[best[0]].weights[best[1]])
    assert_same(load(second.state.best_model_checkpoint)["model"], runs[best[0]].weights[best[1]])
    of_all = second.weights[4] if 4 in later else runs["first"].weights[8]
    assert_same(load(tmp_path / "ckpt-service", step="best")["model"], of_all)
    assert len(list_checkpoints(tmp_path / "ckpt-service")) <= 3


def test_each_checkpoint_that_stays_keeps_its_own_best_for_an_operator_to_go_back_to(tmp_path, opened):
    scores = {2: 3, 6: 2}

    def go_back():
        del scores[6]
        asked(opened, lambda one: one.restore(step=4))()

    trainer = scored(tmp_path, scores, 12, actions={6: go_back})
    assert_same(trainer.model.state_dict(), trainer.weights[2])


def test_neither_a_keep_of_the_users_nor_prune_deletes_it(tmp_path):
    trainer = scored(tmp_path, {2: 1}, 8, checkpoint_options={"keep": Keep(last=2)})
    assert_same(trainer.model.state_dict(), trainer.weights[2])
    command("prune", tmp_path / "ckpt-service", "--keep-last", 1)
    assert list(paths(tmp_path)) == [2, 8]


@pytest.mark.parametrize("kind", [Trainer, transformers.Trainer])
def test_it_may_lie_in_the_run_or_the_folder_that_this_one_has_gone_on_from(tmp_path, kind):
    first = scored(tmp_path / "first", {2: 1}, 4, kind)
    source = paths(tmp_path / "first")[4] if kind is Trainer else tmp_path / "first/checkpoint-4"
    scored(tmp_path, {}, 6, source=source)
    assert_same(scored(tmp_path, {}, 8, source=True).model.state_dict(), first.weights[2])


@pytest.mark.parametrize(("failing", "best"), [(6, 4), (4, 6)])
def test_a_save_that_fails_for_a_moment_ends_nothing_and_the_best_that_is_left_is_loaded(
    tmp_path, opened, caplog, failing, best
):
    def failure(change):
        return lambda: (opened[-1].saver.settle(), change())

    gate = Gate(tmp_path)
    run = {"checkpoint_url": gate.url, "checkpoint_options": {"storage_options": gate.options}}
    actions = {failing - 1: failure(gate.fail), failing: failure(gate.open)}
    trainer = scored(tmp_path, {2: 5, 4: 1, 6: 2}, 12, actions=actions, **run)
    assert_same(trainer.model.state_dict(), trainer.weights[best])
    assert trainer.state.best_global_step == best and f"step {failing} failed" in caplog.text
    assert ("the best model was that of step 4" in caplog.text) == (best != 4)


def test_with_no_checkpoint_that_has_a_score_the_end_is_an_error(tmp_path, opened):
    def lose_all():
        opened[-1].saver.settle()
        # All at once: the job sweeps after a commit, and would clear a half-deleted folder at the same time.
        os.rename(paths(tmp_path)[2], tmp_path / "lost")

    with pytest.raises(CheckpointError, match="no best model can be loaded"):
        scored(tmp_path, {2: 1, 4: float("nan")}, 4, actions={3: lose_all})
