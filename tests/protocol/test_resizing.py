"""What `resize=True` makes of each kind of state, on one rank."""

import argparse

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig
from transformers.optimization import Adafactor

from ckpt_service import CheckpointError, PerRank
from tests.support.local import saved_at
from tests.support.offline import restore
from tests.support.zoo import assert_same, resized, whole


def trained(*sizes, optimizer=torch.optim.AdamW, **settings):
    model = nn.Linear(*sizes)
    state = {"model": model, "optimizer": optimizer(model.parameters(), **settings)}
    model(torch.randn(3, sizes[0])).square().sum().backward()
    state["optimizer"].step()
    return state


def test_the_error_names_the_option_and_nothing_has_changed(tmp_path):
    path = saved_at(tmp_path, trained(4, 5))
    before = whole(*(state := trained(4, 8)).values())
    with pytest.raises(CheckpointError, match=r"(?s)model.weight \(saved \(5, 4\), here \(8, 4\)\).*resize=True"):
        restore(state, path)
    state["model"].bias.data = state["model"].bias.data[None]
    with pytest.raises(CheckpointError, match=r"of another shape: model.bias \(saved \(5,\), here \(1, 8\)\)"):
        restore(state, path, resize=True)
    assert state["model"].weight.equal(before["weight"])


@pytest.mark.parametrize(("sizes", "word"), [((4, 8), "grew"), ((3, 2), "shrank"), ((6, 3), "grew and shrank")])
@pytest.mark.parametrize("form", ["ours", "state dicts", "torch.save"])
def test_the_overlap_is_restored_and_the_notes_say_what_changed(tmp_path, sizes, word, form):
    old = trained(4, 5)
    dicts = {key: value.state_dict() for key, value in old.items()}
    if form == "torch.save":
        torch.save(dicts, path := tmp_path / "old.pt")
    else:
        path = saved_at(tmp_path, old if form == "ours" else dicts)
    new = trained(*sizes)
    expected = resized(whole(*old.values()), whole(*new.values()))
    with pytest.raises(CheckpointError, match="resize=True"):
        restore(new, path)
    notes = restore(new, path, resize=True)
    assert_same(whole(*new.values()), expected)
    assert f"{word}: model.weight (from (5, 4) to {sizes[::-1]})" in notes
    assert f"moments that {word}, with zeros in any new part: optimizer.model.weight.exp_avg" in notes


def test_a_tied_weight_that_was_stored_twice_grows_and_is_cast(tmp_path):
    rows = torch.randn(5, 4)
    save_file({"0.weight": rows, "1.weight": rows.clone()}, tmp_path / "model.safetensors")
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)).half()
    model[1].weight = model[0].weight
    own = model[0].weight.detach().clone()
    assert "saved as equal copies" in restore({"model": model}, tmp_path, resize=True)
    assert model[1].weight.equal(torch.cat([rows.half(), own[5:]]))


def test_a_model_with_load_code_of_its_own_grows(tmp_path):
    old = trained(4, 5)
    new = trained(4, 8)
    for state in (old, new):
        state["model"].register_buffer("prior", torch.rand_like(state["model"].bias))
    path = saved_at(tmp_path, old)
    new["model"].register_load_state_dict_pre_hook(lambda *_: None)
    expected = resized(whole(*old.values()), whole(*new.values()))
    restore(new, path, resize=True)
    assert_same(whole(*new.values()), expected)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (torch.optim.Adamax, {}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adadelta, {}),
        (torch.optim.Adafactor, {}),
        (Adafactor, {}),
    ],
)
def test_each_optimizers_moments_follow_and_it_steps_on(tmp_path, optimizer, settings):
    path = saved_at(tmp_path, old := trained(4, 5, optimizer=optimizer, **settings))
    new = trained(4, 8, optimizer=optimizer, **settings)
    expected = resized(whole(*old.values()), whole(*new.values()))
    restore(new, path, resize=True)
    assert_same(whole(*new.values()), expected)
    new["model"](torch.randn(3, 4)).sum().backward()
    new["optimizer"].step()
    assert new["model"].weight.isfinite().all() and (new["model"].weight != expected["weight"]).all()


@pytest.mark.parametrize(
    ("optimizer", "sizes", "options", "message"),
    [
        (torch.optim.Rprop, (4, 5), {"resize": True}, "a plain moment, and so cannot start at zero: .*step_size"),
        (Adafactor, (5, 5), {"resize": True}, "does not tell how it follows its resized parameter"),
        (torch.optim.Adafactor, (4, 5), {"only": ["optimizer"]}, "state of a parameter of another shape"),
    ],
)
def test_state_that_cannot_follow_is_refused(tmp_path, optimizer, sizes, options, message):
    path = saved_at(tmp_path, trained(*sizes, optimizer=optimizer))
    with pytest.raises(CheckpointError, match=message):
        restore(trained(sizes[0], 8, optimizer=optimizer), path, **options)


def test_an_average_follows_its_weight_a_config_stays_and_other_data_is_as_it_was_saved(tmp_path):
    def state_of(rows):
        model = nn.Embedding(rows, 4)
        config = LlamaConfig(vocab_size=rows, pad_token_id=rows - 1)
        meta = {"config": config.to_dict(), "json": config.to_json_string(), "rows": rows, "tokens": 1000 * rows}
        meta["arguments"] = argparse.Namespace(vocab_size=rows)
        return {"model": model, "ema": {"shadows": [model.weight.detach() + 1]}, "meta": meta}

    old = state_of(5) | {"losses": torch.arange(6.0)}
    path = saved_at(tmp_path, old)
    new = state_of(8) | {"losses": torch.zeros(2)}
    own = new["ema"]["shadows"][0].clone()
    notes = restore(new, path, resize=True)
    assert "would not fit the resized model: meta['config'], meta['json'], meta['rows'], meta['arguments']" in notes
    assert "given their saved size, since no restored weight has changed as they have: losses" in notes
    assert new["ema"]["shadows"][0].equal(torch.cat([old["ema"]["shadows"][0], own[5:]]))
    assert new["meta"] == state_of(8)["meta"] | {"tokens": 5000}
    assert new["losses"].equal(old["losses"])
    # As on a pipeline's stage that lacks the embedding.
    restore(stage := state_of(8), path, resize=True, only=["meta"])
    assert stage["meta"]["config"]["vocab_size"] == 8


@pytest.mark.parametrize("options", [{"resize": True}, {"hyperparameters": "live"}])
def test_an_optimizer_that_is_hidden_in_another_value_is_refused(tmp_path, options):
    def hidden(rows):
        state = trained(4, rows)
        return state | {"optimizer": PerRank(state["optimizer"])}

    path = saved_at(tmp_path, hidden(5))
    with pytest.raises(CheckpointError, match=r"an optimizer inside another value.*: optimizer"):
        restore(hidden(8), path, **options)
