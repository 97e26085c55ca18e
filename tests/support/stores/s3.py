"""A real S3 server on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import botocore.session
import s3fs

from tests.support.ports import free_port
from tests.support.waiting import until

BUCKET, KEY, SECRET = "runs", "test-key", "test-secret-4f1d"


@dataclass
class Server:
    port: int
    is_minio: bool
    host: str
    certificate: str | None = None  # its own, if it speaks TLS

    @property
    def endpoint(self):
        return f"{'https' if self.certificate else 'http'}://{self.host}:{self.port}"

    @property
    def options(self):
        trust = {"client_kwargs": {"verify": self.certificate}} if self.certificate else {}
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET, **trust}

    @property
    def env(self):
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def temporary_keys(self, policy=None):
        """An access key, its secret and its token, with the rights of `policy` or else with all."""
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        sts = botocore.session.get_session().create_client("sts", endpoint_url=self.endpoint, **keys)
        role = {"RoleArn": "arn:aws:iam::123456789012:role/trainer", "RoleSessionName": "test"}
        found = sts.assume_role(**role, **({"Policy": policy} if policy else {}))["Credentials"]
        return found["AccessKeyId"], found["SecretAccessKey"], found["SessionToken"]


def certify(folder):
    """Make a certificate for 127.0.0.1 and its key, under the names that MinIO looks for."""
    certificate, key = f"{folder}/public.crt", f"{folder}/private.key"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-nodes", "-keyout", key, "-out", certificate, *names]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@contextmanager
def serve(folder, host="127.0.0.1", certificates=None):
    """With a folder for `certificates`, it speaks TLS."""
    server = Server(free_port(), shutil.which("minio") is not None, host, certificates and certify(certificates)[0])
    if server.is_minio:
        command = ["minio", "server", "--quiet", "--address", f"{host}:{server.port}", str(folder)]
        command += ["--certs-dir", str(certificates)] if certificates else []
    elif os.environ.get("CI"):
        raise RuntimeError("CI needs a real MinIO on PATH")
    else:
        warnings.warn("MinIO is not on PATH: using moto, which only imitates S3", stacklevel=1)
        command = [sys.executable, "-m", "moto.server", "--host", host, "--port", str(server.port)]
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    process = subprocess.Popen(command, env={**os.environ, **env}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def has_bucket():
        assert process.poll() is None, "the S3 server has exited"
        try:
            socket.create_connection((host, server.port)).close()
            s3fs.S3FileSystem(**server.options, skip_instance_cache=True).mkdir(BUCKET)
        except OSError:
            return False
        return True

    try:
        until(has_bucket)
        yield server
    finally:
        process.kill()
        process.wait()
