"""Finds what may be a key in the settings and URLs that people give to `toolcell add`. No I/O."""

import re
from collections.abc import Callable, Collection
from urllib.parse import parse_qsl, unquote

from toolcell_runtime.egress.config import MIN_SECRET_CHARACTERS

KeepSecret = Callable[[str, str], str]
"""Takes a label and a value, keeps the value as a secret, and returns the secret's name."""

SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|credentials?)s?$"
    r"|(^|[_-])(pass|pwd|pat|auth|authorization|cookie|dsn|headers|secret)($|[_-](?!(ur[li]|mode|type)))",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/\s]*:[^/\s]*@"  # a URL with a password
    r"|(key|token|secret|password|pwd)\"?\s*[=:]\s*\S{4}|bearer\s+\S{8}"
    r"|(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}",  # a long random word
    re.IGNORECASE,
)
_NOT_A_SECRET = re.compile(r"true|false|yes|no|none|\d{1,3}|", re.IGNORECASE)
# A few short lower-case words, an API's version, or a date.
_PLAIN_SEGMENT = re.compile(
    r"(?!.{20})@?[a-z]{1,12}([._-][a-z]{1,12})*|v\d(alpha|beta)\d?|\d{4}-\d\d-\d\d"
)


def looks_secret(name: str, value: str) -> bool:
    if _NOT_A_SECRET.fullmatch(value) or (value.isdigit() and name.lower().endswith("tokens")):
        return False
    return bool(SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def split_after_keys(path: str, keep: KeepSecret, public: Collection[str] = ()) -> tuple[str, str]:
    """Returns the path up to its last key, with "{name}" for each key, and the rest of it.

    The segments in `public` are known to be no keys.
    """
    base_path = rest = previous = ""
    for segment in path.split("/")[1:]:
        value = unquote(segment)
        is_suspect = SECRET_NAME.search(previous) or not _PLAIN_SEGMENT.fullmatch(value)
        if is_suspect and len(value) >= MIN_SECRET_CHARACTERS and segment not in public:
            base_path += f"{rest}/{{{keep('path', value)}}}"
            rest = ""
        else:
            rest += f"/{segment}"
        previous = value
    return base_path, rest


def query_without_keys(query: str, keep: KeepSecret) -> dict[str, str]:
    """The query's parameters, with "{name}" for each key."""

    def is_key(name: str, value: str) -> bool:
        # A UUID, or hex or Base64 in short groups, under a name such as "appid" or "code".
        is_random = re.fullmatch(r"(?=.*\d)[\w+/= -]{20,}", value) and "version" not in name.lower()
        return bool(is_random) or looks_secret(name, value)

    return {
        name: f"{{{keep(name, value)}}}" if is_key(name, value) else value
        for name, value in parse_qsl(query, keep_blank_values=True)
    }
