"""A model that does not match its checkpoint is refused, cast or restored in part."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError
from tests.support import zoo
from tests.support.zoo import assert_same, build


def test_a_restore_that_is_not_strict_must_restore_a_tensor_and_is_not_advised_for_weights(cpu_ranks):
    def scenario(rank):
        model, renamed = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(OrderedDict(layer=nn.Linear(2, 2)))
        path = rank.save({"model": model, "epoch": 1, "mean": torch.ones(2)})
        others = {"epoch": 0, "mean": torch.zeros(2)}
        for state in (
            {"model": renamed, **others},
            {"net": model, **others},
            {"epoch": 0, "std": torch.ones(2)},
            {"a": 1},
        ):
            for strict in (True, False):
                with pytest.raises(CheckpointError, match="No tensor of the state fits") as caught:
                    rank.restore(state, path, strict=strict)
                assert "strict=False" not in str(caught.value) and not rank.state.get("epoch")
        with pytest.raises(CheckpointError, match="Some weights do not fit") as caught:
            rank.restore({"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))}, path)
        assert "strict=False" not in str(caught.value)
        with pytest.raises(CheckpointError, match="strict=False"):
            rank.restore({"model": model, "added": 1}, path)

    cpu_ranks(1, scenario)


def test_a_model_that_does_not_match_is_refused_whole_or_restored_in_part(ranks):
    def scenario(rank):
        def make(seed, **layers):
            torch.manual_seed(seed)
            return zoo.wrap(
                rank, nn.Sequential(OrderedDict((n, nn.Linear(2, w, bias=False)) for n, w in layers.items())), "fsdp2"
            )

        saved, target = make(0, same=3, wider=3, gone=3), make(1, same=3, wider=4, new=3)
        path, before = rank.save({"model": saved, "epoch": 3}), zoo.whole(target)
        with pytest.raises(CheckpointError) as caught:
            rank.restore({"model": target, "epoch": 0}, path)
        for part in (
            "wider.weight (saved (3, 2), here (4, 2))",
            "checkpoint: model.new.weight",
            "model: model.gone.weight",
        ):
            assert part in str(caught.value)
        assert_same(zoo.whole(target), before)
        assert rank.state["epoch"] == 0

        notes = rank.restore(rank.state, path, strict=False).notes
        assert_same(zoo.whole(target), before | {"same.weight": zoo.whole(saved)["same.weight"]})
        assert rank.state["epoch"] == 3
        assert [name for name in ("wider", "new", "gone", "same") if name in " ".join(notes)] == [
            "wider",
            "new",
            "gone",
        ]

    ranks(2, scenario)


def test_a_cast_is_noted_and_takes_the_moments_along(cpu_ranks):
    def scenario(rank):
        job = build(rank, "fsdp2")
        job.train(1)
        path = rank.save(job.state)
        other = build(rank, "fsdp1", model=lambda: zoo.Net().double())
        (note,) = rank.restore(other.state, path).notes
        assert note.startswith("cast from float32 to float64: model.gain, model.embed.weight")
        assert_same(other.whole(), {name: tensor.double() for name, tensor in job.whole().items()})
        other.train(2)

    cpu_ranks(2, scenario)
