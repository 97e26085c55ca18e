"""What keeps a copy out of training's way: a cached plan, near cores, and no wait for the GPU or a closure."""

import os
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from ckpt_service import Checkpointer as OnRay, CheckpointError, Schedule, Staging, list_checkpoints, load
from ckpt_service.errors import DamageError, SpoiledError
from ckpt_service.rank.connections import keeper_link
from ckpt_service.storage.stores.local import LocalStore
from ckpt_service.transfer.host import numa
from ckpt_service.transfer.save.packing import Packer
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.waiting import until


def stepped(device, sizes=(3_000_000, 5, 70_001)):
    model = nn.ParameterList(torch.rand(size, device=device) for size in sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    return model, optimizer, {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("is_torchs", [True, False])
def test_the_closure_of_one_of_torchs_optimizers_runs_beside_the_copy(tmp_path, device, is_torchs):
    class WritesFirst(torch.optim.SGD):
        def step(self, closure=None):
            model[0].data.add_(1)
            return closure and closure()

    model, optimizer, state = stepped(device)
    state["optimizer"] = optimizer = optimizer if is_torchs else WritesFirst(model.parameters())
    with Checkpointer(tmp_path, state) as ckpt:
        for step, call in enumerate([optimizer.step, lambda closure: optimizer.step(closure=closure)]):
            optimizer.step()
            expected, lock = zoo.whole(model), ckpt._rank.session.keeper._lock
            lock.acquire()  # the copy cannot begin until this is released
            pending = ckpt.save(step)
            if is_torchs:
                assert call(lambda lock=lock: lock.release() or 7) == 7
            else:
                threading.Timer(0.1, lock.release).start()
                call(lambda: None)
            zoo.assert_same(load(pending.wait().path)["model"], expected)


def test_the_plan_is_kept_until_any_tensor_changes_its_form_and_follows_new_memory(tmp_path, device):
    model, optimizer, state = stepped(device, [(40, 30), 5, 3_000_000])
    changes = [
        (lambda: None, True),
        (lambda: setattr(model[2], "data", model[2].data * 2), True),
        (lambda: setattr(model[0], "data", model[0].data.t().contiguous().t()), False),
        (lambda: setattr(model[1], "data", model[1].data.view(1, 5)), False),
        (lambda: setattr(model[1], "data", model[1].data.double()), False),
        (lambda: setattr(model[2], "data", model[2].data._neg_view()), False),
        (lambda: state.update(more=torch.rand(3, device=device)), False),
        (lambda: state.update(more=torch.rand(3, device=device)), True),
        (lambda: state.update(more=torch.rand(6, device=device)[::2]), False),
    ]
    with Checkpointer(tmp_path, state) as ckpt:
        optimizer.step()
        ckpt.save(0).wait()
        optimizer.zero_grad()
        for step, (change, is_kept) in enumerate(changes, 1):
            route = ckpt._rank.saver.catalog._plan
            change()
            optimizer.step()
            loaded = load(ckpt.save(step).wait().path)
            assert (ckpt._rank.saver.catalog._plan is route) == is_kept, step
            assert all(torch.equal(loaded["model"][name], tensor.cpu()) for name, tensor in model.state_dict().items())
            assert "more" not in state or torch.equal(loaded["more"], state["more"].cpu())


def test_a_save_that_has_stalled_lets_go_of_what_it_copied_with(tmp_path, monkeypatch):
    """On a GPU, that holds the memory that it has borrowed from the job."""
    _, optimizer, state = stepped("cpu")
    has_stalled, packers, add = threading.Event(), [], Packer.add

    def add_after_the_stall(packer, numbers):
        packers.append(weakref.ref(packer))
        if numbers:
            has_stalled.wait(60)
        add(packer, numbers)

    monkeypatch.setattr(Packer, "add", add_after_the_stall)
    with Checkpointer(tmp_path, state) as ckpt:
        optimizer.step()
        pending = ckpt.save(1)
        ckpt._rank.saver.last.capture.fence(timeout_s=0)
        has_stalled.set()
        with pytest.raises(CheckpointError, match="held training up"):
            pending.wait()
        assert {packer() for packer in packers} == {None}


@pytest.mark.gpu
def test_memory_that_is_given_up_before_its_copy_spoils_the_save_and_not_the_gpu(tmp_path):
    model, optimizer, state = stepped("cuda", [30_000_000] * 2)
    with Checkpointer(tmp_path, state) as ckpt:
        optimizer.step()
        with ckpt._rank.session.keeper.undisturbed():
            pending = ckpt.save(1)
            model[1].untyped_storage().resize_(0)
            torch.cuda.empty_cache()
        with pytest.raises(SpoiledError, match=r"model\.1 changed"):
            pending.wait()
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.gpu
def test_what_goes_through_spare_memory_may_change_before_it_has_crossed_the_bus(tmp_path, monkeypatch):
    model, optimizer, state = stepped("cuda", [20_000_001] * 3)
    has_changed, add = threading.Event(), Packer.add
    monkeypatch.setattr(
        Packer, "add", lambda packer, numbers: numbers and has_changed.wait(60) and add(packer, numbers)
    )
    with Checkpointer(tmp_path, state, staging=Staging(gpu_bytes=1 << 30)) as ckpt:
        optimizer.step()
        expected, pending = zoo.whole(model), ckpt.save(1)
        optimizer.step()
        torch.cuda.synchronize()
        has_changed.set()
        zoo.assert_same(load(pending.wait().path)["model"], expected)


@pytest.mark.gpu
def test_a_metric_on_the_gpu_is_saved_with_no_wait_on_the_training_thread(tmp_path):
    _, optimizer, state = stepped("cuda")
    with Checkpointer(tmp_path, state, schedule=Schedule(every_steps=1)) as ckpt:
        for step in (1, 2, 3):
            optimizer.step()
            optimizer.zero_grad()
            ckpt._rank.saver.settle()
            loss = torch.full((), step / 2, device="cuda")
            torch.cuda._sleep(2_000_000_000)
            ckpt.step(step, {"loss": loss})
            assert step == 1 or not torch.cuda.current_stream().query()
            loss.zero_()
    assert [info.metrics for info in list_checkpoints(tmp_path)] == [{"loss": step / 2} for step in (1, 2, 3)]


@pytest.mark.parametrize("times", [1, 100])
def test_damage_is_found_where_the_bytes_have_landed(tmp_path, device, monkeypatch, times):
    model, _, state = stepped(device)
    expected, read_into, left = zoo.whole(model), LocalStore.read_into, iter(range(times))

    def flipping(store, path, offset, into):
        count = read_into(store, path, offset, into)
        if len(into) > 1 << 20 and next(left, None) is not None:
            into[len(into) // 2] ^= 1
        return count

    with Checkpointer(tmp_path, state) as ckpt:
        path = ckpt.save(1).wait().path
        torch._foreach_zero_([parameter.data for parameter in model])
        monkeypatch.setattr(LocalStore, "read_into", flipping)
        with pytest.raises(DamageError, match="fail their checksum") if times > 1 else nullcontext():
            ckpt.restore(path)
            zoo.assert_same(zoo.whole(model), expected)
        assert times > 1 or next(left, None) is None


def test_a_keeper_keeps_to_the_cores_of_its_gpus_node(cluster, tmp_path, monkeypatch):
    last = max(os.sched_getaffinity(0))
    (folder := Path(tmp_path, "0000:9b:00.0")).mkdir()
    (folder / "local_cpus").write_text(f"00000000,{1 << last:08x}\n")
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    card = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x9B, pci_device_id=0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        near = numa.cpus_near.__wrapped__(None)
    assert near == {last}
    monkeypatch.setattr(keeper_link, "cpus_near", lambda _: near)
    with OnRay(tmp_path / "run", {"weights": torch.zeros(3)}) as ckpt:
        link = ckpt._rank.session.keeper
        link.warm(0, torch.device("cuda", 0))
        until(lambda: os.sched_getaffinity(link.process.pid) == near)
        ckpt.save(1).wait()
        assert all(os.sched_getaffinity(one.id) == near for one in psutil.Process(link.process.pid).threads())
    assert len(os.sched_getaffinity(0)) > 1
