"""The environment variables by which storage is reached. Ray's actors do not inherit those of the job.

A job's own actors `adopt` what it has captured, for all back ends. An S3 location also holds its keys, endpoint and
region, by `s3_options`: it keeps them when the environment changes, and in a process that has another's environment.
"""

import os
from collections.abc import Mapping
from typing import Any

import fsspec

_PREFIXES = "AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_"
_OTHERS = "http_proxy", "https_proxy", "no_proxy", "requests_ca_bundle", "ssl_cert_file"
# These lead to an agent of the very container, and Kubernetes gives each its own.
_LOCAL = "AWS_CONTAINER_"
_FILE_ENDINGS = "_FILE", "_CA_BUNDLE", "_CREDENTIALS"
# Each with the option of s3fs that stands for it.
_KEYS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_SESSION_TOKEN": "token"}
_IDENTITIES = "AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"


def capture() -> dict[str, str]:
    """Read this process's."""
    return {name: _with_absolute_path(name, value) for name, value in os.environ.items() if _is_passed_on(name)}


def adopt(variables: Mapping[str, str]) -> None:
    """Make the job's variables this process's. A file or a profile that this host lacks leaves it its own."""
    usable = {
        name: value for name, value in variables.items() if not name.endswith(_FILE_ENDINGS) or os.path.exists(value)
    }
    profile = usable.pop("AWS_PROFILE", None)
    if "AWS_WEB_IDENTITY_TOKEN_FILE" not in usable:
        usable.pop("AWS_ROLE_ARN", None)
    os.environ.update(usable)
    if profile:
        from botocore.session import Session  # slow to import

        if profile in Session().available_profiles:
            usable["AWS_PROFILE"] = profile
            os.environ["AWS_PROFILE"] = profile
    # The node's own keys would come before the job's identity, or be mixed with it.
    if usable.keys() & {*_IDENTITIES, *_KEYS}:
        for name in _KEYS.keys() - usable.keys():
            os.environ.pop(name, None)


def s3_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the user's options for s3fs with fsspec's configuration, and then with this process's variables."""
    options = {**fsspec.config.conf.get("s3", {}), **given}
    client = dict(options.get("client_kwargs") or {})
    env = os.environ
    has_identity = any(options.get(name) for name in ("key", "username", "anon", "profile", "session"))
    if not has_identity and "aws_access_key_id" not in client and env.get("AWS_ACCESS_KEY_ID"):
        options |= {option: env.get(name) for name, option in _KEYS.items()}
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    if endpoint and not options.get("endpoint_url") and "endpoint_url" not in client:
        options["endpoint_url"] = endpoint
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    if region and "region_name" not in (options.get("config_kwargs") or {}):
        options["client_kwargs"] = {"region_name": region, **client}
    return options


def _is_passed_on(name: str) -> bool:
    if name.startswith(_LOCAL):
        return False
    return name.startswith(_PREFIXES) or name.lower() in _OTHERS


def _with_absolute_path(name: str, value: str) -> str:
    if value and name.endswith(_FILE_ENDINGS):
        return os.path.abspath(os.path.expanduser(value))
    return value
