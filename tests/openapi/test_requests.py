"""From a document and a call's arguments to the bytes of a request, and back from a response."""

import base64
import email
import email.policy
import json
from http.client import HTTPMessage
from pathlib import Path
from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toolcell_tool import ToolError

from tests.openapi.documents import (
    BINARY,
    STRING,
    api_of,
    content,
    handler_module,
    only_operation,
    parameter,
    record,
)

build_request = handler_module("building").build_request
responses = handler_module("responses")
Response = handler_module("exchange").Response

LIST, OBJECT = ["a", "b,c"], {"R": 1, "G": True}
ALL_BYTES = bytes(range(256))
ENCODED = base64.b64encode(ALL_BYTES).decode()


def request(arguments, path="/x", top=None, **operation):
    recipe = only_operation({path: {"post": operation}}, **top or {}).recipe
    return build_request(json.loads(json.dumps(recipe)), arguments, "/v1")


def parts_of(sent):
    head = f"Content-Type: {sent.headers['Content-Type']}\r\n\r\n".encode()
    return [
        (
            part.get_param("name", header="content-disposition"),
            part.get_filename(),
            part["Content-Type"],
            part.get_payload(decode=True),
        )
        for part in email.message_from_bytes(
            head + sent.body, policy=email.policy.HTTP
        ).iter_parts()
    ]


@pytest.mark.parametrize(
    ("place", "style", "explode", "value", "expected"),
    [
        ("query", None, None, LIST, "?c=a&c=b%2Cc"),
        ("query", None, None, OBJECT, "?R=1&G=true"),
        ("query", None, None, "", "?c="),
        ("query", None, None, False, "?c=false"),
        ("query", None, None, 2.0, "?c=2"),
        ("query", None, None, 2**63 - 1, "?c=9223372036854775807"),
        ("query", None, None, None, ""),
        ("query", "form", False, LIST, "?c=a,b%2Cc"),
        ("query", "form", False, OBJECT, "?c=R,1,G,true"),
        ("query", "spaceDelimited", None, LIST, "?c=a%20b%2Cc"),
        ("query", "pipeDelimited", None, LIST, "?c=a%7Cb%2Cc"),
        ("query", "deepObject", True, {"a": {"b": [1]}}, "?c%5Ba%5D%5Bb%5D%5B0%5D=1"),
        ("path", None, None, LIST, "/a,b%2Cc"),
        ("path", None, None, 0, "/0"),
        ("path", "simple", True, OBJECT, "/R=1,G=true"),
        ("path", "label", False, LIST, "/.a,b%2Cc"),
        ("path", "label", True, LIST, "/.a.b%2Cc"),
    ],
)
def test_parameter_styles(place, style, explode, value, expected):
    declared = [parameter("c", place, {}, style=style, explode=explode)]
    path = "/x/{c}" if place == "path" else "/x"
    assert request({"c": value}, path, parameters=declared).target == f"/v1/x{expected}"


@pytest.mark.parametrize(
    ("written", "expected"),
    [(None, "c=a,b"), ("multi", "c=a&c=b"), ("tsv", "c=a%09b"), ("pipes", "c=a%7Cb")],
)
def test_swaggers_collection_formats(written, expected):
    declared = [{"name": "c", "in": "query", "type": "array", "collectionFormat": written}]
    sent = request({"c": ["a", "b"]}, top={"swagger": "2.0"}, parameters=declared)
    assert sent.target == f"/v1/x?{expected}"


def test_headers_cookies_json_parameters_and_a_fixed_query():
    declared = [
        parameter("X-Ids", "header", {}),
        parameter("theme", "cookie"),
        {"name": "q", "in": "query"} | content("application/json", {}),
    ]
    arguments = {"X-Ids": [1, 2], "theme": "a; admin=1", "q": {"a": [1]}}
    sent = request(arguments, "/x?beta=true", parameters=declared)
    assert unquote(sent.target) == '/v1/x?beta=true&q={"a":[1]}'
    assert (sent.headers["X-Ids"], sent.headers["Cookie"]) == ("1,2", "theme=a%3B%20admin%3D1")


EVERYWHERE = only_operation(
    {"/a/{p}/b": {"get": {"parameters": [parameter("q", "query"), parameter("h", "header")]}}}
).recipe
HOSTILE = st.text(st.sampled_from("/\\.%2eF?#&=; \r\n:é{}a"), max_size=6)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(HOSTILE, HOSTILE, HOSTILE)
def test_an_argument_arrives_whole_in_its_own_place_or_is_refused(p, q, h):
    try:
        sent = build_request(EVERYWHERE, {"p": p, "q": q, "h": h}, "")
    except ToolError:
        assert not p or set(p) & set("./\\ ") or set(h) & set("\r\n")
        return
    path, query = sent.target.split("?")
    assert [unquote(each) for each in path.split("/")] == ["", "a", p, "b"]
    assert ".." not in p.split("/")
    assert parse_qsl(query, keep_blank_values=True) == [("q", q)]
    assert sent.headers["h"].encode("latin-1").decode() == h
    assert not set(h) & set("\r\n")


def test_an_argument_cannot_make_the_path_of_an_operation_that_was_not_imported():
    paths = {"/keys/{id}": {"get": {"operationId": "one"}}, "/keys/@all": {"get": {}}}
    [operation] = api_of(paths, only=["one"]).operations
    assert build_request(operation.recipe, {"id": "al"}, "").target == "/keys/al"
    with pytest.raises(ToolError, match="another operation, /keys/@all"):
        build_request(operation.recipe, {"id": "@all"}, "")


def test_an_objects_key_cannot_stand_for_another_parameter():
    declared = [parameter("filter", "query", {}), parameter("owner", "query")]
    assert request({"filter": {"size": 1}}, parameters=declared).target == "/v1/x?size=1"
    with pytest.raises(ToolError, match="the key owner"):
        request({"filter": {"owner": "root"}}, parameters=declared)


@pytest.mark.parametrize(
    ("media_type", "schema", "value", "expected"),
    [
        ("application/merge-patch+json", {}, {"a": None, "é": 1}, '{"a":null,"é":1}'.encode()),
        ("application/json", {}, None, b"null"),
        ("text/plain; charset=latin-1", STRING, "é", b"\xe9"),
        ("application/xml", record(a=STRING), "<a/>", b"<a/>"),
        ("application/octet-stream", BINARY, ENCODED, ALL_BYTES),
        ("image/svg", {}, {"text": "é"}, "é".encode()),
        (
            "application/x-www-form-urlencoded",
            {},
            {"to": "+1 2", "tag": ["a", "b"], "no": None, "on": True},
            b"to=%2B1%202&tag=a&tag=b&on=true",
        ),
    ],
)
def test_bodies(media_type, schema, value, expected):
    sent = request({"body": value}, requestBody=content(media_type, schema))
    assert (sent.headers["Content-Type"], sent.body) == (media_type, expected)
    assert request({}, requestBody=content(media_type, schema)).body is None


def test_a_form_field_follows_its_encoding():
    encoding = {"meta": {"style": "deepObject", "explode": True}}
    body = content("application/x-www-form-urlencoded", {}, encoding=encoding)
    assert request({"body": {"meta": {"a": 1}}}, requestBody=body).body == b"meta%5Ba%5D=1"


@pytest.mark.parametrize(
    ("encoding", "value", "expected"),
    [
        ({"contentType": "application/json"}, {"a": 1}, [("meta", '{"a":1}')]),
        ({"contentType": "application/json"}, [1, 2], [("meta", "[1,2]")]),
        ({"headers": {}}, {"a": 1}, [("meta", '{"a":1}')]),
        ({"contentType": "application/json", "explode": True}, {"a": 1}, [("a", "1")]),
    ],
)
def test_a_form_field_with_no_style_keeps_its_name(encoding, value, expected):
    body = content("application/x-www-form-urlencoded", {}, encoding={"meta": encoding})
    sent = request({"body": {"meta": value}}, requestBody=body)
    assert parse_qsl(sent.body.decode()) == expected


def test_a_part_with_no_style_has_its_documented_media_type():
    encoding = {"note": {"contentType": "application/xml"}, "meta": {"headers": {}}}
    body = content("multipart/form-data", {}, encoding=encoding)
    assert parts_of(request({"body": {"note": "<a/>", "meta": {"a": 1}}}, requestBody=body)) == [
        ("note", None, "application/xml", b"<a/>"),
        ("meta", None, "application/json", b'{"a":1}'),
    ]


def test_a_multipart_form_carries_files_given_in_each_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cat.png").write_bytes(ALL_BYTES)
    schema = record(files={"type": "array", "items": BINARY}, meta={}, n={"type": "integer"})
    files = [ENCODED, {"path": "cat.png"}, {"text": "hi", "filename": 'a"\r\nX: 1.txt'}]
    body = (
        content("application/json", {})["content"]
        | content("multipart/form-data", schema)["content"]
    )
    sent = request(
        {"body": {"files": files, "meta": {"a": 1}, "n": 3}}, requestBody={"content": body}
    )
    assert parts_of(sent) == [
        ("files", "files", "application/octet-stream", ALL_BYTES),
        ("files", "cat.png", "image/png", ALL_BYTES),
        ("files", "a%22%0D%0AX: 1.txt", "text/plain", b"hi"),
        ("meta", None, "application/json", b'{"a":1}'),
        ("n", None, None, b"3"),
    ]
    assert request({"body": {"n": 3}}, requestBody={"content": body}).body == b'{"n":3}'


def test_swaggers_form_parameters_are_the_body():
    text = {"name": "note", "in": "formData", "type": "string"}
    file = {"name": "scan", "in": "formData", "type": "file"}
    top = {"swagger": "2.0"}
    assert request({"body": {"note": "a b"}}, top=top, parameters=[text]).body == b"note=a%20b"
    sent = request({"body": {"note": "a b", "scan": ENCODED}}, top=top, parameters=[text, file])
    assert [part[3] for part in parts_of(sent)] == [b"a b", ALL_BYTES]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("plain words!", "not base64"),
        ({"text": "a", "base64": "YQ=="}, "exactly one"),
        ({"path": "../outside"}, "sent with this call"),
        ({"text": "a", "content_type": "a/b\r\nX: 1"}, "not a media type"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(file, cause, tmp_path, monkeypatch):
    (tmp_path / "outside").touch()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with pytest.raises(ToolError, match=cause):
        request({"body": file}, requestBody=content("application/pdf", {}))


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ('[{"id": 1, "kids": [{"id": null}], "new": [null]}]', True),
        ('[{"id": "1"}]', False),
        ('[{"id": true}]', False),
        ('[{"kids": [null]}]', False),
        ('[{"new": NaN}]', False),
        ('{"id": 1}', False),
        ("[{", False),
    ],
)
def test_a_response_that_strays_from_the_document_comes_back_as_text(text, fits):
    headers = HTTPMessage()
    headers["Content-Type"] = "application/json"
    response = Response(200, headers, text.encode(), text, False)
    shapes = {"Pet": {"id": "integer", "kids": ["#Pet"]}}
    result = responses.to_result(response, {"headers": [], "shape": ["#Pet"]}, shapes)
    expected = {"body": json.loads(text)} if fits else {"text": text}
    assert result == {"status": 200, "headers": {"content-type": "application/json"}} | expected
