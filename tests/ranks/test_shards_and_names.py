"""Odd shapes, wrappers, ties, and whatever else a module can hold."""

import itertools
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ckpt_service import CheckpointError, load
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.zoo import assert_same, build


class Odd(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.six, self.one = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(1))
        self.scalar, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.randn(0, 3))
        self.kernel, self.turned = nn.Parameter(torch.randn(5, 3, 2, 2)), nn.Parameter(torch.randn(4, 5))
        self.register_buffer("strided", torch.randn(4, 6)[:, ::2])
        if layout != "fsdp2":  # which takes only contiguous parameters
            self.kernel.data = self.kernel.data.contiguous(memory_format=torch.channels_last)
            self.turned.data = self.turned.data.t().contiguous().t()

    def forward(self):
        parameters = (self.six, self.one, self.scalar, self.empty, self.kernel, self.turned)
        return sum(parameter.sin().sum() for parameter in parameters)


def odd(rank, layout, seed):
    torch.manual_seed(seed)
    model = Odd(layout).to(rank.device)
    reference = zoo.whole(model)
    # Neither FSDP shards a 0-d parameter.
    if layout == "fsdp2":
        fully_shard(model, mesh=rank.mesh(rank.size), ignored_params={model.scalar})
    elif layout != "plain":
        options = {"device_id": rank.device, "ignored_states": [model.scalar, model.empty]}
        model = zoo.FSDP1(model, use_orig_params="orig" in layout, **options)
    return model, reference


def test_odd_shapes_and_strides_restore_between_all_layouts(ranks):
    layouts = [(4, "fsdp2"), (2, "fsdp2"), (4, "fsdp1"), (3, "fsdp1-orig"), (1, "plain")]

    def save(rank, layout):
        model, reference = odd(rank, layout, 0)
        return rank.save({"model": model}), reference

    def restore(rank, layout, sources):
        for path, reference in sources:
            model, _ = odd(rank, layout, 1)
            rank.restore({"model": model}, path)
            assert_same(zoo.whole(model), reference)

    sources = [ranks(size, save, layout)[0] for size, layout in layouts]
    for size, layout in layouts:
        ranks(size, restore, layout, sources)


def test_moments_of_channels_last_parameters_leave_fsdp1_in_order(ranks):
    def scenario(rank):
        wholes = []
        for layout in ("plain", "fsdp1"):
            model, _ = odd(rank, layout, 0)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
            model().backward()
            optimizer.step()
            wholes.append(zoo.whole(model, optimizer))
        path = rank.save({"model": model, "optimizer": optimizer})
        model, _ = odd(rank, "plain", 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
        rank.restore({"model": model, "optimizer": optimizer}, path)
        for name in ("kernel", "turned", "six"):
            torch.testing.assert_close(
                zoo.whole(model, optimizer)[f"{name}/momentum_buffer"], wholes[0][f"{name}/momentum_buffer"]
            )

    ranks(2, scenario)


def test_wrappers_at_any_depth_give_one_name_and_a_real_child_called_module_keeps_its_own(cpu_ranks):
    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed)
            return nn.ModuleDict({"module": nn.Linear(2, 3), "deep": nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))})

        def compiled(module):
            return torch.compile(module, backend="eager")

        def stacked(model):
            model["deep"][0] = checkpoint_wrapper(compiled(model["deep"][0]))
            model["deep"] = compiled(checkpoint_wrapper(model["deep"]))
            return compiled(DistributedDataParallel(model))

        def inverted(model):
            model["module"] = DistributedDataParallel(checkpoint_wrapper(model["module"]))
            return checkpoint_wrapper(DistributedDataParallel(compiled(model)))

        for wrap_saved, wrap_restored in [(stacked, inverted), (inverted, stacked)]:
            path = rank.save({"model": wrap_saved(make(0))})
            assert_same(load(path)["model"], make(0).state_dict())
            target = wrap_restored(make(1))
            rank.restore({"model": target}, path)
            assert [p.tolist() for p in target.parameters()] == [p.tolist() for p in make(0).parameters()]

    cpu_ranks(2, scenario)


def test_each_name_that_only_a_tie_restores_is_noted(cpu_ranks):
    def scenario(rank):
        saved, tied = nn.Linear(2, 2), nn.Linear(2, 2)
        tied.second = tied.third = tied.weight
        restored = rank.restore({"model": tied}, rank.save({"model": saved}))
        assert torch.equal(tied.third, saved.weight)
        assert restored.notes == ["not in the checkpoint, and restored through its tie: model.second, model.third"]

    cpu_ranks(1, scenario)


def test_ties_come_from_identity(cpu_ranks):
    def scenario(rank):
        def make(seed, tied):
            torch.manual_seed(seed)
            model = zoo.Net()
            if not tied:
                model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
            return model

        tied, untied = make(0, True), make(1, False)
        job = zoo.Job(tied, zoo.adamw(tied.parameters()), rank.device)
        job.train(1)
        path = rank.save(job.state)
        assert len(load(path)["optimizer"]["state"]) == len(list(tied.parameters()))
        restored = rank.restore({"model": untied}, path, only=["model"])
        assert torch.equal(untied.head.weight, tied.embed.weight)
        assert restored.notes == ["saved as a tied tensor, and restored as a separate copy: model.head.weight"]

        assert "saved as equal copies" in rank.restore({"model": tied}, rank.save({"model": untied})).notes[0]
        untied.head.weight.data[3, 3] += 1
        with pytest.raises(CheckpointError, match=r"tied here, but saved as different tensors: model.embed.weight = "):
            rank.restore({"model": tied}, rank.save({"model": untied}))

    cpu_ranks(1, scenario)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("frequencies", torch.arange(1.0, 5.0), persistent=False)
        self.register_buffer("cache", torch.zeros(1 << 15), persistent=False)


def test_nothing_from_the_meta_device_stays_uninitialised_in_silence(ranks, tmp_path):
    def scenario(rank):
        torch.manual_seed(0)
        reference = Rotary()
        with Checkpointer(tmp_path, {"model": reference}) as ckpt:
            path = ckpt.save(1).wait().path
        assert set(load(path)["model"]) == {"linear.weight", "linear.bias"}
        with torch.device("meta"):
            model = fully_shard(Rotary(), mesh=rank.mesh(rank.size))
        with pytest.raises(CheckpointError, match=r"model.\w+ is on the meta device .* to_empty"):
            rank.restore({"model": model}, path)
        model.to_empty(device=rank.device).frequencies.fill_(-1)
        model.cache.zero_()
        with pytest.raises(CheckpointError, match=r"buffers='saved' .*: model.frequencies\n"):
            rank.restore({"model": model}, path)
        model.frequencies.copy_(reference.frequencies)
        assert rank.restore({"model": model}, path).notes == []
        assert torch.equal(zoo.full(model.linear.weight), reference.linear.weight)

    ranks(2, scenario)


class Calibrated(nn.Linear):
    def __init__(self, history=None):
        super().__init__(3, 3)
        self.history = history

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class Packed(nn.Linear):
    """Adds to its state dict, as quantized layers do."""

    def __init__(self, scale):
        super().__init__(3, 3)
        self.scale = scale

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = self.scale

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.scale = state_dict.pop(prefix + "scale")
        super()._load_from_state_dict(state_dict, prefix, *args)


@pytest.mark.parametrize("layout", ["plain", "fsdp1", "fsdp2"])
def test_extra_state_round_trips(ranks, layout):
    def scenario(rank):
        saved = nn.Sequential(Calibrated({"peaks": torch.tensor([1.5, 2.5]), "calls": (1, 2)}))
        path = rank.save({"model": zoo.wrap(rank, saved, layout.replace("plain", "ddp"), units=(Calibrated,))})
        layer = Calibrated()
        rank.restore({"model": zoo.wrap(rank, nn.Sequential(layer), layout, units=(Calibrated,))}, path)
        assert (layer.history["peaks"].tolist(), layer.history["calls"]) == ([1.5, 2.5], (1, 2))
        nn.Sequential(layer := Calibrated()).load_state_dict(load(path)["model"])
        assert layer.history["calls"] == (1, 2)

    ranks(2, scenario)


def test_what_a_module_adds_to_its_state_dict_round_trips(cpu_ranks):
    def scenario(rank):
        saved, restored = nn.Sequential(Packed(torch.tensor(0.25))), nn.Sequential(Packed(torch.tensor(1.0)))
        rank.restore({"model": restored}, rank.save({"model": saved}))
        assert_same(restored.state_dict(), saved.state_dict())

    cpu_ranks(1, scenario)


@pytest.mark.parametrize("layout", ["fsdp1-bf16", "fsdp1-mixed-orig", "fsdp1-noshard-bf16", "fsdp2-mixed"])
def test_mixed_precision_saves_the_master_weights(ranks, layout):
    def scenario(rank):
        job = build(rank, layout)
        job.loss(1)
        return rank.save(job.state)

    torch.manual_seed(0)
    reference, loaded = dict(zoo.Net().named_parameters()), load(ranks(2, scenario)[0])["model"]
    assert_same({name: loaded[name] for name in reference}, reference)


# With mixed precision, stock FSDP1 cannot train after a pass with gradients on and no backward.
@pytest.mark.parametrize(
    ("layout", "grad"),
    [
        *itertools.product(["fsdp1", "fsdp1-gradop", "fsdp1-gradop-orig", "fsdp2-kept"], [False, True]),
        ("fsdp1-gradop-bf16", False),
        ("fsdp1-noshard-bf16", False),
    ],
)
def test_an_evaluation_pass_before_a_save_or_a_restore_changes_nothing(ranks, layout, grad):
    def scenario(rank):
        def evaluate(job):
            with torch.set_grad_enabled(grad):
                return job.loss(9).item()

        job, twin = build(rank, layout), build(rank, layout)
        job.train(1), twin.train(1)
        loss = evaluate(job)
        path = rank.save(job.state)
        assert_same(zoo.from_load(load(path)), twin.whole())
        other = build(rank, layout, seed=7)
        assert evaluate(other) != loss
        rank.restore(other.state, path)
        assert evaluate(other) == loss
        assert other.train(2, 3) == twin.train(2, 3)

    ranks(2, scenario)


def test_running_statistics_come_back_to_their_rank_or_else_are_the_lowest_ranks(ranks):
    def make(rank):
        torch.manual_seed(0)
        return zoo.wrap(rank, nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), "fsdp2", units=(nn.Linear,))

    def save(rank):
        model = make(rank)
        model(torch.randn(5, 3, device=rank.device) + rank.number)
        return {kind: rank.save({"model": model}, kind) for kind in ("sharded", "local")}, model[
            1
        ].running_mean.tolist()

    def restore(rank, path):
        rank.restore({"model": (model := make(rank))}, path)
        return model[1].running_mean.tolist()

    (paths, first), (_, second) = ranks(2, save)
    assert first != second
    assert ranks(2, restore, paths["local"]) == [first, second]
    assert ranks(2, restore, paths["sharded"]) == [first, second]
    assert ranks(3, restore, paths["local"]) == [first] * 3


def test_parameters_that_differ_between_ranks_are_never_mixed(ranks):
    def make(rank, shift):
        torch.manual_seed(0)
        model = nn.Linear(100, 50).to(rank.device)
        model.weight.data[7, 9] += shift
        return model

    def save(rank):
        model = make(rank, rank.number)
        with pytest.raises(CheckpointError, match=r"replicas differ between ranks: model.weight .* kind='local'"):
            rank.save({"model": model})
        path = rank.save({"model": model}, "local")
        rank.restore({"model": (other := make(rank, 5))}, path)
        assert_same(other.state_dict(), model.state_dict())
        return path

    def restore(rank, path):
        with pytest.raises(CheckpointError, match=r"different on each of the 2 ranks .*: model.weight"):
            rank.restore({"model": make(rank, 0)}, path)

    path = ranks(2, save)[0]
    ranks(1, restore, path)
    with pytest.raises(CheckpointError, match=r"model.weight .* is different on each rank"):
        load(path)


@pytest.mark.parametrize("wrapper", ["fsdp2 sub-mesh", "ddp subgroup", "fsdp1 subgroup", "ddp hook", "hsdp"])
def test_no_wrapper_is_trusted_to_keep_replicas_equal(cpu_ranks, wrapper):
    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed + rank.number)
            mesh, model = rank.mesh(2, 1, names=("ep", "dp")), nn.Linear(3, 3)
            if wrapper == "ddp hook":
                (model := DistributedDataParallel(model)).register_comm_hook(None, noop_hook)
            elif wrapper == "ddp subgroup":
                model = DistributedDataParallel(model, process_group=mesh["dp"].get_group())
            elif wrapper == "fsdp1 subgroup":
                model = zoo.FSDP1(model, mesh["dp"].get_group(), device_id=rank.device, use_orig_params=True)
            else:
                fully_shard(model, mesh=mesh if wrapper == "hsdp" else mesh["dp"])
            optimizer = zoo.adamw(model.parameters())
            model(torch.randn(2, 3)).square().sum().backward()
            optimizer.step()
            return {"model": model, "optimizer": optimizer}

        saved, restored = make(0), make(7)
        with pytest.raises(CheckpointError, match=r"replicas differ between ranks: .*model.weight .* kind='local'"):
            rank.save(saved)
        rank.restore(restored, path := rank.save(saved, "local"))
        assert_same(zoo.whole(*restored.values()), zoo.whole(*saved.values()))
        with pytest.raises(CheckpointError, match="only the same layout can restore"):
            rank.restore({"model": fully_shard(nn.Linear(3, 3), mesh=rank.mesh(2))}, path)

    cpu_ranks(2, scenario)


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


def test_dtensors_reshard_across_dimensions(ranks):
    whole = torch.arange(5 * 7 * 3.0).view(5, 7, 3)
    placements = [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(2)), (Shard(2), Shard(0))]

    def scenario(rank):
        mesh = rank.mesh(2, 2, names=("dp", "tp"))
        for saved in placements:
            path = rank.save({"tensor": distribute_tensor(whole, mesh, saved)})
            for restored in placements:
                target = distribute_tensor(torch.zeros_like(whole), mesh, restored)
                rank.restore({"tensor": target}, path)
                assert torch.equal(target.to_local(), distribute_tensor(whole, mesh, restored).to_local())

    ranks(4, scenario)


def test_what_has_no_plain_pieces_is_refused_by_name(cpu_ranks):
    def scenario(rank):
        refused = {
            r"sum has the placement Partial": {"sum": DTensor.from_local(torch.ones(2), rank.mesh(2), [Partial()])},
            r"rows is a sparse": {"rows": torch.eye(2).to_sparse()},
            r"model.weight belongs to a lazy module": {"model": nn.LazyLinear(2)},
            r"head is sharded by an FSDP1 unit that is not part of": {"head": build(rank, "fsdp1").model.head},
            r"head.weight is sharded by an FSDP1 unit": {"head": build(rank, "fsdp1-orig").model.head},
            r"parameter 0 of group 0 of state\['optimizer'\].* belongs to nothing": {
                "optimizer": build(rank, "ddp").optimizer
            },
        }
        for message, state in refused.items():
            with pytest.raises(CheckpointError, match=message):
                rank.save(state)
        assert load(rank.save({"after": 1})) == {"after": 1}

    cpu_ranks(2, scenario)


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
