"""Ray Train names a place by a pyarrow file system and a path. We name one by a URL and storage options."""

from importlib.util import find_spec
from typing import Any

# The option that carries a file system which fsspec has no counterpart of here.
ARROW_OPTION = "arrow_filesystem"

_Translation = tuple[str, dict[str, Any] | None]  # the URL, and fsspec's options if it can take Arrow's place


def as_url(filesystem: Any, path: str) -> tuple[str, dict[str, Any]]:
    """Give the URL that people know the place by. fsspec serves it where it can, since Arrow has no atomic create."""
    kind = filesystem.type_name
    if kind == "local":
        return path, {}
    if kind == "subtree":
        return as_url(filesystem.base_fs, filesystem.base_path + path.lstrip("/"))
    if inner := getattr(getattr(filesystem, "handler", None), "fs", None):
        return inner.unstrip_protocol(path), dict(inner.storage_options)
    if kind not in _TRANSLATIONS:
        return f"arrow://{path}", {ARROW_OPTION: filesystem}
    url, options = _TRANSLATIONS[kind](filesystem.__reduce__()[1][0], path)
    if options is None:
        return url, {ARROW_OPTION: filesystem}
    return url, {name: value for name, value in options.items() if value not in (None, "", {})}


def arrow_path(url: str) -> str:
    """Give the path that `as_url` has made `url` of."""
    protocol, _, rest = url.partition("://")
    authority, slash, path = rest.partition("/")
    return {"hdfs": "", "abfs": authority.partition("@")[0]}.get(protocol, authority) + slash + path


def _endpoint(given: dict[str, Any]) -> str:
    endpoint = given["endpoint_override"]
    if "://" in endpoint or not endpoint:
        return endpoint
    return f"{given['scheme']}://{endpoint}"


def _s3(given: dict[str, Any], path: str) -> _Translation:
    client = {"region_name": given["region"], "verify": given["tls_ca_file_path"]}
    options = {"key": given["access_key"], "secret": given["secret_key"], "token": given["session_token"]}
    options |= {"anon": given["anonymous"] or None, "endpoint_url": _endpoint(given)}
    options["client_kwargs"] = {name: value for name, value in client.items() if value}
    if given["role_arn"]:
        return f"s3://{path}", None
    return f"s3://{path}", options


def _gcs(given: dict[str, Any], path: str) -> _Translation:
    url = f"gs://{path}"
    if not find_spec("gcsfs") or given["target_service_account"]:
        return url, None
    token = "anon" if given["anonymous"] else given["access_token"]
    return url, {"token": token, "project": given["project_id"], "endpoint_url": _endpoint(given)}


def _azure(given: dict[str, Any], path: str) -> _Translation:
    container, slash, rest = path.partition("/")
    options = {name: given[name] for name in ("account_key", "sas_token", "client_id", "client_secret", "tenant_id")}
    is_served = find_spec("adlfs") and given["blob_storage_authority"] == ".blob.core.windows.net"
    url = f"abfs://{container}@{given['account_name']}.dfs.core.windows.net{slash}{rest}"
    if not is_served:
        return url, None
    return url, options | {"anon": False}


def _hdfs(given: dict[str, Any], path: str) -> _Translation:
    port = ""
    if given["port"]:
        port = f":{given['port']}"
    return f"hdfs://{given['host'].removeprefix('hdfs://')}{port}{path}", None


_TRANSLATIONS = {"s3": _s3, "gcs": _gcs, "abfs": _azure, "hdfs": _hdfs}
