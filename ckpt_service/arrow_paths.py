"""Ray Train names a place by a pyarrow file system and a path. We name one by a URL and storage options."""

from typing import Any

# The option that carries a file system which fsspec has no counterpart of.
ARROW_OPTION = "arrow_filesystem"


def as_url(filesystem: Any, path: str) -> tuple[str, dict[str, Any]]:
    kind = filesystem.type_name
    if kind == "local":
        return path, {}
    if kind == "subtree":
        return as_url(filesystem.base_fs, filesystem.base_path + path.lstrip("/"))
    if inner := getattr(getattr(filesystem, "handler", None), "fs", None):
        return inner.unstrip_protocol(path), dict(inner.storage_options)
    if kind == "s3" and not (given := filesystem.__reduce__()[1][0])["role_arn"]:
        endpoint = given["endpoint_override"]
        options = {
            "key": given["access_key"],
            "secret": given["secret_key"],
            "token": given["session_token"],
            "anon": given["anonymous"],
            "endpoint_url": endpoint if "://" in endpoint or not endpoint else f"{given['scheme']}://{endpoint}",
            "client_kwargs": {
                name: value
                for name, value in (("region_name", given["region"]), ("verify", given["tls_ca_file_path"]))
                if value
            },
        }
        return f"s3://{path}", {name: value for name, value in options.items() if value}
    return f"arrow://{path}", {ARROW_OPTION: filesystem}
