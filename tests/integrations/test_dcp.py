"""DCP's three functions behave as DCP's do. Where a test takes `writer`, it also reads what the real one wrote."""

import io
import itertools
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as stock
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import ckpt_service
from ckpt_service import CheckpointError, Source, list_checkpoints
from ckpt_service.integrations import dcp, plugin
from ckpt_service.storage.run import Writer, drop_in
from tests.support import frameworks, local
from tests.support.stores.gated import Gate
from tests.support.waiting import until

EXACT = {"rtol": 0, "atol": 0}


def close_services():
    while dcp._services:
        dcp._services.pop().rank.close()


@pytest.fixture(autouse=True)
def cold():
    yield
    close_services()


@pytest.fixture(params=[dcp, stock], ids=["ours", "stock"])
def writer(request):
    return request.param


def nested(seed):
    torch.manual_seed(seed)
    lists = [torch.rand(2), {"inner": torch.rand(1), "n": seed}, [seed, seed]]
    return {
        "w": torch.rand(3, 4).t(),
        "a": {"b": torch.rand(5).bfloat16(), 7: seed, "pair": (torch.rand(2), seed)},
        "l": lists,
    }


def test_a_load_fills_tensors_in_place_and_replaces_the_rest(tmp_path, writer):
    writer.save(nested(1), checkpoint_id=tmp_path)
    tensor = (state := nested(2))["a"]["b"]
    dcp.load(state, checkpoint_id=tmp_path)
    assert_close(state, nested(1), **EXACT)
    assert state["a"]["b"] is tensor


def test_a_subset_is_found_by_its_dotted_names_and_a_meta_tensor_gets_memory(tmp_path, writer):
    writer.save(nested(1), storage_writer=stock.FileSystemWriter(tmp_path))
    state = {"a.b": torch.zeros(5), "w": torch.empty(4, 3, device="meta"), "l": {"1": {"n": None}}}
    dcp.load(state, storage_reader=stock.FileSystemReader(tmp_path))
    expected = {"a.b": nested(1)["a"]["b"].float(), "w": nested(1)["w"], "l": {"1": {"n": 1}}}
    assert_close(state, expected, **EXACT, check_device=False)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"x": torch.zeros(1)}, "Missing key.*: x"),
        ({"a": {"b": torch.zeros(6)}}, "shape"),
        ({"a.7": torch.zeros(())}, "a tensor here"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(tmp_path, writer, extra, cause):
    writer.save(nested(1), checkpoint_id=tmp_path)
    state = {"w": torch.zeros(4, 3)} | extra
    with pytest.raises(stock.CheckpointException, match=cause) as caught:
        dcp.load(state, checkpoint_id=tmp_path)
    assert isinstance(caught.value, CheckpointError) and not state["w"].any()


def test_a_partial_load_leaves_what_is_missing_and_an_empty_dict_is_warned_of(tmp_path, writer, caplog):
    writer.save(nested(1), checkpoint_id=tmp_path)
    state = {"w": torch.zeros(4, 3), "x": 5, "a": {}}
    dcp.load(state, checkpoint_id=tmp_path, planner=stock.DefaultLoadPlanner(allow_partial_load=True))
    assert_close(state, {"w": nested(1)["w"], "x": 5, "a": {}}, **EXACT)
    assert "nothing of what the checkpoint has there was loaded: a" in caplog.text


def test_the_one_import_has_dcps_classes_and_takes_a_writer_or_a_reader_by_position(tmp_path):
    dcp.save(nested(1), dcp.FileSystemWriter(tmp_path), planner=dcp.DefaultSavePlanner())
    dcp.load(state := nested(2), dcp.FileSystemReader(tmp_path))
    assert_close(state, nested(1), **EXACT)
    with pytest.raises(AttributeError, match=r"no save_state_dict.*do not know our format"):
        dcp.save_state_dict(state, dcp.FileSystemWriter(tmp_path))


def test_a_stream_of_bytes_comes_back_with_its_position(tmp_path, writer):
    (stream := io.BytesIO(b"losses")).seek(2)
    writer.save({"train": {"stream": stream}}, checkpoint_id=tmp_path)
    dcp.load(state := {"train": {"stream": io.BytesIO()}}, checkpoint_id=tmp_path)
    assert (state["train"]["stream"].read(), state["train"]["stream"].getvalue()) == (b"sses", b"losses")


def test_a_closed_stream_is_refused(tmp_path):
    (stream := io.BytesIO()).close()
    with pytest.raises(CheckpointError, match=r"state\['stream'\].*closed"):
        dcp.save({"stream": stream}, checkpoint_id=tmp_path)


def test_an_empty_dict_is_saved_and_loaded(tmp_path):
    assert dcp.save({}, checkpoint_id=tmp_path).state_dict_metadata == {}
    dcp.load({}, checkpoint_id=tmp_path)
    assert len(list_checkpoints(tmp_path)) == 1


def test_one_service_saves_to_many_paths_and_overwrites_ours_or_dcps(tmp_path, s3_url, opened):
    stock.save(nested(9), checkpoint_id=tmp_path / "b")
    paths = [tmp_path / "a", s3_url, tmp_path / "b", tmp_path / "a", s3_url, tmp_path / "gone", tmp_path / "gone"]
    for seed, path in enumerate(paths):
        if (tmp_path / "gone").exists():
            shutil.rmtree(tmp_path / "gone")
        assert dcp.save(nested(seed), checkpoint_id=path).state_dict_metadata["w"].size == (4, 3)
        dcp.load(state := nested(99), checkpoint_id=path)
        assert_close(state, nested(seed), **EXACT)
    assert all(len(list_checkpoints(path)) == 1 for path in paths)
    assert len(opened) == 1
    with pytest.raises(CheckpointError, match="already exists"):
        dcp.save(nested(0), storage_writer=stock.FileSystemWriter(tmp_path / "a", overwrite=False))


def loaded(path):
    dcp.load(state := nested(99), checkpoint_id=path)
    return state


def test_dcps_own_files_are_never_deleted_and_the_newer_checkpoint_is_the_one_that_is_read(tmp_path):
    gate, path = Gate(tmp_path), tmp_path / "run"
    stock.save(nested(1), checkpoint_id=path)
    files = {file: file.read_bytes() for file in path.iterdir()}
    gate.fail()
    with pytest.raises(CheckpointError, match="the gate is shut"):
        dcp.save(nested(2), checkpoint_id=Source(gate.url, storage_options=gate.options))
    assert_close(loaded(path), nested(1), **EXACT)
    dcp.save(nested(3), checkpoint_id=path)
    assert files == {file: file.read_bytes() for file in files}
    assert_close(loaded(shutil.copytree(path, tmp_path / "moved", copy_function=shutil.copy)), nested(3), **EXACT)
    stock.save(nested(4), checkpoint_id=path)
    assert_close(loaded(path), nested(4), **EXACT)


def save_in_the_background(*args, **options):
    return dcp.async_save(*args, **options).result()


@pytest.mark.parametrize("save", [dcp.save, save_in_the_background])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_in_the_folder_changes_once_a_save_has_ended(tmp_path, save, fails):
    gate, path = Gate(tmp_path), tmp_path / "run"
    gated = Source(gate.url, storage_options=gate.options)
    dcp.save(nested(1), checkpoint_id=path)
    gate.slow_down()
    if fails:
        gate.fail()
    with pytest.raises(CheckpointError, match="the gate is shut") if fails else nullcontext():
        save(nested(2), checkpoint_id=gated)
    files = sorted(path.rglob("*"))
    close_services()
    assert sorted(path.rglob("*")) == files
    assert len(list(path.glob("checkpoints/*"))) == 1
    assert_close(loaded(path), nested(1 if fails else 2), **EXACT)


def test_a_failure_is_raised_though_its_remains_cannot_be_deleted_for_now(tmp_path, monkeypatch):
    gate, may_delete = Gate(tmp_path), threading.Event()
    monkeypatch.setattr(Writer, "abandon", lambda *_: may_delete.wait())
    monkeypatch.setattr(dcp, "_CLEARING_S", 0.1)
    gate.fail()
    try:
        future = dcp.async_save(nested(1), checkpoint_id=Source(gate.url, storage_options=gate.options))
        assert "the gate is shut" in str(future.exception(timeout=60))
    finally:
        may_delete.set()


@pytest.mark.parametrize("is_first_save", [True, False])
def test_a_checkpointers_run_is_refused_and_its_job_goes_on(tmp_path, is_first_save):
    if not is_first_save:
        dcp.save({}, checkpoint_id=tmp_path / "other")
    with local.Checkpointer(tmp_path / "run", {"a": 1}) as ckpt:
        ckpt.save(0).wait()
        with pytest.raises(CheckpointError, match="is the run of a Checkpointer"):
            dcp.save({"a": 2}, checkpoint_id=tmp_path / "run")
        ckpt.save(1).wait()
    assert [info.step for info in list_checkpoints(tmp_path / "run")] == [0, 1]


def test_overwrite_false_holds_against_a_save_under_way_and_not_against_one_that_failed(tmp_path):
    gate, writer = Gate(tmp_path), stock.FileSystemWriter(tmp_path / "run", overwrite=False)
    gated = Source(gate.url, storage_options=gate.options)
    gate.fail()
    with pytest.raises(CheckpointError, match="the gate is shut"):
        dcp.save(nested(1), checkpoint_id=gated, storage_writer=writer)
    gate.open()
    with ThreadPoolExecutor(1) as thread, gate.holding():
        first = dcp.async_save(nested(2), checkpoint_id=gated, storage_writer=writer)
        second = thread.submit(dcp.save, nested(3), writer)
        until(gate.is_holding)
    assert "already exists" in str(second.exception()) and first.result()
    assert_close(loaded(tmp_path / "run"), nested(2), **EXACT)


def test_overwrite_false_waits_for_the_save_of_another_process(tmp_path, monkeypatch):
    dcp.save(nested(1), checkpoint_id=tmp_path)
    (manifest,) = tmp_path.glob("checkpoints/*/manifest")
    manifest.rename(tmp_path / "late")
    commit = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: (tmp_path / "late").rename(manifest))
    monkeypatch.setattr(drop_in, "time", commit)
    monkeypatch.setattr(drop_in, "QUIET_S", 600)
    with pytest.raises(CheckpointError, match="already exists"):
        dcp.save(nested(2), stock.FileSystemWriter(tmp_path, overwrite=False))
    assert_close(loaded(tmp_path), nested(1), **EXACT)


def test_a_save_that_has_diverged_does_not_replace_the_good_one_at_its_path(tmp_path):
    for value in (1.0, torch.nan):
        dcp.save({"w": torch.full([2], value), "mask": torch.tensor(-torch.inf)}, checkpoint_id=tmp_path)
    good, _ = list_checkpoints(tmp_path)
    with pytest.raises(CheckpointError, match=f"has diverged.*{good.path}: give that path"):
        dcp.load({"w": torch.zeros(2)}, checkpoint_id=tmp_path)
    dcp.load(state := {"w": torch.zeros(2)}, checkpoint_id=good.path)
    assert state["w"].tolist() == [1, 1]


def test_a_failed_save_keeps_what_the_path_held_and_the_next_save_works(tmp_path):
    dcp.save(nested(1), checkpoint_id=tmp_path / "a")
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="file"):
        dcp.async_save(nested(2), checkpoint_id=tmp_path / "file/a").result()
    with pytest.raises(CheckpointError, match="function"):
        dcp.save({"f": lambda: 1}, checkpoint_id=tmp_path / "a")
    dcp.save(nested(3), checkpoint_id=tmp_path / "b")
    assert_close([ckpt_service.load(tmp_path / name) for name in "ab"], [nested(1), nested(3)], **EXACT)


def test_a_flipped_bit_is_found(tmp_path):
    dcp.save({"w": torch.ones(100)}, checkpoint_id=tmp_path)
    (file,) = tmp_path.glob("checkpoints/*/*.data")
    file.write_bytes(b"\1" + file.read_bytes()[1:])
    with pytest.raises(CheckpointError, match="checksum"):
        dcp.load({"w": torch.zeros(100)}, checkpoint_id=tmp_path)


def test_tensors_may_change_once_async_save_returns_or_its_staging_is_complete(tmp_path, device):
    weight, futures = torch.zeros(4 << 20, device=device), []
    stager = DefaultStager(StagingOptions(False, False, True, False))
    for step in range(4):
        future = dcp.async_save(
            {"w": weight}, checkpoint_id=tmp_path / str(step), async_stager=stager if step % 2 else None
        )
        if step % 2:
            future.staging_completion.result()
        futures.append(future.upload_completion if step % 2 else future)
        weight += 1
    for step, future in enumerate(futures):
        assert list(future.result().state_dict_metadata) == ["w"]
        assert ckpt_service.load(tmp_path / str(step))["w"].unique().tolist() == [step]


@dataclass
class Progress:
    step: int


def test_stateful_objects_are_called_in_one_order_and_integer_keys_stay(tmp_path, writer):
    class Logged:
        def __init__(self, name, counts):
            self.name, self.counts = name, counts

        def state_dict(self):
            calls.append(self.name)
            return {"counts": self.counts}

        def load_state_dict(self, state):
            calls.append(self.name.upper())
            self.counts = state["counts"]

    calls = []
    writer.save({name: Logged(name, Counter({3: 4})) for name in "ab"}, checkpoint_id=tmp_path)
    dcp.load(state := {name: Logged(name, Counter({3: 0})) for name in "ba"}, checkpoint_id=tmp_path)
    assert calls == list("ababAB") and state["a"].counts == Counter({3: 4})


def test_an_object_is_rebuilt_from_ours_and_from_a_pickle_only_if_that_is_trusted(tmp_path):
    for name, module in (("ours", dcp), ("stock", stock)):
        module.save({"progress": Progress(3)}, checkpoint_id=tmp_path / name)
    with pytest.raises(CheckpointError, match="trust_pickle"):
        dcp.load({"progress": Progress(0)}, checkpoint_id=tmp_path / "stock")
    for source in (tmp_path / "ours", Source(tmp_path / "stock", trust_pickle=True)):
        dcp.load(state := {"progress": Progress(0)}, checkpoint_id=source)
        assert state == {"progress": Progress(3)}


def test_a_planner_or_a_storage_with_code_of_its_own_is_refused(tmp_path):
    class Renaming(stock.DefaultSavePlanner):
        pass

    writers = stock.HuggingFaceStorageWriter(str(tmp_path)), stock.FileSystemWriter(tmp_path, _extensions=[object()])
    for options in ({"planner": Renaming()}, *({"storage_writer": writer} for writer in writers)):
        with pytest.raises(CheckpointError, match="would not"):
            dcp.save(nested(0), checkpoint_id=tmp_path, **options)


def test_a_checkpointer_and_these_functions_read_each_others_models(tmp_path):
    first, second, third = (nn.Linear(2, 3) for _ in range(3))
    dcp.save({"model": first}, checkpoint_id=tmp_path / "dcp")
    with local.Checkpointer(tmp_path / "run", {"model": second}, init_from=tmp_path / "dcp") as ckpt:
        ckpt.restore()
        ckpt.save(1)
    dcp.load({"model": third}, checkpoint_id=tmp_path / "run")
    assert_close(third.state_dict(), first.state_dict(), **EXACT)


def trained(rank, steps):
    torch.manual_seed(steps)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)).to(rank.device)
    optimizer = torch.optim.AdamW(fully_shard(model, mesh=rank.mesh(rank.size)).parameters())
    for _ in range(steps):
        model(torch.rand(2, 5, device=rank.device)).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def on_ranks(rank, path, saves):
    """Each rank has a stage of its own, a count of its own under one name, and a shard of the rest."""
    plugin.default_transport = local._transport
    model, optimizer = trained(rank, 2 * saves)
    weights, moments = get_state_dict(model, optimizer)
    table = torch.arange(30.0, device=rank.device).view(5, 6) * saves
    table = distribute_tensor(table, rank.mesh(rank.size), [Shard(1) if saves else Replicate()])
    stages = {str(at): torch.full([2], at + 1.0) * saves for at in ([rank.number] if saves else [1 - rank.number % 2])}
    state = {"model": weights, "optim": moments, "table": table, "stages": stages, "own": rank.number + 10 * saves}
    if saves:
        dcp.async_save(state, checkpoint_id=f"{path}-other")
        dcp.save(state, checkpoint_id=path)
        with pytest.raises(CheckpointError, match="out of step"):
            dcp.save(state, checkpoint_id=f"{path}-{rank.number}")
        dcp.save({"own": rank.number}, checkpoint_id=f"{path}-{rank.number}", no_dist=True)
        close_services()
    else:
        with pytest.raises(CheckpointError, match=r"Missing key.*: odd"):
            dcp.load(state | ({"odd": 1} if rank.number == rank.size - 1 else {}), checkpoint_id=path)
        assert not table.to_local().any()
        dcp.load(state, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    shared = [table, *model.parameters(), *(optimizer.state[one]["exp_avg"] for one in model.parameters())]
    return [tensor.full_tensor() for tensor in shared], stages, state["own"]


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_hold_different_things_load_them_on_any_layout(ranks, tmp_path, size):
    (whole, *_), _ = ranks(2, on_ranks, tmp_path / "run", True)
    for number, (tensors, stages, own) in enumerate(ranks(size, on_ranks, tmp_path / "run", False)):
        assert_close(tensors, whole, **EXACT)
        assert_close(stages, {str(1 - number % 2): torch.full([2], 2.0 - number % 2)}, **EXACT)
        assert own == 10 + number * (size == 2)
    assert_close(
        ckpt_service.load(tmp_path / "run")["stages"], {"0": torch.ones(2), "1": torch.full([2], 2.0)}, **EXACT
    )
    assert ckpt_service.load(tmp_path / "run-1") == {"own": 1}


def test_tensors_that_list_their_own_shards_and_meshes_of_two_dimensions_reshard(cpu_ranks, tmp_path):
    def scenario(rank):
        plugin.default_transport, whole, mesh = local._transport, torch.arange(20.0).view(5, 4), rank.mesh(2, 2)
        layouts = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
        saved = {str(at): distribute_tensor(whole, mesh, one) for at, one in enumerate(layouts)}
        dcp.save(saved | {"rows": Rows(whole, rank.number, [0, 3, 3, 4, 5])}, checkpoint_id=tmp_path)
        close_services()
        for layout in layouts:
            state = {name: distribute_tensor(whole * 0, mesh, layout) for name in saved}
            dcp.load(state | {"rows": (own := Rows(whole * 0, rank.number, [0, 1, 2, 5, 5]))}, checkpoint_id=tmp_path)
            assert all(torch.equal(tensor.full_tensor(), whole) for tensor in state.values())
            assert torch.equal(own.local, whole[own.start : own.start + len(own.local)])

    cpu_ranks(4, scenario)


class Rows(torch.Tensor):
    """A rank's rows of a tensor, by DCP's protocol."""

    def __new__(cls, whole, rank, edges):
        rows = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=whole.dtype)
        rows.start, rows.local = edges[rank], whole[edges[rank] : edges[rank + 1]].clone()
        return rows

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError

    def __create_chunk_list__(self):
        return [stock.ChunkStorageMetadata(torch.Size([self.start, 0]), self.local.shape)]

    def __create_write_items__(self, name, _):
        data = TensorWriteData(self.__create_chunk_list__()[0], TensorProperties(self.dtype), self.shape)
        return [stock.WriteItem(MetadataIndex(name, data.chunk.offsets), WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, _):
        return self.local


@pytest.mark.slow
def test_two_ranks_that_are_killed_resume_with_the_losses_of_stock_dcp_and_then_on_one(tmp_path):
    unbroken = frameworks.launched("dcp_job", tmp_path / "stock", 2, stock=True)
    frameworks.launched("dcp_job", tmp_path, 2, status=-signal.SIGKILL, kill_after=3)
    second = frameworks.launched("dcp_job", tmp_path, 2, status=-signal.SIGKILL, kill_after=7, seed=7)
    assert second == [[batch for batch in batches if 2 < batch[0] <= 7] for batches in unbroken]
    (last,) = frameworks.launched("dcp_job", tmp_path, 1, seed=7)
    assert [batch[0] for batch in last] == [7, 7, 8, 8, 9, 9]
