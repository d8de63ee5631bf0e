"""Whatever a server answers, the handler's result passes the tool's contract and loses nothing."""

import json
from http.client import HTTPMessage

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.openapi.documents import STRING, api_of, content, handler_module, record
from toolcell_cli.add.openapi_folder import folder_files, imported_tools
from toolcell_runtime.contracts import load
from toolcell_runtime.contracts.importing import to_proto

to_result = handler_module("responses").to_result
Response = handler_module("exchange").Response

THING = record(
    s=STRING | {"enum": ["a"], "format": "byte"},
    i={"type": "integer", "format": "int32"},
    n={"type": "number"},
    l={"type": "array", "items": {"type": "array", "items": {"$ref": "#/s/Thing"}}},
    t={"$ref": "#/s/Thing"},
    o={"type": "object"},
    u={"oneOf": [STRING, {"type": "integer"}]},
) | {"required": ["s"], "additionalProperties": False}
VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, 2**53 + 1, -(2**63), 10**400, 1.5, 2.0, 1e300, "", "\0é", "\ud800"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from([*"sinltoux", "other_fields", "\ud800"]), inner, max_size=2
        )
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    paths = {
        f"/{n}": {"get": {"responses": {"200": content("application/json", schema)}}}
        for n, schema in enumerate([{"$ref": "#/s/Thing"}, {}, *THING["properties"].values()])
    }
    api, folder = api_of(paths, s={"Thing": THING}), tmp_path_factory.mktemp("things")
    (folder / "t.proto").write_text(to_proto("things.v1", imported_tools(api, "t")).text)
    contracts = load([folder], tmp_path_factory.mktemp("cache")).contracts
    assert len(contracts) == len(paths)
    return contracts, json.loads(folder_files(api, "t")["api.json"])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES)
@example({"n": 2**53 + 1, "x": 2**64, "l": [[{"t": None}], []]})
@example(json.loads("[" * 30 + "]" * 30))
@example(json.loads('{"t":' * 31 + "{}" + "}" * 31))
def test_any_json_comes_back_whole(tools, value):
    contracts, api = tools
    text, headers = json.dumps(value), HTTPMessage()
    headers["Content-Type"] = "application/json"
    for contract in contracts:
        expected = api["operations"][contract.name]["response"]
        result = to_result(
            Response(200, headers, text.encode(), text, False), expected, api["shapes"]
        )
        checked = json.loads(contract.check_result(json.dumps(result).encode()).json)
        assert (checked["body"] if "body" in checked else json.loads(checked["text"])) == value
