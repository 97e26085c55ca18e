"""Telling a URL's secrets from the rest. A `Location` does so as the URL enters, and shows and stores only the rest."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

HIDDEN = "***"
SECRET_NAME = re.compile(r"secret|passw|token|key|credential|auth|connection_string|sig(nature)?$", re.IGNORECASE)
# On the web a token often stands where the user's name would. Elsewhere that name may be a container's.
_WEB_USER = re.compile(r"(\bhttps?://)([^/?#\s]*)@", re.IGNORECASE)
_PASSWORD = re.compile(r"(://[^/:@]*):([^/]*)@")
_QUERY = re.compile(r"(://[^?\s]*\?)(\S*[^\s:,.'\")])")  # without the punctuation of a message
_WEB = re.compile(r"\bhttps?://", re.IGNORECASE)
# On the web, any other parameter may be a signature, whatever it is called.
_PLAIN_PARAMETERS = {"download", "dl", "raw", "ref", "revision", "versionid", "generation"}


def without_secrets(text: str) -> str:
    """Hide the secrets of each URL in `text`."""
    text = _PASSWORD.sub(r"\1@", _WEB_USER.sub(r"\1", text))
    is_web = bool(_WEB.search(text))
    return _QUERY.sub(lambda url: url[1] + "&".join(_shown(item, is_web) for item in url[2].split("&")), text)


def secrets_in(url: str) -> Iterator[str]:
    """Give what `without_secrets` hides, both as it is written and as a client would decode it."""
    found = [match[2] for match in _PASSWORD.finditer(url)]
    found += [part for match in _WEB_USER.finditer(url) for part in match[2].split(":")]
    parameters = (item for match in _QUERY.finditer(url) for item in match[2].split("&"))
    found += [item.split("=", 1)[-1] for item in parameters if _shown(item, bool(_WEB.search(url))) != item]
    yield from (form for secret in found for form in (secret, unquote(secret)))


def _shown(parameter: str, is_web: bool) -> str:
    name, equals, _ = parameter.partition("=")
    if is_web:
        is_secret = bool(parameter) and name.lower() not in _PLAIN_PARAMETERS
    else:  # where a question mark can be part of a file's name
        is_secret = bool(equals and SECRET_NAME.search(name))
    if not is_secret:
        return parameter
    if not equals:
        return HIDDEN
    return f"{name}={HIDDEN}"
