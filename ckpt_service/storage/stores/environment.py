"""The environment variables by which storage is reached. Ray's actors do not inherit those of the job."""

import os
from collections.abc import Mapping

_PREFIXES = "AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_"
_OTHERS = "http_proxy", "https_proxy", "no_proxy", "requests_ca_bundle", "ssl_cert_file"
# These lead to an agent of the very container, and Kubernetes gives each its own.
_LOCAL = "AWS_CONTAINER_"
_FILE_ENDINGS = "_FILE", "_CA_BUNDLE", "_CREDENTIALS"
_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
_IDENTITIES = "AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"


def capture() -> dict[str, str]:
    """Read this process's."""
    return {
        name: os.path.abspath(os.path.expanduser(value)) if value and name.endswith(_FILE_ENDINGS) else value
        for name, value in os.environ.items()
        if (name.startswith(_PREFIXES) and not name.startswith(_LOCAL)) or name.lower() in _OTHERS
    }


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
    for name in _KEYS if usable.keys() & {*_IDENTITIES, *_KEYS} else ():
        if name not in usable:
            os.environ.pop(name, None)
