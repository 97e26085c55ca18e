"""Emulators of Azure's and Google's object stores, on loopback. `make test-clouds` installs them."""

import base64
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import fsspec
import pytest

from ckpt_service.protocol.network import answers
from tests.support.ports import free_port
from tests.support.waiting import until


@contextmanager
def serve(protocol, folder):
    """Gives the storage options of a server that has the bucket "runs"."""
    port, env = free_port(), dict(os.environ)
    if protocol == "az":
        pytest.importorskip("adlfs", reason="`make test-clouds` installs adlfs")
        if not shutil.which("azurite-blob"):
            pytest.skip("`make test-clouds` installs Azurite")
        key = base64.b64encode(b"a key").decode()
        env["AZURITE_ACCOUNTS"] = f"tests:{key}"
        command = ["azurite-blob", "--silent", "--disableTelemetry", "--skipApiVersionCheck", f"--blobPort={port}"]
        endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/tests"
        options = {"connection_string": f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};{endpoint}"}
    else:
        os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # or it asks Google what kind the bucket is
        for module in ("gcsfs", "gcp_storage_emulator"):
            pytest.importorskip(module, reason=f"`make test-clouds` installs {module}")
        command = [
            sys.executable,
            "-m",
            "gcp_storage_emulator",
            "start",
            "--in-memory",
            "-H127.0.0.1",
            f"--port={port}",
        ]
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "tests"}
    process = subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        until(lambda: answers(f"127.0.0.1:{port}"))
        fsspec.filesystem(protocol, **options).mkdir("runs")
        yield options
    finally:
        process.kill()
        process.wait()


def make_azure_folder(options, name):
    from azure.storage.blob import ContainerClient

    with ContainerClient.from_connection_string(options["connection_string"], "runs") as container:
        container.upload_blob(name, b"", metadata={"hdi_isfolder": "true"})
