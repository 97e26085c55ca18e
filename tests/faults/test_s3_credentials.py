"""Credentials, profiles and certificates reach whoever talks to S3."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from aiobotocore.session import AioSession

from ckpt_service import Checkpointer, list_checkpoints, load
from ckpt_service.errors import StorageError
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job
from tests.support.stores import proxy as faults, s3
from tests.support.waiting import until


def test_the_keys_of_a_session_that_is_given_to_s3fs_are_used(s3_server, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    (session := AioSession()).set_credentials(s3.KEY, s3.SECRET)
    options = {"endpoint_url": s3_server.endpoint, "session": session, "config_kwargs": {"connector_args": {}}}
    folder = Location.of(f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", options).open()
    folder.put("object", b"1")
    assert folder.get("object") == b"1"


def test_credentials_that_were_missing_are_looked_for_again(proxy, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    options = {"endpoint_url": proxy.endpoint}
    with pytest.raises(StorageError, match="no credentials were found"):
        list_checkpoints(proxy.url, storage_options=options)
    (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={s3.KEY}\naws_secret_access_key={s3.SECRET}")
    assert list_checkpoints(proxy.url, storage_options=options) == []


def test_credentials_that_rotate_in_mid_save_are_read_again(proxy, s3_server, tmp_path, monkeypatch):
    def issue():
        key, secret, token = s3_server.temporary_keys()
        lines = f"aws_access_key_id={key}", f"aws_secret_access_key={secret}", f"aws_session_token={token}"
        (tmp_path / "credentials").write_text("\n".join(["[default]", *lines]))
        return key

    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    first = issue()
    with Job(Location.of(proxy.url, {"endpoint_url": proxy.endpoint})) as job, ThreadPoolExecutor(1) as thread:
        job.open().save(1)
        proxy.inject(
            faults.refusal(400, "ExpiredToken"), when=lambda exchange: first in exchange.headers["Authorization"]
        )
        saving = thread.submit(job.save, 2)
        until(lambda: len(proxy.hits) > 4)
        issue()
        assert saving.result().step == job.restore() == 2


def test_a_profile_and_a_ca_bundle_reach_actors_that_started_without_them(
    cluster, s3_server, tls, tmp_path, monkeypatch
):
    (tmp_path / "credentials").write_text(f"[ours]\naws_access_key_id={s3.KEY}\naws_secret_access_key={s3.SECRET}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "ours")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tls[1]))
    with faults.serve(s3_server.port, tls[0]) as proxy:
        url, options = f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", {"endpoint_url": proxy.endpoint}
        with Checkpointer(url, {"weights": torch.arange(3)}, storage_options=options) as ckpt:
            ckpt.save(1).wait()
        assert load(url, storage_options=options)["weights"].tolist() == [0, 1, 2]


def test_over_tls_the_certificate_is_checked(s3_server, tls):
    context, certificate = tls
    with faults.serve(s3_server.port, context) as proxy:
        url, options = f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", s3_server.options | {"endpoint_url": proxy.endpoint}
        with pytest.raises(StorageError, match="certificate verify failed"):
            Location.of(url, options).open(patience_s=1).names()
        proxy.inject(faults.sound, r"\.data")
        with Job(Location.of(url, options | {"client_kwargs": {"verify": str(certificate)}})) as job:
            job.open().save(1)
            assert job.restore() == 1
        assert {line.split()[0] for line, _ in proxy.hits} == {"PUT", "GET"}
