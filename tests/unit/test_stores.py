"""One suite for every kind of store."""

import functools
import json
import mmap
import os
import pickle
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import fsspec
import psutil
import pyarrow.fs
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem

from ckpt_service import CheckpointError, Keep, arrow_paths, list_checkpoints, load
from ckpt_service.errors import DamageError, MissingError, StorageError
from ckpt_service.storage.stores import Folder, environment, local
from ckpt_service.storage.stores.generic import GenericStore
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded
from tests.support.clock import Sleepless
from tests.support.offline import command
from tests.support.ports import free_port
from tests.support.stores import clouds, proxy, s3

CLOUDS = [pytest.param(protocol, marks=pytest.mark.clouds) for protocol in ("az", "gs")]


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(clouds.serve(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(params=["folder", "s3", "memory", "arrow", *CLOUDS])
def folder(request, tmp_path, cloud):
    if request.param in ("az", "gs"):
        return Location.of(f"{request.param}://runs/{uuid.uuid4().hex}", cloud(request.param)).open()
    if request.param == "s3":
        return Location.of(request.getfixturevalue("s3_url")).open()
    if request.param == "arrow":
        return Location.of(f"arrow://{tmp_path}", {"arrow_filesystem": pyarrow.fs.LocalFileSystem()}).open()
    return Location.of(tmp_path if request.param == "folder" else f"memory://{uuid.uuid4().hex}").open()


def test_objects_are_stored_listed_read_by_range_and_deleted(folder):
    inner = folder / (name := "é [a]*" if folder.url.startswith("az") else "é [a]*?")
    assert folder.names() == []
    inner.put("a*", memoryview(b"0123456789"))
    inner.put("ab", b"")
    assert (folder.names(), inner.names()) == ([name], ["a*", "ab"])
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


@pytest.mark.parametrize("folder", ["folder", "s3", "memory", "arrow", CLOUDS[0]], indirect=True)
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


@pytest.mark.clouds
def test_an_empty_folder_of_a_hierarchical_namespace_is_removed(cloud):
    """Azurite has no such namespace. This blob is how Azure shows one's folder, and deletes it."""
    folder = Location.of(f"az://runs/{(name := uuid.uuid4().hex)}", cloud("az")).open()
    clouds.make_azure_folder(cloud("az"), f"{name}/inner")
    (inner := folder / "inner").put("notes.txt", b"mine")
    folder.store.remove_empty(inner.path)
    assert inner.get("notes.txt") == b"mine"
    inner.delete(["notes.txt"])
    assert folder.names() == ["inner"]
    folder.store.remove_empty(inner.path)
    assert folder.names() == []


def test_an_empty_bucket_is_not_removed_as_a_folder(s3_server):
    files = s3fs.S3FileSystem(**s3_server.options, skip_instance_cache=True)
    files.mkdir(bucket := uuid.uuid4().hex)
    GenericStore(files, str).remove_empty(bucket)
    assert bucket in files.ls("", refresh=True)


def test_a_back_end_needs_no_right_on_the_bucket_and_says_why_a_write_was_refused(s3_server, tmp_path):
    if not s3_server.is_minio:
        pytest.skip("moto checks no policy")
    run = f"{s3.BUCKET}/{uuid.uuid4().hex}"
    rights = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:PutObject"], "Resource": [f"arn:aws:s3:::{run}/*"]}
    key, secret, token = s3_server.temporary_keys(json.dumps({"Version": "2012-10-17", "Statement": [rights]}))
    files = s3fs.S3FileSystem(endpoint_url=s3_server.endpoint, key=key, secret=secret, token=token)
    store = GenericStore(files, str)
    folder = Folder(store, f"{run}/inner", "unused")
    (tmp_path / "file").write_bytes(b"file")
    folder.put("put", b"put")
    assert folder.create("created", b"created")
    store.put_file((folder / "file").path, str(tmp_path / "file"))
    assert [folder.get(name) for name in ("put", "created", "file")] == [b"put", b"created", b"file"]
    with pytest.raises(StorageError, match=r"cannot write .*Access Denied"):
        store.put(f"{s3.BUCKET}/another/object", b"1")


@pytest.mark.clouds
def test_on_gcs_rights_on_objects_are_enough(cloud):
    with proxy.serve(int(cloud("gs")["endpoint_url"].rpartition(":")[2])) as guard:
        guard.inject(proxy.refusal(403, None), r"/storage/v1/b(/runs)?/?(\?|$)")
        address = guard.endpoint.removeprefix("http://")
        files = pyarrow.fs.GcsFileSystem(anonymous=True, endpoint_override=address, scheme="http", project_id="tests")
        folder = Location.of(f"gs://runs/{uuid.uuid4().hex}", {"arrow_filesystem": files}).open()
        folder.put("put", b"put")
        assert not guard.hits
    assert Location.of(folder.url, cloud("gs")).open().get("put") == b"put"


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
    command("prune", urls[0], "--keep-last=1", "--drop-branches")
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
    for bad in ("", None, Path("s3://bucket/run"), "s3://key:secret@bucket/run", "az://runs/why?"):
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


@pytest.mark.clouds
def test_on_azure_racing_creates_have_one_winner_and_a_run_saves_prunes_and_rolls_back(cloud):
    location = Location.of(f"az://runs/{uuid.uuid4().hex}", cloud("az"))
    folder = location.open() / "race"
    with ThreadPoolExecutor(8) as threads:
        won = list(threads.map(lambda n: folder.create("claim", bytes([n])), range(8)))
    assert [bytes([n]) for n in range(8) if won[n]] == [folder.get("claim")]
    with Job(location, Keep(last=2)) as job:
        job.open()
        for step in (1, 2, 3):
            job.save(step)
        assert job.restore(2) == 2
    check_loaded(load(location.url, storage_options=location.options), 2)
    assert [info.step for info in list_checkpoints(location.url, storage_options=location.options)] == [2, 3]


@pytest.mark.clouds
def test_a_server_for_gcs_that_ignores_the_condition_of_a_create_is_refused(cloud):
    """Google's own keeps it, and this emulator does not."""
    location = Location.of(f"gs://runs/{uuid.uuid4().hex}", cloud("gs"))
    with Job(location) as job, pytest.raises(StorageError, match="no conditional write"):
        job.open()


@pytest.mark.parametrize("is_installed", [False, True])
def test_ray_trains_file_systems_get_the_urls_that_people_know(monkeypatch, is_installed):
    monkeypatch.setattr(arrow_paths, "find_spec", lambda _: is_installed)
    google = pyarrow.fs.GcsFileSystem(anonymous=True, endpoint_override="127.0.0.1:1", scheme="http")
    azure = pyarrow.fs.AzureFileSystem("account", account_key="a2V5")
    for files, url, options in (
        (google, "gs://bucket/run", {"token": "anon", "endpoint_url": "http://127.0.0.1:1"}),
        (azure, "abfs://bucket@account.dfs.core.windows.net/run", {"account_key": "a2V5", "anon": False}),
    ):
        wanted = options if is_installed else {"arrow_filesystem": files}
        assert arrow_paths.as_url(files, "bucket/run") == (url, wanted)
        assert Location.of(url, {"arrow_filesystem": files}).open().path == "bucket/run"


def test_a_miss_that_a_network_file_system_remembers_is_waited_out(tmp_path, monkeypatch):
    def mounted_as(kind):
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint=tmp_path, fstype=kind)])
        clock = Sleepless(lambda slept_s: slept_s > 59 and (tmp_path / "claim").touch(), base=lambda: 0)
        monkeypatch.setattr(local, "time", clock)
        return clock

    for kind, name, waited_s in (("ext4", "claim", 0), ("nfs4", "claim", 59), ("nfs4", "never", 65)):
        clock = mounted_as(kind)
        local.LocalStore().wait_for(str(tmp_path / name))
        assert round(clock.slept_s) == waited_s


def test_an_actor_takes_the_jobs_identity_where_its_host_has_the_files(tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text("[profile ours]\nregion=eu-north-1")
    job = {"AWS_PROFILE": "ours", "AWS_CONFIG_FILE": "config", "https_proxy": "http://127.0.0.1:1", "SECRET": "x"}
    job |= {"AWS_WEB_IDENTITY_TOKEN_FILE": "/absent", "AWS_ROLE_ARN": "a role", "AWS_CONTAINER_AUTHORIZATION": "x"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", job)
    variables = environment.capture()
    monkeypatch.setattr(os, "environ", {"AWS_ACCESS_KEY_ID": "the node's"})
    environment.adopt(variables)
    assert os.environ == {"AWS_PROFILE": "ours", "AWS_CONFIG_FILE": str(config), "https_proxy": job["https_proxy"]}
    monkeypatch.setattr(os, "environ", {"AWS_ACCESS_KEY_ID": "the node's", "AWS_CONFIG_FILE": "/absent"})
    environment.adopt({"AWS_PROFILE": "ours"})
    assert os.environ == {"AWS_ACCESS_KEY_ID": "the node's", "AWS_CONFIG_FILE": "/absent"}


@pytest.mark.parametrize(("start", "nbytes"), [(0, 5 << 20), (0, (5 << 20) + 77), (3, 5 << 20)])
def test_a_large_object_is_written_whole_whatever_its_alignment(tmp_path, start, nbytes):
    memory = mmap.mmap(-1, 6 << 20)
    memory.write(os.urandom(len(memory)))
    Location.of(tmp_path).open().put("object", memoryview(memory)[start : start + nbytes])
    assert (tmp_path / "object").read_bytes() == memory[start : start + nbytes]
