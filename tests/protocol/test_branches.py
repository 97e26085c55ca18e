"""A run that starts from another: which step, whose hyperparameters, who its parent is, and that the parent stays."""

import copy
import json
import os
import re
import time

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, OneCycleLR, StepLR

from ckpt_service import CheckpointError, ElasticSampler, Keep, Schedule, Source, list_checkpoints, load
from ckpt_service.protocol import names
from ckpt_service.storage.run.marks import LAPSE_S
from tests.support import zoo
from tests.support.local import TRANSPORT, Checkpointer, saved_at
from tests.support.offline import command, report_of, restore
from tests.support.waiting import until


def steps(url):
    return [info.step for info in list_checkpoints(url)]


def save(ckpt, state, *numbers):
    for step in numbers:
        state["weights"] = torch.full([3], float(step))
        path = ckpt.save(step, metrics={"loss": abs(step - 2)}).wait().path
    return path


@pytest.fixture
def parent(tmp_path):
    with Checkpointer(tmp_path / "main", state := {"weights": None}, keep=Keep(last=3, best=1, metric="loss")) as ckpt:
        save(ckpt, state, 1, 2, 3)
    return tmp_path / "main"


def pruned(url):
    command("prune", url, "--keep-last=1")
    return steps(url)


def test_a_source_names_its_step_wherever_it_is_taken(parent, tmp_path):
    for step, expected in ((1, 1), ("best", 2), (None, 3)):
        source = Source(parent, step=step)
        assert load(source)["weights"].tolist() == [expected] * 3
        with Checkpointer(tmp_path / f"from-{step}", state := {"weights": None}, init_from=source) as ckpt:
            assert (ckpt.restore().step, state["weights"].tolist()) == (expected, [expected] * 3)
            save(ckpt, state, 9)
            assert ckpt.restore(source).step == expected
        assert load(tmp_path / f"from-{step}")["weights"].tolist() == [expected] * 3, "the run has recorded it"
    assert load(Source(parent, step=1), step=1)["weights"].tolist() == [1] * 3
    assert load(Source(parent, step="best"), step="best", metric="loss", mode="max")["weights"][0] == 3
    with pytest.raises(CheckpointError, match="the source has step=1 already"):
        load(Source(parent, step=1), step=2)
    with pytest.raises(CheckpointError, match="no checkpoint of step 7; it has 3, 2, 1"):
        load(Source(parent, step=7))


@pytest.mark.parametrize(
    "options", [{"step": -1}, {"step": "last"}, {"average": 0}, {"average": 257}, {"resize": 1}, {"hyperparameters": 1}]
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(CheckpointError, match=next(iter(options))):
        Source("run", **options)


def test_each_checkpoint_and_the_report_name_the_parent_through_restarts(parent, tmp_path):
    url = tmp_path / "branch"
    origin, *_, teacher = (info.path for info in list_checkpoints(parent))
    with Checkpointer(url, state := {"weights": None}, init_from=Source(parent, step=1)) as ckpt:
        ckpt.restore()
        until(lambda: (url / "records/000001").exists() and report_of(url)["parent"] == origin)
        save(ckpt, state, 4)
    with Checkpointer(url, state) as ckpt:
        ckpt.restore()
        ckpt.restore(teacher, only=["weights"])
        save(ckpt, state, 5)
        assert f"parent: {origin}\n" in command("show", url)
        ckpt.restore(teacher)
        save(ckpt, state, 6)
        ckpt.restore(step=4)
        save(ckpt, state, 7)
    assert [info.parent for info in list_checkpoints(url)] == [origin, origin, teacher, origin]
    assert f"parent is {origin}\n" in command("report", url, "--html", tmp_path / "page.html")
    assert origin in (tmp_path / "page.html").read_text()
    command("copy", url, tmp_path / "copy")
    assert json.loads(command("show", tmp_path / "copy", "--json"))["parent"] == origin
    assert "parent" not in command("show", parent).replace(str(tmp_path), "")


def test_ls_shows_what_a_rollback_has_left_behind_and_where_the_run_went_on(tmp_path):
    def lineage():
        header, *rows = command("ls", tmp_path).splitlines()
        return [row[header.index("LINEAGE") : header.index("KIND")].strip() for row in rows]

    with Checkpointer(tmp_path, state := {"weights": None}) as ckpt:
        save(ckpt, state, 1, 2, 3, 4)
        assert "LINEAGE" not in command("ls", tmp_path)
        ckpt.restore(step=2)
        assert lineage() == ["", "latest", "left behind", "left behind"]
        save(ckpt, state, 3, 5)
    assert lineage() == ["", "", "left behind", "left behind", "follows step 2", "latest"]
    assert [info.step for info in list_checkpoints(tmp_path) if info.left_behind] == [3, 4]
    assert "left behind" in command("show", tmp_path, "--step=4")


@pytest.mark.parametrize("explicit", [False, True], ids=["init_from", "restore"])
@pytest.mark.parametrize(("average", "needed"), [(None, [2]), (2, [1, 2])])
def test_a_branch_holds_its_parent_against_keep_until_it_has_a_good_checkpoint(tmp_path, explicit, average, needed):
    model = torch.nn.Linear(2, 2)
    source = Source(tmp_path / "main", step=2, average=average)
    with Checkpointer(tmp_path / "main", {"model": model}, keep=Keep(last=2)) as main:
        for step in (1, 2):
            main.save(step).wait()
        own = copy.deepcopy(model)
        with Checkpointer(tmp_path / "branch", {"model": own}, init_from=source) as branch:
            branch.restore(source if explicit else None)
            own.bias.data.fill_(torch.nan)
            assert branch.save(3).wait().diverged
            for step in (3, 4, 5):
                main.save(step).wait()
            assert pruned(tmp_path / "main") == [*needed, 5]
            own.bias.data.fill_(0)
            branch.save(4).wait()
            until(lambda: pruned(tmp_path / "main") == [5])


def test_a_branch_that_ends_well_or_only_reads_lets_go(parent, tmp_path):
    with Checkpointer(tmp_path / "branch", {"weights": None}, init_from=Source(parent, step=1)) as ckpt:
        ckpt.restore()
    with Checkpointer(tmp_path / "reader", {"weights": None}, read_only=True) as ckpt:
        ckpt.restore(Source(parent, step=2))
        assert pruned(parent) == [3]


def test_the_parent_of_a_job_that_fails_waits_for_its_restart_but_not_for_ever(parent, tmp_path):
    def job(url, step):
        return Checkpointer(tmp_path / url, state, init_from=Source(parent, step=step))

    state = {"weights": None}
    for url, step in (("abandoned", 1), ("restarted", 2)):
        with pytest.raises(ZeroDivisionError), job(url, step) as ckpt:
            ckpt.restore().step / 0
    assert pruned(parent) == [1, 2, 3]
    with job("restarted", 2) as ckpt:
        save(ckpt, state, ckpt.restore().step + 1)
    assert pruned(parent) == [1, 3]
    (mark,) = (parent / "marks").iterdir()
    os.utime(mark, (time.time() - LAPSE_S,) * 2)
    assert pruned(parent) == [3]


def test_a_job_that_was_replaced_leaves_the_parent_held_for_its_successor(parent, tmp_path):
    def job():
        ckpt = Checkpointer(tmp_path / "branch", {"weights": None}, init_from=Source(parent, step=1))
        ckpt.restore()
        return ckpt

    first = job()
    with job():
        first.close()
        assert pruned(parent) == [1, 3]


def test_a_new_coordinator_goes_on_holding_and_naming_the_parent(parent, tmp_path):
    url = tmp_path / "branch"
    with Checkpointer(url, state := {"weights": None}, init_from=Source(parent, step=1)) as ckpt:
        origin = ckpt.restore().source
        (mark,) = (parent / "marks").iterdir()
        mark.unlink()
        (name,) = TRANSPORT.names(names.coordinator_prefix(str(url)))
        TRANSPORT.find(name).stop()
        until(mark.exists)
        save(ckpt, state, 4)
        until(lambda: not mark.exists())
    assert list_checkpoints(url)[0].parent == origin


def test_a_job_that_resumes_from_a_snapshot_alone_holds_the_parent_again(parent, tmp_path):
    def job():
        schedule = Schedule(memory_every_steps=1)
        return Checkpointer(tmp_path / "branch", state, init_from=Source(parent, step=1), schedule=schedule)

    state = {"weights": None}
    with pytest.raises(ZeroDivisionError), job() as ckpt:
        origin = ckpt.restore().source
        ckpt.step(2)
        ckpt.restore().step / 0
    (mark,) = (parent / "marks").iterdir()
    mark.unlink()
    with job() as ckpt:
        assert ckpt.restore().tier == "memory"
        until(mark.exists)
        assert ckpt.save(3).wait().parent == origin
    assert not mark.exists()


class Loop:
    def __init__(self, seed, schedule, **settings):
        torch.manual_seed(seed)
        self.model = zoo.Net()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **settings)
        self.sampler = ElasticSampler(zoo.WORDS, batch_size=3)
        self.state = {"model": self.model, "optimizer": self.optimizer, "sampler": self.sampler}
        if schedule:
            self.state["scheduler"] = schedule(self.optimizer)

    def train(self, count):
        seen = []
        batches = self.sampler.batches(torch.utils.data.DataLoader(range(zoo.WORDS), batch_sampler=self.sampler))
        for _, words in zip(range(count), batches, strict=False):
            loss = torch.nn.functional.dropout(self.model(words)).square().mean()
            loss.backward()
            seen.append((words.tolist(), loss.item(), self.optimizer.param_groups[0]["lr"]))
            self.optimizer.step()
            self.optimizer.zero_grad()
            if "scheduler" in self.state:
                self.state["scheduler"].step()
        return seen


SCHEDULES = {
    "none": None,
    "step": lambda optimizer: StepLR(optimizer, 2, 0.5),
    "linear": lambda optimizer: LinearLR(optimizer, 1.0, 0.0, 6),
    "cosine": lambda optimizer: CosineAnnealingLR(optimizer, 6),
    "cycle": lambda optimizer: OneCycleLR(optimizer, 0.1, 20),
}


@pytest.mark.parametrize(
    ("old", "new"), [("cycle", "linear"), ("none", "cosine"), ("step", "none"), ("step", "step"), ("step", "cycle")]
)
def test_an_annealing_branch_has_its_own_rates_and_the_saved_moments_data_and_random_states(tmp_path, old, new):
    def branch(seed):
        loop = Loop(seed, SCHEDULES[new], **settings)
        source = Source(tmp_path / "main", step=3, hyperparameters="live")
        return loop, Checkpointer(tmp_path / "branch", loop.state, init_from=source)

    settings = {"lr": 0.003, "betas": (0.8, 0.9), "weight_decay": 0.5}
    main = Loop(0, SCHEDULES[old], lr=0.01)
    with Checkpointer(tmp_path / "main", main.state) as ckpt:
        main.train(3)
        ckpt.save(3).wait()
    # By hand: the same job goes on, with another optimizer that has the first one's moments.
    drawn = torch.get_rng_state()
    by_hand = Loop(1, SCHEDULES[new], **settings)
    by_hand.model.load_state_dict(main.model.state_dict())
    by_hand.sampler.load_state_dict(main.sampler.state_dict())
    for own, saved in zip(by_hand.model.parameters(), main.model.parameters(), strict=True):
        by_hand.optimizer.state[own] = main.optimizer.state[saved]
    torch.set_rng_state(drawn)
    expected = by_hand.train(2) + by_hand.train(3)

    loop, ckpt = branch(seed=2)
    with ckpt:
        assert ckpt.restore().step == 3
        seen = loop.train(2)
        ckpt.save(5).wait()
    loop, ckpt = branch(seed=3)
    with ckpt:
        assert ckpt.restore().notes == [], "its own checkpoints are restored whole"
        assert seen + loop.train(3) == expected
    zoo.assert_same(zoo.whole(loop.model, loop.optimizer), zoo.whole(by_hand.model, by_hand.optimizer))


@pytest.mark.parametrize("schedule", ["none", "step"])
def test_a_saved_rate_that_replaces_another_from_outside_the_run_is_noted(tmp_path, schedule):
    main = Loop(0, SCHEDULES[schedule], lr=0.01)
    with Checkpointer(tmp_path, main.state) as ckpt:
        main.train(3)
        path = ckpt.save(3).wait().path
        main.optimizer.param_groups[0].update(lr=1.0, initial_lr=1.0)
        assert ckpt.restore().notes == []
    assert restore(Loop(1, SCHEDULES[schedule], lr=0.01).state, path) == ""
    assert restore(Loop(1, SCHEDULES[schedule], lr=0.003).state, path, hyperparameters="saved") == ""
    notes = restore(Loop(1, SCHEDULES[schedule], lr=0.003).state, path)
    assert re.fullmatch(
        r"optimizer took the saved learning rate.*hyperparameters='live'.*0.01 in place of 0.003", notes
    )


def test_a_saved_schedule_or_a_rate_that_has_fallen_to_zero_is_noted(tmp_path):
    main = Loop(0, lambda optimizer: LinearLR(optimizer, 1.0, 0.0, 2), lr=0.01)
    main.train(3)
    path = saved_at(tmp_path, main.state)
    assert ": 0 in place of 0.01" in restore(Loop(1, None, lr=0.01).state, path)
    assert "hyperparameters='live'): total_iters=2 in place of 6" in restore(Loop(1, SCHEDULES["linear"]).state, path)
    with pytest.raises(CheckpointError, match=r"another kind of object: scheduler.*hyperparameters='live'"):
        restore(Loop(1, SCHEDULES["cosine"]).state, path)


def test_a_wrapper_keeps_its_own_settings_and_a_list_of_schedulers_may_shrink(tmp_path):
    class Lookahead(torch.optim.Optimizer):
        """It shares the groups and the state of the optimizer inside it, as timm's does."""

        def __init__(self, inner, k):
            super().__init__(inner.param_groups, inner.defaults | {"lookahead_k": k, "lookahead_step": 0})
            self.inner = inner
            self.state = inner.state

        def step(self):
            self.inner.step()
            self.param_groups[0]["lookahead_step"] += 1

    def state_of(rate, k, schedulers):
        model = torch.nn.Linear(2, 2)
        optimizer = Lookahead(torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=rate), k=k)
        return {"model": model, "optimizer": optimizer, "schedulers": [StepLR(optimizer, k) for _ in range(schedulers)]}

    old = state_of(0.1, 5, 3)
    old["model"](torch.ones(2)).sum().backward()
    old["optimizer"].step()
    restore(new := state_of(0.5, 9, 2), saved_at(tmp_path, old), hyperparameters="live")
    (group,) = new["optimizer"].param_groups
    assert [group[name] for name in ("lr", "weight_decay", "lookahead_k", "lookahead_step")] == [0.5, 0.5, 9, 1]
    assert [scheduler.step_size for scheduler in new["schedulers"]] == [9, 9]


def test_what_an_optimizer_counts_in_its_groups_is_no_hyperparameter(tmp_path):
    class Counting(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr, "k": 0})

    def state(lr, scale):
        model = torch.nn.Linear(2, 2)
        return {"model": model, "optimizer": Counting([{"params": model.parameters(), "lr_scale": scale}], lr)}

    old = state(0.1, 1)
    old["optimizer"].param_groups[0].update(k=7, step=8, initial_lr=0.1)
    with Checkpointer(tmp_path, old) as ckpt:
        path = ckpt.save(1).wait().path
    restore(new := state(0.5, 2), path, hyperparameters="live")
    (group,) = new["optimizer"].state_dict()["param_groups"]
    assert group == {"params": [0, 1], "lr": 0.5, "lr_scale": 2, "k": 7, "step": 8}


def test_a_restart_before_the_first_save_follows_the_options_that_the_run_has_recorded(tmp_path):
    main = Loop(0, None, lr=0.01)
    with Checkpointer(tmp_path, main.state) as ckpt:
        for step in (1, 2):
            main.train(1)
            ckpt.save(step).wait()
    wholes = []
    for source in (Source(tmp_path, average=2, hyperparameters="live"), None):
        loop = Loop(len(wholes), None, lr=0.003)
        with Checkpointer(tmp_path, loop.state) as ckpt:
            assert ckpt.restore(source).step == 2
        assert loop.optimizer.param_groups[0]["lr"] == 0.003
        wholes.append(zoo.whole(loop.model, loop.optimizer))
    zoo.assert_same(*wholes)
    assert not loop.model.gain.equal(main.model.gain)


def test_a_run_that_changes_its_own_rate_keeps_its_lineage(tmp_path):
    loop = Loop(0, None, lr=0.01)
    with Checkpointer(tmp_path, loop.state) as ckpt:
        for step in (1, 2, 3):
            loop.train(1)
            ckpt.save(step).wait()
    loop = Loop(1, None, lr=0.003)
    with Checkpointer(tmp_path, loop.state, keep=Keep(last=3)) as ckpt:
        ckpt.restore(Source(tmp_path, step=2, hyperparameters="live"))
        loop.model.gain.data.fill_(torch.nan)
        assert ckpt.save(3).wait().diverged
        assert ckpt.restore().step == 2 and loop.optimizer.param_groups[0]["lr"] == 0.003
        ckpt.save(4).wait()
    command("prune", tmp_path, "--drop-branches")
    assert steps(tmp_path) == [1, 2, 4] and "LINEAGE" not in command("ls", tmp_path)
    assert load(tmp_path, average=3)["optimizer"]["param_groups"][0]["lr"] == 0.003
    assert [event["cause"] for event in report_of(tmp_path)["rollbacks"]] == ["went to step 2 on request"]
