"""What an auditor sees of a call: no sensitive field, and no such field's value where it recurs.

The caller chooses the sensitive values, so they must not be a way to hide the rest of the call.
JSON is therefore redacted value by value and keeps its shape, and an argument that is not sensitive
is never hidden whole.
"""

import json
import string
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from toolcell.v1.call_pb2 import Call, Connection
from toolcell.v1.record_pb2 import HttpRequests, RequestBody
from toolcell_runtime.contracts.validation.redaction import (
    MIN_DISTINCT,
    REDACTED,
    redact,
    replace,
    replacer,
    spellings,
)


class Redactor:
    """Redacts one call. `sensitive` holds the JSON pointers to its result's sensitive values."""

    def __init__(
        self, request: RequestBody, call: Call | None = None, sensitive: Sequence[str] = ()
    ) -> None:
        self._request = request
        self._call = call or Call()
        self._sensitive = sensitive
        arguments = request.request.arguments_json.encode()
        self._secrets = spellings(arguments, request.sensitive)
        self._secrets |= spellings(self._call.result_json.encode(), sensitive)
        self._has_sensitive = bool(request.sensitive or sensitive)
        self.ordinary_arguments = redact(arguments, request.sensitive).decode()
        """The arguments with the sensitive fields replaced, and every other one as it was given."""

    def request(self) -> RequestBody:
        """Without its fingerprint, against which a short value could be guessed."""
        body = RequestBody(request=self._request.request, sensitive=self._request.sensitive)
        sought = {each for each in self._secrets if len(each) >= MIN_DISTINCT}
        body.request.arguments_json = _redact_json(self.ordinary_arguments, sought, _clean_argument)
        self._files(body.request.files)
        return body

    def call(self) -> Call:
        call = Call()
        call.CopyFrom(self._call)
        call.result_json = self._result(redact(call.result_json.encode(), self._sensitive).decode())
        call.error = replace(call.error, self._secrets)
        call.stdout, call.stderr = self._bytes(call.stdout), self._bytes(call.stderr)
        self._files(call.files)
        self._fields(call.links, "path", "target")
        for texts in (call.removed_paths, call.notes):
            texts[:] = map(replacer(self._secrets, "\n".join(texts)), list(texts))
        self._fields(call.violations, "path", "message")
        self.redact_connections(call.connections)
        return call

    def redact_connections(self, connections: Sequence[Connection]) -> None:
        self._fields(connections, "host", "reason")

    def _result(self, text: str) -> str:
        if not self._secrets:
            return text
        # What the arguments show anyway, such as an amount that the result repeats, stays.
        shown = set(_values(_parsed(self.request().request.arguments_json)))

        def clean(value: Any, hide: Callable[[str], str]) -> Any:
            if value in shown:
                return value
            if isinstance(value, str):
                return hide(value)
            return REDACTED if str(value).removesuffix(".0") in self._secrets else value

        return _redact_json(text, self._secrets, clean)

    def _bytes(self, data: bytes) -> bytes:
        text = replace(data.decode(errors="surrogateescape"), self._secrets)
        return text.encode(errors="surrogateescape")

    def _files(self, files: Sequence[Any]) -> None:
        for file in files:
            file.ClearField("content")
            if self._has_sensitive:
                file.ClearField("sha256")  # A file that is just the value could be guessed from it.
        self._fields(files, "path")

    def _fields(self, messages: Sequence[Any], *names: str) -> None:
        places = [(message, name) for message in messages for name in names]
        hide = replacer(self._secrets, "\n".join(getattr(*place) for place in places))
        for place in places:
            setattr(*place, hide(getattr(*place)))


def redact_requests(http: HttpRequests, secrets: Collection[str]) -> None:
    """Hides these spellings of sensitive values, however much of one a URL has percent-encoded."""
    if not secrets:
        return
    sought = {*secrets, *(each.replace(" ", "+") for each in secrets)}
    texts = (f"{each.method} {each.host} {each.path} {each.reason}" for each in http.requests)
    once = _decoded(text := "\n".join(texts))
    hide = replacer(sought, f"{text}\n{once}\n{_decoded(once)}")
    # One byte that is encoded twice takes five characters.
    longest = 5 * max(len(each.encode(errors="replace")) for each in secrets)
    for request in http.requests:
        path = hide(request.path)
        if request.path_cut:  # The cut may have split a value.
            path = path[:-longest]
        request.path = path
        for _ in range(2):
            if (path := hide(decoded := _decoded(path))) != decoded:
                request.path = quote(path, safe=string.punctuation)
        request.method, request.host = hide(request.method), hide(request.host)
        request.reason = hide(request.reason)


def _decoded(text: str) -> str:
    return unquote(text, errors="replace")


def _clean_argument(value: Any, hide: Callable[[str], str]) -> Any:
    if not isinstance(value, str):
        return value
    rest = (redacted := hide(value)).replace(REDACTED, "")
    return redacted if any(map(str.isalnum, rest)) else value


def _redact_json(
    text: str, secrets: Collection[str], clean: Callable[[Any, Callable[[str], str]], Any]
) -> str:
    """The JSON with `clean` applied to each string, number and key, except the fields' names."""
    if not secrets or not isinstance(fields := _parsed(text), dict):
        return replace(text, secrets) if text != f'"{REDACTED}"' else text
    hide = replacer(secrets, "\n".join(map(str, _values(fields))))

    def walk(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(walk, node))
        if not isinstance(node, dict):
            return node if node is None or isinstance(node, bool) else clean(node, hide)
        entries: dict[str, Any] = {}
        for position, (key, item) in enumerate(node.items(), 1):
            name = clean(key, hide)
            while name in entries:  # Keys that are redacted alike must not replace each other.
                name = f"{name} ({position})"
            entries[name] = walk(item)
        return entries

    result = {name: walk(value) for name, value in fields.items()}
    return text if result == fields else msgspec.json.encode(result).decode()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _values(node: Any) -> Iterator[Any]:
    """Every key and every value that is not a list or an object."""
    if isinstance(node, dict):
        yield from node
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from _values(item)
    else:
        yield node
