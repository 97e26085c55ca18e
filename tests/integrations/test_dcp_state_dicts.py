"""DCP's functions take what DCP's do. Where a test takes `writer`, it also reads what the real one wrote."""

import io
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as stock
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.testing import assert_close

import ckpt_service
from ckpt_service import CheckpointError, Source, list_checkpoints
from ckpt_service.integrations import dcp
from tests.support import local
from tests.support.frameworks.dcp import EXACT, nested

pytestmark = pytest.mark.usefixtures("cold")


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
