"""The sandbox's MCP client against scripted answers, with no server and no container."""

import http.client
import io
import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toolcell_tool import ToolError

from toolcell_images.guest.api.toolcell_mcp import handler
from toolcell_images.guest.api.toolcell_mcp.session import Session
from toolcell_images.guest.api.toolcell_mcp.streamable_http import (
    _events,
    _parameter_headers,
    _StreamPosition,
)


class Scripted:
    """A transport that answers each request with the next result, after any `other` messages."""

    def __init__(self, *results, other=()):
        self.sent, self._results, self._other = [], list(results), list(other)

    def send(self, message):
        self.sent.append(message)

    def receive(self, deadline):
        if self._other:
            return self._other.pop(0)
        asked = [each["id"] for each in self.sent if "method" in each and "id" in each]
        return {"id": asked[-1], "result": self._results.pop(0)} if self._results else None


def test_only_a_known_protocol_version_is_accepted():
    Session(known := Scripted({"protocolVersion": "2025-03-26"})).open(0, stateless=False)
    assert known.sent[-1]["method"] == "notifications/initialized"
    unknown = Scripted({"protocolVersion": "2031-01-01"}, {})
    with pytest.raises(ToolError, match="speaks protocol '2031-01-01'"):
        Session(unknown).open(0, stateless=False)
    assert [each["method"] for each in unknown.sent] == ["initialize", "server/discover"]


def test_a_result_of_an_unknown_type_does_not_pass_for_an_empty_one():
    session = Session(Scripted({"resultType": "complete"}, {"resultType": "task"}))
    assert session.call_tool("a", {}, {}, print) == {"resultType": "complete"}
    with pytest.raises(ToolError, match="unknown type 'task'"):
        session.call_tool("a", {}, {}, print)


@pytest.mark.parametrize(
    ("stateless", "cursor", "names"), [(True, "", "ab"), (False, "", "a"), (False, "same", "ab")]
)
def test_a_list_of_tools_ends_where_its_revision_says(stateless, cursor, names):
    pages = [{"tools": [{"name": name}], "nextCursor": cursor} for name in "abc"]
    session = Session(Scripted(*pages))
    session.stateless = stateless
    assert "".join(session.list_tools(0)) == names


def test_arguments_are_repeated_only_in_headers_with_valid_names():
    def headers(name, value):
        return dict(_parameter_headers({"properties": {"a": {"x-mcp-header": name}}}, {"a": value}))

    sent = [headers("A", value).get("Mcp-Param-A") for value in (42, 42.0, True, "1.0", " x", None)]
    assert sent == ["42", "42", "true", "1.0", "=?base64?IHg=?=", None]
    with pytest.raises(ToolError, match="not a header's name"):
        headers("A\r\nB", "x")


KEYS = st.sampled_from(
    [
        *("method", "id", "params", "error", "protocolVersion", "supportedVersions", "tools"),
        *("name", "nextCursor", "resultType", "inputRequests", "content", "resource", "text"),
        *("isError", "structuredContent", "progressToken"),
    ]
)
WORDS = st.sampled_from([None, True, 1, 3, "", "ping", "input_required", "2025-11-25"])
VALUES = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=4
)
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=4)


@given(st.lists(OBJECTS, min_size=1, max_size=2), st.lists(OBJECTS, max_size=2), st.booleans())
def test_any_answer_gives_a_result_or_an_error_for_the_model(results, other, stateless):
    def session():
        return Session(Scripted(*results, other=other))

    with suppress(ToolError):
        session().open(0, stateless=stateless)
    with suppress(ToolError):
        assert all(isinstance(name, str) for name in session().list_tools(0))
    server = SimpleNamespace(call=lambda *given: session().call_tool(*given, {}, dict))
    with suppress(ToolError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(handler, "_server", lambda: server)
        assert all(isinstance(block, dict) for block in handler.call({})["content"])


def events_in(body, chunk_bytes):
    """Reads the body as a chunked response, and returns its events and the last event's id."""
    chunks = [body[at : at + chunk_bytes] for at in range(0, len(body), chunk_bytes)]
    wire = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    wire += b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(wire)))
    response.begin()
    return list(_events(response, position := _StreamPosition())), position.event_id


@given(st.lists(st.text(), min_size=1), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 40))
def test_message_events_are_read_whatever_the_line_ending_and_the_chunks(texts, end, chunk_bytes):
    stream = "\ufeff"
    for number, text in enumerate(texts):
        stream += f"data: [\n: comment\nid: {number}\ndata:{json.dumps(text, ensure_ascii=False)}]"
        stream += "\n\nevent: ping\ndata: ping\n\n"
    stream += "id: unfinished\ndata: 1\n"
    events, last_id = events_in(stream.replace("\n", end).encode(), chunk_bytes)
    assert (list(map(json.loads, events)), last_id) == ([[each] for each in texts], str(number))


PIECES = st.sampled_from([b"data:", b"id:", b"retry:", b"event:", b"\n", b"\r", b" " * 12, b"1"])


@given(st.lists(PIECES | st.binary(max_size=3)), st.integers(1, 40))
def test_any_stream_gives_events_and_an_id_that_can_be_sent_back(pieces, chunk_bytes):
    events, last_id = events_in(b"".join(pieces), chunk_bytes)
    assert all(events)
    assert not set(last_id.encode("latin-1")) & set(b"\r\n\0")
