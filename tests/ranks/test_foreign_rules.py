"""How foreign names are matched, and what is refused."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, Source
from tests.support import originals, zoo
from tests.support.offline import restore
from tests.support.originals import STEPS, plain_job
from tests.support.zoo import assert_same


def saved_job(path, optimizer=zoo.adamw, model=lambda names: names):
    job = plain_job(optimizer)
    job.train(*STEPS)
    torch.save({"model": model(job.model.state_dict()), "optimizer": job.optimizer.state_dict()}, path)
    return job


def backwards(parameters):
    return zoo.adamw(list(parameters)[::-1])


def test_an_order_that_conflicts_is_refused_and_param_names_settle_it(tmp_path):
    job, target = saved_job(tmp_path / "a.pt", backwards), plain_job()
    names = [name for name, _ in job.model.named_parameters()][::-1]
    with pytest.raises(CheckpointError, match=r"state of another shape would go to gain .*param_names=\[...\]"):
        restore(target.state, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="does not list its parameters in the model's order"):
        restore(plain_job(backwards).state, tmp_path / "a.pt")
    for wrong, message in ((names[1:], "13 names for 14"), (names[::-1], "another shape"), (names[:1] * 14, "twice")):
        with pytest.raises(CheckpointError, match=message):
            restore(target.state, tmp_path / "a.pt", param_names=wrong)
    assert "matched by Source(param_names=...)" in restore(target.state, tmp_path / "a.pt", param_names=names)
    assert_same(target.whole(), job.whole())


def test_names_in_the_checkpoint_come_before_any_order(tmp_path):
    job, target = plain_job(), plain_job()
    job.optimizer = zoo.adamw([(f"module.{name}", parameter) for name, parameter in job.model.named_parameters()][::-1])
    job.train(*STEPS)
    torch.save({"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}, tmp_path / "a.pt")
    assert "matched by the names in the checkpoint" in restore(target.state, tmp_path / "a.pt")
    assert_same(target.whole(), job.whole())


def test_the_checkpoints_own_order_comes_before_the_models(tmp_path):
    def make(*names):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, target = make("b", "a"), make("a", "b")
    saved["model"]["a"](saved["model"]["b"](torch.ones(2))).sum().backward()
    saved["optimizer"].step()
    torch.save({key: value.state_dict() for key, value in saved.items()}, tmp_path / "a.pt")
    restore(target, tmp_path / "a.pt")
    assert_same(zoo.whole(*target.values()), zoo.whole(*saved.values()))


def trainable(parameters):
    return zoo.adamw([parameter for parameter in parameters if parameter.requires_grad])


@pytest.mark.parametrize(("saved_with", "restored_with"), [(trainable, zoo.adamw), (zoo.adamw, trainable)])
def test_either_optimizer_may_list_the_frozen_parameters(tmp_path, saved_with, restored_with):
    job, target = saved_job(tmp_path / "a.pt", saved_with), plain_job(restored_with)
    restore(target.state, tmp_path / "a.pt")
    assert_same(target.whole(), job.whole())


def test_a_choice_among_layers_of_one_shape_is_never_guessed(tmp_path):
    saved_job(tmp_path / "a.pt", trainable)
    target = plain_job()
    target.model.requires_grad_(True)
    with pytest.raises(CheckpointError, match=r"\[10\] parameters, which .* does not split into in just one way"):
        restore(target.state, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="another kind of optimizer"):
        restore(plain_job(torch.optim.SGD).state, tmp_path / "a.pt")


def test_steps_that_old_releases_saved_as_numbers_become_tensors(tmp_path):
    job, target = saved_job(tmp_path / "a.pt"), plain_job()
    old = torch.load(tmp_path / "a.pt")
    for state in old["optimizer"]["state"].values():
        state["step"] = int(state["step"])
    old["optimizer"]["param_groups"][0]["lr"] = 0.0
    torch.save(old, tmp_path / "a.pt")
    assert "the learning rate of optimizer is 0" in restore(target.state, tmp_path / "a.pt")
    assert_same(target.whole(), job.whole())


def test_a_prefix_is_resolved_against_the_model_and_a_real_child_is_left_alone(tmp_path):
    def nested(depth):
        return nn.Sequential(OrderedDict(module=nested(depth - 1))) if depth else nn.Linear(2, 2)

    for saved_depth, depth in ((1, 1), (2, 1), (1, 0), (0, 1)):
        saved, target = nested(saved_depth), nested(depth)
        torch.save(saved.state_dict(), tmp_path / "a.pt")
        assert ("prefix" in restore({"model": target}, tmp_path / "a.pt")) == (saved_depth != depth)
        assert [p.tolist() for p in target.parameters()] == [p.tolist() for p in saved.parameters()]


def test_rename_and_keys_cover_the_rest(tmp_path):
    def moved(names):
        return {"gan.g." + name.replace("blocks", "layers"): tensor for name, tensor in names.items()} | {
            "gan.d.x": torch.ones(1)
        }

    job = saved_job(tmp_path / "a.pt", model=moved)
    with pytest.raises(CheckpointError, match=r"missing from the checkpoint: model.gain"):
        restore({"model": plain_job().model}, tmp_path / "a.pt")
    for rename in ({"layers.": "blocks."}, lambda name: name.replace("layers", "blocks")):
        target = plain_job()
        restore(target.state, tmp_path / "a.pt", keys={"model": "model.gan.g"}, rename=rename)
        assert_same(target.whole(), job.whole())


def test_several_candidates_need_a_key(tmp_path):
    first, second, target = (nn.Linear(2, 2) for _ in range(3))
    torch.save({"student": first.state_dict(), "teacher": second.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"several candidates for 'model': student, teacher.* keys=\{'model'"):
        restore({"model": target}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="has no 'pupil'; at the top it has student, teacher"):
        restore({"model": target}, tmp_path / "a.pt", keys={"model": "pupil"})
    restore({"model": target}, tmp_path / "a.pt", keys={"model": "teacher"})
    assert_same(target.state_dict(), second.state_dict())


def test_our_own_checkpoints_take_keys_and_rename_too(cpu_ranks):
    def scenario(rank):
        job, target = plain_job(), zoo.build(rank, "fsdp2", seed=7, model=originals.Net)
        job.train(1)
        outer = nn.ModuleDict({"inner": job.model})
        path = rank.save({"ema": outer, "model": nn.Identity(), "adam": job.optimizer})
        for options in ({}, {"rename": {"inner": ""}}):
            target.train(2)
            rank.restore(target.state, Source(path, keys={"model": "ema", "optimizer": "adam"}, **options))
            assert_same(target.whole(), job.whole())

    cpu_ranks(2, scenario)
