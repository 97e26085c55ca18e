"""One suite for every kind of store."""

import pickle
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem

from ckpt_service import CheckpointError, Keep, list_checkpoints, load
from ckpt_service.errors import DamageError, MissingError, StorageError
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded
from tests.support.offline import command
from tests.support.ports import free_port
from tests.support.stores import s3


@pytest.fixture(params=["folder", "s3", "memory", "arrow"])
def folder(request, tmp_path):
    if request.param == "s3":
        return Location.of(request.getfixturevalue("s3_url")).open()
    if request.param == "arrow":
        return Location.of(f"arrow://{tmp_path}", {"arrow_filesystem": pyarrow.fs.LocalFileSystem()}).open()
    return Location.of(tmp_path if request.param == "folder" else f"memory://{uuid.uuid4().hex}").open()


def test_objects_are_stored_listed_read_by_range_and_deleted(folder):
    inner = folder / "é [a]*?"
    assert folder.names() == []
    inner.put("a*", memoryview(b"0123456789"))
    inner.put("ab", b"")
    assert (folder.names(), inner.names()) == (["é [a]*?"], ["a*", "ab"])
    assert (inner.get("a*"), inner.get("ab")) == (b"0123456789", b"")
    inner.read_into("a*", 3, into := memoryview(bytearray(4)))
    assert into == b"3456"
    for offset in (8, 20):
        with pytest.raises(DamageError, match="ends before byte"):
            inner.read_into("a*", offset, into)
    inner.delete(["a*", "never there"])
    assert inner.names() == ["ab"]
    with pytest.raises(MissingError):
        inner.get("a*")


def test_only_the_first_create_wins(folder):
    assert [folder.create("claim", data) for data in (b"first", b"second", b"1")] == [True, False, False]
    assert folder.get("claim") == b"first"


def test_sizes_ages_limits_and_files(folder, tmp_path_factory):
    (file := tmp_path_factory.mktemp("source") / "file").write_bytes(b"0123456789")
    place = folder / "a" / "b"
    place.store.put_file(place.path, str(file))
    assert (place.store.size(place.path), place.parent.get("b", 10)) == (10, b"0123456789")
    assert place.parent.age_s("b") < 600 and place.parent.age_s("c") is None
    with pytest.raises(DamageError, match="past the limit"):
        place.parent.get("b", 9)
    for absent in (place.parent, folder / "c"):
        with pytest.raises(MissingError):
            absent.store.size(absent.path)


def test_a_folder_is_removed_only_when_it_is_empty(folder):
    (inner := folder / "inner").put("notes.txt", b"mine")
    folder.store.remove_empty(inner.path)
    assert inner.get("notes.txt") == b"mine"
    inner.delete(["notes.txt"])
    folder.store.remove_empty(inner.path)
    assert folder.names() == []


def test_a_listing_that_a_back_end_has_cached_hides_nothing(s3_server, s3_url):
    """s3fs answers from its cache of listings as gcsfs does, and here it goes by another name."""

    class Caching(s3fs.S3FileSystem):
        protocol = "caching"

    fsspec.register_implementation("caching", Caching, clobber=True)
    reader, writer = (
        Location.of(s3_url.replace("s3", "caching", 1), s3_server.options).open(),
        Location.of(s3_url).open(),
    )
    writer.put("first", b"1")
    assert reader.names() == ["first"]
    writer.put("second", b"2")
    assert (reader.get("second"), reader.names()) == (b"2", ["first", "second"])


@pytest.mark.parametrize("folder", ["folder", "s3", "memory"], indirect=True)
def test_a_run_whose_name_looks_like_a_pattern_saves_rolls_back_and_deletes_only_its_own(folder):
    urls = [folder.url_of(name) for name in ("é [ab]*? %41+#", "é a1 %41+#")]
    for url, first in zip(urls, (10, 20), strict=True):
        with Job(Location.of(url + "/"), Keep(last=2)) as job:
            job.open()
            for step in (1, 2, 3):
                job.save(first + step)
            assert job.restore(first + 2) == first + 2
    command("prune", urls[0], "--keep-last=1")
    assert [[info.step for info in list_checkpoints(url)] for url in urls] == [[12], [22, 23]]
    check_loaded(load(urls[0]), 12)


def test_racing_creates_have_one_winner(url):
    folder = Location.of(url).open()
    with ThreadPoolExecutor(8) as threads:
        for name in map(str, range(20)):
            won = list(threads.map(lambda n, name=name: folder.create(name, bytes([n])), range(8)))
            assert [bytes([n]) for n in range(8) if won[n]] == [folder.get(name)]


def test_an_outage_is_not_taken_for_an_empty_run():
    options = {"endpoint_url": f"http://127.0.0.1:{free_port()}", "key": s3.KEY, "secret": s3.SECRET}
    with pytest.raises(StorageError, match="cannot list s3://runs/a") as caught:
        Location.of("s3://runs/a", options).open(patience_s=0.3).names()
    assert s3.SECRET not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_urls_as_people_type_them_name_one_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spellings = ["run", "./run/", "~/run", Path("run"), f"file://{tmp_path}/run", f"file://localhost{tmp_path}/run/"]
    assert {Location.of(spelling).url for spelling in spellings} == {str(tmp_path.resolve() / "run")}
    assert Location.of("s3a://bucket//run/").url == "s3://bucket/run"
    for bad in ("", None, Path("s3://bucket/run"), "s3://key:secret@bucket/run"):
        with pytest.raises(CheckpointError):
            Location.of(bad)


def test_credentials_reach_no_error_and_no_repr():
    class Chatty(MemoryFileSystem):
        def ls(self, path, **_):
            raise ConnectionError(f"refused {self.storage_options}")

    fsspec.register_implementation("chatty", Chatty)
    location = Location.of("chatty://me:pass-in-url@host/run", {"client": {"access_token": "the-token"}})
    with pytest.raises(StorageError, match="refused") as caught:
        location.open().names()
    shown = "".join(traceback.format_exception(caught.value)) + repr(location)
    assert "the-token" not in shown and "pass-in-url" not in shown
