"""Ranks that hold different things under one key: pipeline stages and experts."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from ckpt_service import CheckpointError, Parts, Source, load
from tests.support import zoo
from tests.support.offline import command
from tests.support.zoo import assert_same

LAYERS, EXPERTS, WIDTH, WORDS = 6, 4, 6, 11


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)

    def forward(self, hidden):
        weights, chosen = self.router(hidden).softmax(-1).topk(2)
        outputs = torch.einsum("bw,bkwv->bkv", hidden, self.experts[chosen]).tanh()
        return hidden + (weights[..., None] * outputs).sum(1)


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleDict({str(number): Mixture() for number in range(LAYERS)})
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, hidden):
        for module in filter(None, [self.embed, *self.layers.values(), self.head]):
            hidden = module(hidden)
        return hidden

    def stage(self, number, count):
        """It keeps the names that it has in the whole."""
        stage = copy.deepcopy(self)
        for at in range(LAYERS):
            if at * count // LAYERS != number:
                del stage.layers[str(at)]
        stage.embed, stage.head = stage.embed if number == 0 else None, stage.head if number == count - 1 else None
        return stage


def trainer(model):
    groups = [[item for item in model.parameters() if (item.ndim > 1) == decays] for decays in (True, False)]
    optimizer = zoo.adamw([{"params": groups[0], "weight_decay": 0.3}, {"params": groups[1], "weight_decay": 0}])
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def batch(step, device):
    words = torch.randint(WORDS, (12,), generator=torch.Generator().manual_seed(step)).to(device)
    return words, words.roll(1)


def train_whole(model, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        words, targets = batch(step, "cpu")
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(words), targets)).backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def train_split(rank, source, steps, depth, stages_each):
    from torch.distributed import pipelining

    mesh, count = rank.mesh(depth, rank.size // depth, names=("pp", "dp")), depth * stages_each
    numbers = range(mesh["pp"].get_local_rank(), count, depth)
    modules = [Model(seed=bool(source)).stage(number, count).to(rank.device) for number in numbers]
    for module in modules if rank.size > depth else ():
        for layer in module.layers.values():
            fully_shard(layer, mesh=mesh["dp"])
        fully_shard(module, mesh=mesh["dp"])
    optimizers, schedulers = zip(*map(trainer, modules), strict=True)
    state = {"model": Parts(*modules), "optimizer": Parts(*optimizers), "scheduler": Parts(*schedulers)}
    notes = rank.restore(state, source).notes if source else []
    stages = [
        pipelining.PipelineStage(module, number, count, rank.device, group=mesh["pp"].get_group())
        for module, number in zip(modules, numbers, strict=True)
    ]
    kind = pipelining.ScheduleInterleaved1F1B if stages_each > 1 else pipelining.Schedule1F1B
    schedule, found = kind(stages if stages_each > 1 else stages[0], 6, loss_fn=nn.functional.cross_entropy), []
    for step in steps:
        (words, targets), losses = batch(step, rank.device), []
        schedule.step(*[words] * (0 in numbers), target=targets if count - 1 in numbers else None, losses=losses)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        found += [torch.stack(losses).mean().item()] if losses else []
    return rank.save(state, step=step), found, [note for note in notes if "random states" not in note]


@pytest.mark.slow
def test_a_pipelined_mixture_of_experts_goes_through_three_splits_with_the_losses_of_an_unbroken_run(ranks, tmp_path):
    reference = Model(0)
    expected, path, found = train_whole(reference, *trainer(reference), range(1, 13)), None, []
    for size, depth, stages_each, steps in ((2, 2, 1, (1, 2, 3)), (3, 3, 2, (4, 5, 6)), (4, 2, 1, (7, 8, 9))):
        path, losses, notes = ranks(size, train_split, path, steps, depth, stages_each)[-1]
        assert notes == []
        found += losses
        if stages_each > 1:
            loaded, interleaved = load(path), Model(1)
            assert list(loaded["model"]) == list(interleaved.state_dict())
            for key, item in zip(
                ("model", "optimizer", "scheduler"), whole := (interleaved, *trainer(interleaved)), strict=True
            ):
                item.load_state_dict(loaded[key])
            assert train_whole(*whole, (7, 8, 9)) == pytest.approx(expected[6:9], rel=1e-4)

    def on_one(rank):
        model = Model(1)
        optimizer, scheduler = trainer(model)
        rank.restore({"model": model, "optimizer": optimizer, "scheduler": scheduler}, path)
        return copy.deepcopy(model.state_dict()), train_whole(model, optimizer, scheduler, (10, 11, 12))

    ((weights, losses),) = ranks(1, on_one)
    assert found + losses == pytest.approx(expected, rel=1e-4)
    command("export", path, tmp_path / "export")
    assert_same(load_file(tmp_path / "export/model.safetensors"), weights)


def experts(numbers, seed):
    """Under local numbers. Each holds values that tell its global number."""
    model = nn.ModuleDict({"router": nn.Linear(2, 4), "experts": nn.ModuleList(nn.Linear(2, 2) for _ in numbers)})
    optimizer = zoo.adamw(model.parameters())
    for number, module in zip((9, *numbers), (model.router, *model.experts), strict=True):
        for parameter in module.parameters():
            parameter.grad = nn.init.constant_(parameter, number + seed).detach() + 1
    if seed == 0:
        optimizer.step()
    rename = {f"experts.{local}": f"experts.{number}" for local, number in enumerate(numbers)}
    return {"model": Parts(model, rename=rename), "optimizer": optimizer}, model


def test_experts_under_local_numbers_move_between_ranks_and_the_union_is_checked_as_a_whole(cpu_ranks):
    def scenario(rank):
        def restore(numbers, **options):
            state, model = experts(numbers, seed=50)
            notes = rank.restore(state, path, **options).notes
            if not options:
                assert_same(zoo.whole(model, state["optimizer"]), zoo.whole(*reference(numbers)))
            return "\n".join(notes)

        def reference(numbers):
            state, model = experts(numbers, seed=0)
            return model, state["optimizer"]

        state, model = experts([[0, 2], [1, 3]][rank.number], seed=0)
        with pytest.raises(CheckpointError, match=r"replicas differ .*model.experts.0.weight.* Parts\(rename"):
            rank.save({"model": model})
        path = rank.save(state)
        assert restore([[3], [2, 0, 1]][rank.number]) == ""
        with pytest.raises(
            CheckpointError, match=r"(?s)any rank.*not in the model: model.experts.3.weight, \S+\n.*trained"
        ):
            restore([[0], [1, 2]][rank.number])
        assert "not in the model: model.experts.3.weight, model.experts.3.bias\n" in restore(
            [[0], [1, 2]][rank.number], strict=False
        )
        with pytest.raises(
            CheckpointError, match=r"(?s)on rank 1: .*missing from the checkpoint: model.experts.4.weight"
        ):
            restore([[0, 1], [2, 3, 4]][rank.number])
        return path, zoo.whole(*reference(range(4)))

    path, expected = cpu_ranks(2, scenario)[0]
    (state, model), loaded = experts(range(4), seed=50), load(path)
    model.load_state_dict(loaded["model"])
    state["optimizer"].load_state_dict(loaded["optimizer"])
    assert_same(zoo.whole(model, state["optimizer"]), expected)
    assert "model.router.weight" in command("show", path) and "ok" in command("verify", path)
    assert "moe.3.bias" in load(Source(path, rename={"experts": "moe"}))["optimizer"]["param_groups"][0]["param_names"]


@pytest.mark.slow
def test_experts_on_a_second_mesh_reshard(ranks):
    def scenario(rank):
        def make(seed, shape):
            layer, mesh = Model(seed).layers["0"].to(rank.device), rank.mesh(*shape, names=("efsdp", "ep"))
            (holder := nn.Identity()).weight = nn.Parameter(
                distribute_tensor(layer.experts.data, mesh["ep"], [Shard(0)])
            )
            model = nn.Sequential(layer.router, fully_shard(holder, mesh=mesh["efsdp"]))
            return zoo.Job(fully_shard(model, mesh=rank.mesh(4)), zoo.adamw(model.parameters()), rank.device)

        saved, restored = make(0, (2, 2)), make(1, (1, 4))
        for parameter in saved.model.parameters():
            parameter.grad = parameter.detach().sin()
        saved.optimizer.step()
        rank.restore(restored.state, path := rank.save(saved.state))
        assert_same(restored.whole(), saved.whole())
        assert torch.equal(load(path)["model"]["1.weight"], saved.whole()["1.weight"])

    ranks(4, scenario)


def test_stages_that_each_have_a_tied_weight_restore_from_the_whole_and_into_it(cpu_ranks):
    def scenario(rank):
        whole, other = zoo.build(rank, "plain"), zoo.build(rank, "plain", seed=1)
        whole.train(1)
        names = [("embed", "blocks"), ("head",)][rank.number]
        stage = nn.ModuleDict({name: copy.deepcopy(getattr(other.model, name)) for name in names})
        stage.gain = copy.deepcopy(other.model.gain)
        state = {"model": stage, "optimizer": zoo.adamw(stage.parameters())}
        rank.restore(state, rank.save(whole.state))
        rank.restore(other.state, rank.save(state))
        assert_same(other.whole(), whole.whole())

    cpu_ranks(2, scenario)


def test_load_code_may_drop_an_old_name_but_one_that_no_rank_takes_is_refused(cpu_ranks):
    def scenario(rank):
        def make(*names):
            model = nn.Sequential(nn.Linear(2, 2))
            nn.init.constant_(model[0].weight, len(names))
            nn.init.zeros_(model[0].bias)
            for name in names:
                model.register_buffer(name, torch.ones(2))
            model.register_load_state_dict_pre_hook(lambda _, saved, *__: saved.pop("old", None))
            return model

        path, model = rank.save({"model": make("old", "kept")}), make(*["kept"] * rank.number)
        assert rank.restore({"model": model}, path).notes == [] and model[0].weight.unique() == 2
        with pytest.raises(CheckpointError, match=r"(?s)any rank.*not in the model: model.kept\n"):
            rank.restore({"model": make()}, path)
        assert len(rank.restore({"model": make()}, path, strict=False).notes) == 1

    cpu_ranks(2, scenario)
