"""Reading documents: their formats, references, names and mistakes."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.egress.servers import http_server, reply
from tests.openapi.documents import STRING, api_of, content, only_operation, parameter, record
from toolcell_cli.openapi.credentials import Login, declared_schemes
from toolcell_cli.openapi.document import Document
from toolcell_cli.openapi.operations import read_api
from toolcell_cli.openapi.parsing import parse
from toolcell_runtime.core.errors import SetupError

PETS = Path(__file__).with_name("pets.yaml").read_bytes()


def posting(ref):
    return {"post": {"requestBody": content("application/json", {"$ref": ref})}}


def read_file(path, paths):
    path.write_text(json.dumps({"openapi": "3.0.0", "paths": paths}))
    return read_api(Document.read(str(path)), "t")


def test_yaml_is_read_by_version_1_2():
    text = b"a: &a {200: [no, on, 010, 1e3, 12:30, 2024-01-01, =, ~, true]}\nb: {<<: *a, c: <<}"
    values = {"200": ["no", "on", 10, 1000.0, "12:30", "2024-01-01", "=", None, True]}
    assert parse(text, "f") == {"a": values, "b": values | {"c": "<<"}}


def test_json_and_a_windows_editors_copy_give_the_same_document():
    clean = parse(PETS, "f")
    for data in (PETS, json.dumps(clean, indent="\t").encode()):
        assert parse(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), "f") == clean


def test_half_of_a_character_is_replaced():
    assert parse(rb'["\ud83d", "\ud83d\ude00"]', "f") == ["?", "😀"]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases written out"),
        ("a: &a [*a]", "not valid YAML"),
        ("- " * 100_000, "nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("a: 1\na: 2", "'a' twice"),
        ('{"a": 1,\n}', "not valid JSON: .* line 2"),
        ("a:\n\tb: 1", "not valid YAML: .* line 2"),
        ("<html></html>", "no OpenAPI document"),
        ("", "no OpenAPI document"),
        ("swagger: '1.2'", "version 1.2"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_document_is_refused_with_its_cause(text, cause):
    with pytest.raises(SetupError, match=cause):
        Document(parse(text.encode(), "f"), "f")


def test_refs_are_followed_through_the_files_in_the_folder(tmp_path):
    (tmp_path / "my parts").mkdir()
    (tmp_path / "my parts/path.json").write_text(json.dumps(posting("pet.yaml")))
    (tmp_path / "my parts/pet.yaml").write_text("properties: {a: {$ref: '../n.yaml#/a~1b'}}")
    (tmp_path / "n.yaml").write_text("a/b: {type: string}")
    api = read_file(tmp_path / "api.json", {"/pets": {"$ref": "my%20parts/path.json"}})
    assert api.operations[0].arguments["properties"]["body"]["$ref"] == "#/$defs/pet"
    assert api.definitions == {
        "pet": {"properties": {"a": {"$ref": "#/$defs/a_1b"}}},
        "a_1b": STRING,
    }


def test_a_ref_never_leaves_the_folder_or_fetches(tmp_path):
    folder = tmp_path / "docs"
    folder.mkdir()
    for path in (tmp_path / "out.json", folder / "in.json", folder / ".hidden.json"):
        path.write_text(json.dumps(STRING))
    (folder / "link.json").symlink_to(tmp_path / "out.json")
    outside = tmp_path / "out.json"
    with http_server() as server:
        refs = ["../out.json", "%2e%2e/out.json", "link.json", str(outside), outside.as_uri()]
        refs += [".hidden.json", f"{server.url}/a.json", f"//{server.host}/a.json"]
        paths = {f"/{n}": posting(ref) for n, ref in enumerate(refs)} | {"/ok": posting("in.json")}
        api = read_file(folder / "api.json", paths)
        assert not server.requests
        assert [each.tool for each in api.operations] == ["t_post_ok"]
        assert all(ref in reason for ref, reason in zip(refs, api.skipped.values(), strict=True))

        server.routes["/api.json"] = reply({"openapi": "3.0.0", "paths": paths})
        assert not read_api(Document.read(f"{server.url}/api.json"), "t").operations
        assert len(server.requests) == 1


def test_each_operation_that_cannot_be_imported_is_named_with_its_reason():
    schemas = {"Loop": {"$ref": "#/s/Loop"}, "Holder": record(a={"$ref": "#/s/Gone"})}
    required_body = content("application/json", {}) | {"required": True}
    paths = {
        "/ok": {"get": {}},
        "/loop": posting("#/s/Loop"),
        "/first": posting("#/s/Holder"),
        "/second": posting("#/s/Holder"),
        "/a/../b": {"get": {}},
        "/search": {"get": {"requestBody": required_body}},
        "/m/{m}": {"get": {"parameters": [parameter("m", "path", style="matrix")]}},
        "/part": {"get": {"parameters": [parameter("Range", "header", required=True)]}},
        "/up": {"get": {"servers": [{"url": "https://uploads.example.com"}]}},
    }
    api = api_of(paths, s=schemas, servers=[{"url": "https://api.example.com"}])
    assert [each.tool for each in api.operations] == ["t_get_ok"]
    causes = ["circle", "Gone", "Gone", "dot segment", "body", "matrix", "Range", "another server"]
    assert all(cause in reason for cause, reason in zip(causes, api.skipped.values(), strict=True))


def test_tools_get_distinct_names_in_snake_case():
    ids = ["listHTTPHooks", "repos/get-by-ID", "gétIDs", "chat.postMessage", "a" * 99, "x", "X", ""]
    paths = {f"/p{n}": {"get": {"operationId": each}} for n, each in enumerate(ids)}
    names = [each.tool for each in api_of(paths).operations]
    assert names[:4] == [
        "t_list_http_hooks",
        "t_repos_get_by_id",
        "t_get_ids",
        "t_chat_post_message",
    ]
    assert (len(names[4]), len(set(names)), names[-1]) == (64, len(ids), "t_get_p7")
    chosen = api_of(paths, only=["X", "t_get_p7", "get_ids"]).operations
    assert [each.rule for each in chosen] == ["GET /p2", "GET /p6", "GET /p7"]
    with pytest.raises(SetupError, match="Did you mean gétIDs"):
        api_of(paths, only=["gétIDz"])


def test_arguments_get_distinct_names_that_models_accept_and_leave_out_credentials():
    names = ["id", "body", "tags[]", "Date<", "Date>", "Key"]
    declared = [parameter(name, "query", required=True) for name in names]
    declared += [parameter(name, "header") for name in ("Authorization", "X-Original-URL", "X-Id")]
    paths = {"/a/{id}": {"get": {"parameters": declared}}}
    operation = only_operation(paths, supplied={("query", "key")})
    expected = ["id", "id_query", "body_query", "tags", "Date_lt", "Date_gt", "X-Id"]
    assert list(operation.arguments["properties"]) == expected


@pytest.mark.parametrize(
    ("scheme", "user", "expected"),
    [
        ({"type": "http", "scheme": "Bearer"}, None, {"headers": {"Authorization": "Bearer {s}"}}),
        ({"type": "oauth2"}, None, {"headers": {"Authorization": "Bearer {s}"}}),
        ({"type": "apiKey", "in": "header", "name": "X-Key"}, None, {"headers": {"X-Key": "{s}"}}),
        ({"type": "apiKey", "in": "query", "name": "key"}, None, {"query": {"key": "{s}"}}),
        ({"type": "apiKey", "in": "cookie", "name": "a"}, None, {"headers": {"Cookie": "a={s}"}}),
        (
            {"type": "http", "scheme": "basic"},
            "u",
            {"basic_auth": {"user": "u", "password": "{s}"}},
        ),
        ({"type": "basic"}, None, {"basic_auth": {"user": "{s}", "password": ""}}),
        (
            {"type": "apiKey", "in": "header", "name": "Authorization"}
            | {"description": "Prefix the key with `Key`."},
            None,
            {"headers": {"Authorization": "Key {s}"}},
        ),
    ],
)
def test_the_secret_is_sent_as_the_document_says(scheme, user, expected):
    document = Document({"openapi": "3.0.0", "components": {"securitySchemes": {"a": scheme}}}, "f")
    assert Login(user=user).settings(document, "s") == expected
    assert Login(scheme="header:A", prefix="Bot").settings(document, "s") == {
        "headers": {"A": "Bot {s}"}
    }


def test_a_secret_is_not_sent_by_a_guess():
    with pytest.raises(SetupError, match="--auth"):
        Login().settings(Document({"openapi": "3.0.0"}, "f"), "s")


def test_a_response_with_very_large_types_is_plain_json():
    chain = {str(n): record(next={"$ref": f"#/s/{n + 1}"}) for n in range(2000)} | {"2000": STRING}
    paths = {
        f"/{n}": {"get": {"responses": {"200": content("application/json", {"$ref": f"#/s/{n}"})}}}
        for n in (0, 1995)
    }
    bodies = [each.result["properties"]["body"] for each in api_of(paths, s=chain).operations]
    assert ["$ref" in each for each in bodies] == [False, True]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"minLength": 1.0, "maximum": "2.5"}, {"minLength": 1, "maximum": 2.5}),
        ({"required": True, "minimum": "low", "x-note": 1}, {}),
        (STRING | {"enum": [1, True, "a"]}, STRING | {"enum": ["1", "true", "a"]}),
        ({"type": "array", "enum": ["a"]}, {"type": "array", "items": {"enum": ["a"]}}),
    ],
)
def test_common_mistakes_in_schemas_are_read_as_they_were_meant(written, meant):
    api = api_of({"/a": posting("#/s/A")}, s={"A": written})
    assert json.dumps(api.definitions["A"], sort_keys=True) == json.dumps(meant, sort_keys=True)


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


PARSED = parse(PETS, "f")
KEYS = st.sampled_from(
    ["$ref", "allOf", "oneOf", "items", "type", "content", "schema", "in", "name"]
)
WORDS = ["#", "#/paths", "#/components/schemas/Pet", "#/servers/x", "//[", "\0", "body"]
JUNK = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "array", "formData", *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 999), JUNK), min_size=1, max_size=4), st.booleans())
def test_fuzzed_structure_is_read_or_refused(changes, as_swagger):
    values = copy.deepcopy(PARSED) | ({"openapi": "2.0"} if as_swagger else {})
    for position, junk in changes:
        places = list(places_in(values))
        holder, key = places[position % len(places)]
        holder[key] = copy.deepcopy(junk)
    try:
        document = Document(values, "f", Path(__file__))
    except SetupError:
        return
    api = read_api(document, "t")
    declared_schemes(document)
    assert not {each.tool for each in api.operations} & api.skipped.keys()
    json.dumps([api.operations, api.definitions, document.base_path], allow_nan=False)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.integers(0, len(PETS)),
    st.integers(0, 9),
    st.text("&*!<:-?[]{}|>'\"\n\t #%0xa\0é", max_size=6),
)
def test_fuzzed_text_gives_json_values_or_is_refused(start, length, inserted):
    try:
        value = parse(PETS[:start] + inserted.encode() + PETS[start + length :], "f")
    except SetupError:
        return
    assert json.loads(json.dumps(value)) == value


def test_only_refuses_a_name_with_no_letters_in_it():
    with pytest.raises(SetupError, match="no operation"):
        api_of({"/pets": {"delete": {}}}, only=["*"])


@pytest.mark.parametrize(
    ("negated", "kept"),
    [({"const": None}, False), ({"contains": STRING}, False), ({"const": 1}, True), ({}, True)],
)
def test_a_negation_that_is_not_understood_refuses_nothing(negated, kept):
    asked = parameter("q", "query", {"not": negated})
    operation = only_operation({"/a": {"get": {"parameters": [asked]}}})
    assert ("not" in operation.arguments["properties"]["q"]) == kept
