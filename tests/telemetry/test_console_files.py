"""Downloading a call's files from the console."""

import html
import re
from contextlib import closing

import pytest

from tests.harness import serving
from tests.telemetry.test_console import MARKUP, running
from toolcell import RpcError
from toolcell.v1.audit_pb2 import ReadFileRequest
from toolcell.v1.audit_pb2_grpc import AuditStub

NAME = 'pages/"é" <b>&;#.html'
PIN_TOOL = """
syntax = "proto3";
package pin.v1;
import "toolcell/v1/tool.proto";
service PinService {
  // Keep a PIN.
  rpc KeepPin(Pin) returns (Kept) { option (toolcell.v1.tool) = { handler: "pin:keep" }; }
}
message Pin { string pin = 1 [debug_redact = true]; }
message Kept {}
"""


def test_a_calls_files_are_downloads_and_never_pages(rt):
    code = "import os; os.rename('pages', 'old'); open('big', 'wb').write(bytes(3_000_000))"
    call = rt.client().call("run_python", {"code": code}, files={NAME: MARKUP.encode(), "e": b""})
    with running(rt, "--no-browser") as console, closing(console.session()) as http:
        page = http.get(f"calls/{call.call_id}").text
        links = [html.unescape(link) for link in re.findall(r'href="([^"]+/file\?[^"]+)"', page)]
        answers = [http.get(http.origin + link) for link in links]
        assert http.get(f"calls/{call.call_id}/file?path=absent").status_code == 404
        http.cookies.clear()
        assert http.get(http.origin + links[0]).status_code == 401
    assert "Removed" in page and "<b>" not in page
    assert [a.content for a in answers] == [MARKUP.encode(), b"", bytes(3_000_000), MARKUP.encode()]
    for answer in answers:
        assert re.fullmatch(
            r"attachment; filename\*=UTF-8''[\w%.]+", answer.headers["content-disposition"]
        )
        assert answer.headers["content-type"] == "application/octet-stream"
        assert answer.headers["x-content-type-options"] == "nosniff"


def test_a_file_takes_the_audit_right_and_a_call_with_no_sensitive_value(tmp_path):
    (tmp_path / "tools/pin").mkdir(parents=True)
    (tmp_path / "tools/pin/pin.proto").write_text(PIN_TOOL)
    (tmp_path / "tools/pin/pin.py").write_text("def keep(pin=''):\n    return {}\n")
    with serving(tmp_path, 'tool_folders = ["tools"]\n[sandbox]\nwarm = 0') as site:

        def read(reader, arguments):
            call = site.client().call("keep_pin", arguments, files={"a": b"1234"})
            assert call.outcome == "OK", call.error
            asked = ReadFileRequest(call_id=call.call_id, path="a", sent=True)
            return [part.data for part in reader.service(AuditStub).ReadFile(asked)]

        assert read(site.operator(), {}) == [b"1234"]
        with pytest.raises(RpcError, match="sensitive"):
            read(site.operator(), {"pin": "1234"})
        with pytest.raises(RpcError) as refused:
            read(site.client(), {})
        assert refused.value.code.name == "PERMISSION_DENIED"
