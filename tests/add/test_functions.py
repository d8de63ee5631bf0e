"""`toolcell add python` on ordinary functions, and calls to them in real sandboxes."""

import json
import shutil
from pathlib import Path

import grpc
import pytest

from tests.harness import Site
from toolcell_runtime.contracts import load

SAMPLES = Path(__file__).with_name("samples")
LINE = {"SKU": "AB1", "price": "0.10", "size": "x-large"}
LEAF = {"label": "b", "children": []}
CALLS = [
    ("convert", {"degrees": 36.66}, 98.0),
    ("convert", {"degrees": 100, "unit": "°F", "digits": None}, 38),
    ("summarize", {"values": [1, 2, 4, 9], "trim": 1}, {"mean": 3, "range": [2, 4]}),
    ("slugify", {"title": "A Day Out", "separator": None}, "a-day-out"),
    ("add_days", {"start": "2028-02-28"}, "2028-02-29"),
    ("elapsed", {"start": "2030-01-01T00:00:00+01:00", "end": "2030-01-01T00:00:00Z"}, "PT1H"),
    ("total", {"lines": [LINE, {"SKU": "AB2", "price": 0.2}]}, "0.30"),
    ("dearest", {"lines": [LINE]}, LINE),
    ("dearest", {"lines": []}, None),
    (
        "mirror",
        {"tree": {"label": "a", "children": [{"label": "b"}, {"label": "c"}]}},
        {"label": "a", "children": [LEAF | {"label": "c"}, LEAF]},
    ),
    ("top_words", {"text": "z a z b a z"}, {"z": 3, "a": 2}),
    ("factorial", {"n": 25}, 15511210043330985984000000),
    ("is_even", {"n": 2**70 + 1}, False),
    ("invert", {"data": "AAQB"}, "//v+"),
    ("invert", {"data": "//v+"}, "AAQB"),
    ("uuid_version", {"id": "6ba7b810-9dad-11d1-80b4-00c04fd430c8"}, 1),
    ("wait", {}, "waited 0.01"),
    ("count_down", {"start": 3}, [3, 2, 1]),
    ("hosts", {"network": "192.0.2.0/30"}, ["192.0.2.1", "192.0.2.2"]),
    ("transpose", {"rows": [[1.5, None], [3.5, 4.5]]}, [[1.5, 3.5], [None, 4.5]]),
    ("move", {"point": [1, 2], "dy": 3}, [1, 5]),
    ("join", {"parts": ["a", 1], "n": 2}, "a 1 n=2"),
    ("render", {"text": "hi", "bold": True}, {"bold": True, "text": "hi"}),
    ("paint", {"style": {"bold": True}, "by_id": {"1": ["x"]}}, {"2": ["plain", "x"]}),
    ("escalate", {"priority": 1}, 9),
    ("population", {"city": "Oslo"}, 709000),
    ("open_account", {"owner": "ada", "password": "hunter2"}, {"result": {"owner": "ada:7"}}),
    (
        "awkward",
        {"json": "j", "_id": 1, "model_config": True, "fromDate": "d", "größe": 2},
        ["j", 1, True, "d", 2],
    ),
    ("area", {"side": 3}, 18),
    ("half", {"n": 3}, "3/2"),
    ("log", {"message": "hello"}, None),
]
RETURN_OBJECTS = {"summarize", "mirror", "top_words", "render", "paint", "open_account"}
RULE = """
[[rules]]
name = "no_rounding"
tools = ["convert"]
effect = "deny"
when = 'has(args.digits) && args.digits != null && args.digits > 5'
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("functions"), config=None)
    shutil.copytree(SAMPLES, site.folder / "source")
    site.added = site.cli("add", "python", "source/ordinary.py")
    assert site.added.returncode == 0, site.added.stderr
    site.configure(site.config.read_text() + RULE)
    site.start()
    yield site
    site.stop()


@pytest.fixture(scope="module")
def contracts(site):
    return {each.name: each for each in load([site.folder / "tools"], site.home / "c").contracts}


@pytest.mark.parametrize(("name", "arguments", "expected"), CALLS, ids=[each[0] for each in CALLS])
def test_a_function_answers_as_it_would_in_python(site, name, arguments, expected):
    call = site.client().call(name, arguments)
    wanted = expected if name in RETURN_OBJECTS else {"result": expected}
    assert json.dumps(call.result) == json.dumps(wanted), call.error


def test_only_public_functions_that_take_json_become_tools(site, contracts):
    assert contracts.keys() == {name for name, _, _ in CALLS}
    assert "Skipped apply: a parameter's type" in site.added.stderr
    assert "Skipped close: a parameter's type" in site.added.stderr
    assert "Using ordinary.py, data/cities.json, shop.py." in site.added.stdout


def test_descriptions_and_defaults_come_from_each_style_of_docstring(contracts):
    def shown(tool, name):
        return json.loads(contracts[tool].input_schema())["properties"][name]

    assert contracts["convert"].description == (
        "Converts a temperature to the other scale.\n\nReturns: The temperature in the other scale."
    )
    assert shown("convert", "unit") == {
        "type": "string",
        "enum": ["°C", "°F"],
        "default": "°C",
        "description": "The scale that it is in.",
    }
    assert shown("summarize", "trim") == {
        "type": "integer",
        "default": 0,
        "description": "How many to drop from each end.",
    }
    assert shown("slugify", "title") == {"type": "string", "description": "The page's title."}
    assert shown("top_words", "n")["description"] == "How many."
    assert shown("area", "side")["description"] == "In metres."
    assert "The edge is ignored." in contracts["area"].description
    assert shown("escalate", "priority")["description"] == "1 is LOW, 9 is HIGH."
    assert "What the node says." in contracts["mirror"].input_schema()
    assert contracts["open_account"].request.fields["password"].sensitive


@pytest.mark.parametrize(
    ("name", "arguments", "outcome", "error"),
    [
        ("convert", {"degrees": 1, "unit": "K"}, "INVALID_ARGUMENTS", '["°C", "°F"]'),
        ("convert", {"degrees": 1, "unti": "°C"}, "INVALID_ARGUMENTS", "Did you mean unit?"),
        ("convert", {"degrees": 1, "digits": 6}, "DENIED", "no_rounding"),
        ("total", {"lines": [LINE | {"SKU": "x"}]}, "INVALID_ARGUMENTS", "lines[0].SKU"),
        ("total", {"lines": [LINE | {"price": 0}]}, "TOOL_ERROR", "nothing is free"),
        ("add_days", {"start": "2027-02-29"}, "TOOL_ERROR", "not called. start: "),
        ("population", {"city": "Ur"}, "TOOL_ERROR", "KeyError: 'Ur'"),
    ],
)
def test_a_bad_call_names_its_fault(site, name, arguments, outcome, error):
    call = site.client().call(name, arguments)
    assert (call.outcome, error in call.error) == (outcome, True), call.error


def test_the_typed_method_works(site, contracts):
    def call(name, **fields):
        contract = contracts[name]
        path = f"/{contract.method.containing_service.full_name}/{contract.method.name}"
        with grpc.insecure_channel(site.address) as channel:
            answer = channel.unary_unary(path)(contract.request_class(**fields).SerializeToString())
        return contract.response_class.FromString(answer)

    assert call("convert", degrees=0).result == 32
    assert (
        call("dearest", lines=[{"sku": "AB1", "price": {"string_value": "2"}}]).result.sku == "AB1"
    )
    assert not call("dearest").HasField("result")
    assert call("top_words", text="a a").other_fields["a"] == 2
    with pytest.raises(grpc.RpcError, match="too large"):
        call("factorial", n=25)


@pytest.mark.integration
def test_a_change_is_reported_and_imported_only_when_accepted(site, contracts):
    assert site.cli("check").returncode == 0
    folder, source = site.folder / "tools/ordinary", site.folder / "source/ordinary.py"
    (folder / "NOTES.md").write_text("Mine.")
    proto = (folder / "ordinary.proto").read_text()
    source.write_text(
        source.read_text().replace("is_even(n: int)", "is_even(base: str = '', n: int = 0)")
    )
    checked = site.cli("check")
    assert checked.returncode == 1
    assert "source/ordinary.py: has changed since it was imported" in checked.stdout

    unanswered = site.cli("add", "python", source, input="")
    assert unanswered.returncode == 1 and "add --yes" in unanswered.stderr
    refused = site.cli("add", "python", source, input="n\n")
    assert refused.returncode == 1
    assert "+  optional string base = 2" in refused.stdout
    assert (folder / "ordinary.proto").read_text() == proto

    assert site.cli("add", "python", source, "--yes").returncode == 0
    assert site.client().call("is_even", {"base": "x"}).result == {"result": True}
    assert sorted(path.name for path in folder.parent.iterdir()) == ["ordinary"]
    assert (folder / "NOTES.md").read_text() == "Mine."


def test_a_file_that_fails_leaves_nothing_and_never_runs_on_the_host(tmp_path):
    site = Site(tmp_path, config=None)
    marker = tmp_path / "ran"
    (tmp_path / "broken.py").write_text(f"open({str(marker)!r}, 'w')\n")
    failed = site.cli("add", "python", "broken.py")
    assert failed.returncode == 1
    assert 'broken.py", line 1' in failed.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.py", "home"]


def test_a_grant_that_is_already_there_goes_to_new_code_only_when_accepted(tmp_path):
    grant = '[secrets.other]\nenv = "NOT_SET_HERE"\n[grants.one]\nhosts = ["example.com:443"]\n'
    site = Site(tmp_path, grant)
    (tmp_path / "f.py").write_text("def one() -> int:\n    return 1\n")
    refused = site.cli("add", "python", "f.py", input="n\n")
    assert refused.returncode == 1
    assert 'hosts = ["example.com:443"]' in refused.stdout, refused.stderr
    assert site.config.read_text() == grant
    assert site.cli("add", "python", "f.py", input="y\n").returncode == 0
    assert "pin = {" in site.config.read_text()
    again = site.cli("add", "python", "tools/f/f.py", input="")
    assert (again.returncode, "Nothing in tools/f has changed" in again.stdout) == (0, True)
