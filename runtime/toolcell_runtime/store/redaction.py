"""What an auditor sees of a call: no sensitive field, and no such field's value where it recurs."""

from collections.abc import Sequence
from typing import Any

import msgspec

from toolcell.v1.call_pb2 import Call, Connection
from toolcell.v1.record_pb2 import RequestBody
from toolcell_runtime.contracts.redaction import REDACTED, redact, scrub

# Texts are searched together, since each search parses the arguments again.
_BETWEEN = "\U000f0000"


class Redactor:
    def __init__(
        self, request: RequestBody, call: Call | None = None, sensitive: Sequence[str] = ()
    ) -> None:
        self._request = request
        self._call = call or Call()
        self._sensitive = sensitive
        self._source = request.request.arguments_json.encode()
        self._pointers = list(request.sensitive)
        if sensitive:
            self._source = b"[%s,%s]" % (self._source or b"{}", self._call.result_json.encode())
            self._pointers = [f"/0{p}" for p in self._pointers] + [f"/1{p}" for p in sensitive]

    def request(self) -> RequestBody:
        """Without its fingerprint, against which a short value could be guessed."""
        body = RequestBody(request=self._request.request, sensitive=self._request.sensitive)
        body.request.arguments_json = self._json(body.request.arguments_json, body.sensitive)
        self._files(body.request.files)
        return body

    def call(self) -> Call:
        call = Call()
        call.CopyFrom(self._call)
        call.result_json = self._json(call.result_json, self._sensitive)
        call.error = self._text(call.error)
        call.stdout, call.stderr = self._bytes(call.stdout), self._bytes(call.stderr)
        self._files(call.files)
        self._fields(call.violations, "path", "message")
        self.scrub_connections(call.connections)
        return call

    def scrub_connections(self, connections: Sequence[Connection]) -> None:
        self._fields(connections, "host", "reason")

    def _text(self, text: str) -> str:
        return scrub(text, self._source, self._pointers)

    def _bytes(self, data: bytes) -> bytes:
        return self._text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _json(self, text: str, pointers: Sequence[str]) -> str:
        if not self._pointers or not text:
            return text
        cleaned = self._text(redact(text.encode(), pointers).decode())
        try:
            msgspec.json.decode(cleaned, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            return f'"{REDACTED}"'  # The value recurred outside a string.
        return cleaned

    def _files(self, files: Sequence[Any]) -> None:
        for file in files:
            file.ClearField("content")
            if self._pointers:
                file.ClearField("sha256")  # A file that is just the value could be guessed from it.
        self._fields(files, "path")

    def _fields(self, messages: Sequence[Any], *names: str) -> None:
        if not self._pointers or not messages:
            return
        places = [(message, name) for message in messages for name in names]
        texts = self._text(_BETWEEN.join(getattr(*place) for place in places)).split(_BETWEEN)
        for index, place in enumerate(places):
            setattr(*place, texts[index] if len(texts) == len(places) else REDACTED)
