"""What scripts save beside a model: schedulers, scalers, EMA copies and second optimizers."""

import io
from pathlib import PurePosixPath

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from ckpt_service import CheckpointError, load
from ckpt_service.interop.formats.pickles import read_pickle
from tests.support.offline import command, restore
from tests.support.zoo import assert_same


def twins():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def stepped(model, parameters):
    optimizer = torch.optim.Adam(parameters)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer


def save(path, **objects):
    torch.save({key: value and value.state_dict() for key, value in objects.items()}, path / "a.pt")
    return path / "a.pt"


def test_keys_that_dcp_made_strings_become_integers_again(tmp_path):
    def make(milestones):
        optimizer = torch.optim.SGD((model := twins()).parameters(), lr=1)
        return {"model": model, "scheduler": lr_scheduler.MultiStepLR(optimizer, milestones)}

    saved, target = make([2, 5]), make([9])
    dcp.save(
        {key: value.state_dict() for key, value in saved.items()} | {"seen": {3: "a"}},
        checkpoint_id=tmp_path,
        no_dist=True,
    )
    restore(state := target | {"seen": {0: ""}}, tmp_path)
    assert (state["scheduler"].milestones, state["seen"]) == ({2: 1, 5: 1}, {3: "a"})
    assert load(tmp_path)["scheduler"]["milestones"] == {2: 1, 5: 1}


def test_an_ema_is_never_given_the_plain_weights(tmp_path):
    model, averaged, target = twins(), swa_utils.AveragedModel(twins()), twins()
    with pytest.raises(CheckpointError, match="several candidates for 'ema': model, model_ema"):
        restore({"ema": target}, save(tmp_path, model=model, model_ema=twins()))
    restore({"ema": target}, save(tmp_path, model=model, model_ema=averaged), keys={"ema": "model_ema"})
    assert_same(target.state_dict(), averaged.module.state_dict())


def test_groups_in_another_order_are_refused_even_with_no_state_to_show_it(tmp_path):
    def make(order):
        model = twins()
        kinds = {"weight": 0.1, "bias": 0.0}
        groups = [{"params": [getattr(layer, kind) for layer in model], "weight_decay": kinds[kind]} for kind in order]
        return {"model": model, "optimizer": torch.optim.SGD(groups)}

    path = save(tmp_path, **make(["bias", "weight"]))
    with pytest.raises(CheckpointError, match="the settings of those here in another order"):
        restore(make(["weight", "bias"]), path)
    command("export", path, tmp_path / "out")
    assert_same(load(tmp_path / "out")["model"], torch.load(path)["model"])


def test_a_subset_that_the_shapes_do_not_confirm_is_noted(tmp_path):
    model, target = twins(), twins()
    path = save(tmp_path, model=model, optimizer=stepped(model, model[0].parameters()))
    notes = restore({"model": target, "optimizer": torch.optim.Adam(target[0].parameters())}, path)
    assert "must train the same ones: other parameters have such shapes too" in notes


def test_import_does_not_guess_which_model_an_optimizer_trained(tmp_path):
    model, critic = twins(), twins()
    optimizers = {"optimizer": stepped(model, model.parameters()), "critic_opt": stepped(critic, critic.parameters())}
    path = save(tmp_path, model=model, critic=critic, **optimizers)
    assert "cannot tell which parameter" in command("import", tmp_path / "run", path, status=1)


def test_a_scheduler_or_scaler_of_another_kind_is_refused_before_any_change(tmp_path):
    model, target = twins(), twins()
    optimizer, before = (
        torch.optim.SGD(target.parameters()),
        {name: t.clone() for name, t in target.state_dict().items()},
    )
    cases = [
        (lr_scheduler.StepLR(optimizer, 2), lr_scheduler.CosineAnnealingLR(optimizer, 5)),
        (None, lr_scheduler.StepLR(optimizer, 2)),
        (torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu")),
    ]
    for saved, live in cases:
        with pytest.raises(CheckpointError, match=r"another kind of object: other \(saved"):
            restore({"model": target, "other": live}, save(tmp_path, model=model, other=saved))
    assert_same(target.state_dict(), before)


def test_old_batch_norm_weights_keep_the_live_counter(tmp_path):
    saved, target = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    saved(torch.randn(3, 2))
    torch.save({name: tensor for name, tensor in saved.state_dict().items() if "num_" not in name}, tmp_path / "a.pt")
    assert "left as they are: num_batches_tracked" in restore({"model": target}, tmp_path / "a.pt")
    assert_same(target.state_dict(), saved.state_dict() | {"num_batches_tracked": torch.tensor(0)})


@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
def test_a_path_is_read_whichever_python_has_pickled_it(module):
    """Python 3.13 keeps the class in a module of another name."""
    pickled = b"\x80\x02c" + module + b"\nPosixPath\nX\x03\x00\x00\x00a/b\x85R."
    assert read_pickle(io.BytesIO(pickled), "a.pt") == PurePosixPath("a/b")
