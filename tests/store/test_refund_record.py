"""What an auditor learns of a tool that has sensitive fields, from a real runtime."""

import json

import pytest

from tests.calls.tools import write_tool
from tests.harness import serving

FIELDS = """
double amount = 2;
string note = 3;
int32 pin = 4 [(toolcell.v1.sensitive) = true];
string card = 5 [(toolcell.v1.sensitive) = true];
"""
HANDLER = 'raise ToolError("HTTP 503 for pin %d" % others["pin"])'
HIDDEN = "[redacted]"


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refunds")
    write_tool(folder, "refund", HANDLER, fields=FIELDS)
    with serving(folder, 'tool_folders = ["tools"]\n[sandbox]\nwarm = 1\n') as rt:
        yield rt


@pytest.mark.parametrize(
    ("sent", "recorded"),
    [
        ({"amount": 40, "note": "x"}, {"amount": 40, "note": "x", "pin": 0, "card": ""}),
        ({"amount": 41, "card": "41"}, {"amount": 41, "note": "", "pin": 0, "card": HIDDEN}),
        (
            {"amount": 42, "note": {"pin": 1}, "pin": "x", "crad": "4242"},
            {"amount": 42, "note": HIDDEN, "pin": HIDDEN, "crad": HIDDEN},
        ),
    ],
)
def test_the_record_hides_what_may_be_sensitive_and_shows_the_rest(sent, recorded, rt):
    call = rt.client().call("refund", sent)
    shown = json.loads(rt.cli("audit", "show", call.call_id, "--json").stdout)
    arguments = json.loads(shown["request"]["request"]["arguments_json"])
    assert {name: arguments[name] for name in recorded} == recorded


@pytest.mark.parametrize(("pin", "shown"), [({}, "0"), ({"pin": 3}, HIDDEN)])
def test_an_error_reaches_the_caller_whole_but_for_the_secret(pin, shown, rt):
    call = rt.client().call("refund", {"amount": 1, **pin})
    assert f"HTTP 503 for pin {shown}" in call.error


def test_an_export_whose_redacted_note_was_edited_fails(rt, tmp_path):
    rt.client().call("refund", {"amount": 1, "note": "as sent", "pin": 4321})
    path = tmp_path / "export.jsonl"
    rt.cli("audit", "export", "--bodies", "-o", path)
    done = rt.cli("audit", "verify", path)
    assert (done.returncode, done.stdout[:7]) == (0, "Intact:")
    path.write_text(path.read_text().replace("as sent", "edited"))
    done = rt.cli("audit", "verify", path)
    assert done.returncode == 1 and "Intact" not in done.stdout
