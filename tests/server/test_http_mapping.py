"""The routes, the JSON form of messages, and the OpenAPI document. No server runs."""

import base64
import json
from contextlib import suppress

import jsonschema
import msgspec
import pytest
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.v1 import call_pb2, runtime_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.policy.config import Server
from toolcell_runtime.server.http import mapping, openapi
from toolcell_runtime.server.http.requests import body_fields, query_fields
from toolcell_runtime.server.http.responses import EventEncoder
from toolcell_runtime.server.http.routes import EVENTS, ROUTES, Body, find_route

SEEDED = settings(max_examples=150, derandomize=True, deadline=None)
Reply = runtime_pb2.ExecuteStreamResponse


def route_at(path, verb="POST", accept=""):
    return find_route(verb, path, accept)[0]


def data_of(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]


def test_every_rpc_has_a_route():
    rpcs = runtime_pb2.DESCRIPTOR.services_by_name["ToolRuntime"].methods_by_name
    assert {route.rpc for route in ROUTES} == set(rpcs), "add it to server/http/routes.py"


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.rpc)
def test_a_route_fits_its_rpc(route):
    assert route.method.server_streaming == (route.produces == EVENTS)
    if route.method.client_streaming:
        _, chunk, last = route.method.input_type.fields
        assert (chunk.message_type.name, last.type) == ("FileChunk", last.TYPE_BOOL)
    if route.reply:
        assert len(route.method.output_type.fields) == 1, "the other fields would be lost"
    reached = {*route.pattern.groupindex, *route.query_fields}
    if route.body is Body.NOTHING:
        assert reached == set(route.request_type.fields_by_name)


@pytest.mark.parametrize(
    ("accept", "rpc"),
    [
        ("", "Execute"),
        ("*/*", "Execute"),
        ("application/json, text/event-stream", "Execute"),
        ("text/event-stream;q=0", "Execute"),
        ("Text/Event-Stream, */*", "ExecuteStream"),
        ("application/json; q=0.5, text/event-stream", "ExecuteStream"),
    ],
)
def test_the_accept_header_chooses_streaming(accept, rpc):
    assert route_at("/v1/tools/a", accept=accept).rpc == rpc


def test_arguments_and_results_keep_their_spelling():
    text = '{"n": 9007199254740993, "x": 1.10}'
    fields = body_fields(route_at("/v1/calls"), f'{{"arguments": {text}, "request_id": null}}')
    assert fields == {"arguments_json": text}
    assert text.encode() in msgspec.json.encode(mapping.to_json(call_pb2.Call(result_json=text)))


_NAMES = st.sampled_from(
    [*runtime_pb2.ExecuteRequest.DESCRIPTOR.fields_by_name, "arguments", "path"]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner, max_size=2),
    max_leaves=4,
)


@SEEDED
@given(st.dictionaries(_NAMES, _VALUES, max_size=2), _NAMES, st.text("0189%aef+-.=&"))
def test_any_body_or_query_is_a_request_or_a_clear_error(body, name, value):
    with suppress(RequestError):
        sent = runtime_pb2.ExecuteRequest(**body_fields(route_at("/v1/calls"), json.dumps(body)))
        assert sent.tool == (body.get("tool") or "")
    with suppress(RequestError):
        fields = query_fields(route_at("/v1/tools/a"), f"{name}={value}")
        assert list(fields) == [name]
        runtime_pb2.ExecuteRequest(**fields)


def test_a_deeply_nested_body_is_a_clear_error():
    with pytest.raises(RequestError):
        body_fields(route_at("/v1/calls"), '{"arguments":' + "[" * 100_000)


@SEEDED
@given(st.lists(st.binary() | st.text().map(str.encode)).map(b"".join), st.integers(1, 5))
def test_streamed_output_is_the_same_wherever_it_is_split(output, size):
    replies = [Reply(stdout=output[at : at + size]) for at in range(0, len(output), size)]
    replies.append(Reply(call=call_pb2.Call(result_json='{\n"a": 1}')))
    *pieces, call = data_of(b"".join(map(EventEncoder().encode, replies)))
    assert call["result"] == {"a": 1}
    assert "".join(piece["stdout"] for piece in pieces) == output.decode(errors="replace")
    exact = [base64.b64decode(p.get("stdout_base64", "")) or p["stdout"].encode() for p in pieces]
    assert b"".join(exact) == output


def test_lines_of_output_and_files_stay_under_64_kib():
    worst = b"\xff" + b"\x01" * 200_000
    for reply in (Reply(stdout=worst), Reply(file={"path": "\x01" * 1024, "data": worst})):
        assert max(map(len, EventEncoder().encode(reply).splitlines())) < 65_536


def test_the_document_describes_every_answer_and_resolves_a_tools_references():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    schema = json.dumps({"$ref": "#/$defs/Node", "$defs": {"Node": node}})
    tool = runtime_pb2.Tool(name="tree", input_schema_json=schema, output_schema_json="{}")
    document = json.loads(msgspec.json.encode(openapi.document([tool])))

    def validator(part):
        schema = part["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(document | schema)

    arguments = validator(document["paths"]["/v1/tools/tree"]["post"]["requestBody"])
    assert arguments.is_valid({"next": {"next": {}}})
    assert not arguments.is_valid({"next": {"next": 1}})
    for route in (route for route in ROUTES if route.produces != EVENTS):
        answer = msgspec.json.encode(mapping.to_json(GetMessageClass(route.answer_type)()))
        operation = document["paths"][route.path][route.verb.lower()]
        validator(operation["responses"]["200"]).validate(json.loads(answer))
    names = [each["operationId"] for path in document["paths"].values() for each in path.values()]
    assert len(set(names)) == len(names)
    assert "tree" not in str(list(openapi.document([])["components"]["schemas"]))


def test_http_needs_tls_beyond_loopback_and_a_port_of_its_own():
    assert Server(http="[::1]:8080", listen="[::1]:7443").http == "[::1]:8080"
    with pytest.raises(ValueError, match="in the clear"):
        Server(http="0.0.0.0:8080")
    with pytest.raises(ValueError, match="a port of their own"):
        Server(http="127.0.0.1:8080", listen="127.0.0.1:8080")
