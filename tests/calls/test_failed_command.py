"""A command that fails without a message is explained by the end of its stderr."""

import pytest

from tests.calls.tools import write_tool
from tests.harness import serving

PASSWORD = "string password = 2 [(toolcell.v1.sensitive) = true];"
EXITED = "The tool exited with status 3."
CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 0
secrets.key.file = "key"
grants.command = {secrets = ["key"], pin = false}
"""
SCRIPT = "import json, os, sys\nargs = json.load(sys.stdin)\nexec(args['text'])\nsys.exit(3)"


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    (folder / "key").write_text("a-long-test-secret")
    write_tool(folder, "handler", "os.write(2, b'A log line.'); raise SystemExit(3)")
    tool = write_tool(folder, "command", options='needs: {secrets: "key"}', fields=PASSWORD)
    (tool / "handler.py").write_text(SCRIPT)
    proto = tool / "command.proto"
    command = 'command: ["python3", "handler.py"]'
    proto.write_text(proto.read_text().replace('handler: "handler:run"', command))
    with serving(folder, CONFIG) as rt:
        yield rt


def error_of(rt, code):
    call = rt.client().call("command", {"text": code, "password": "swordfish-1234"})
    assert call.outcome == "TOOL_ERROR"
    return call.error


def test_stderr_explains_only_a_command_that_gave_no_message(rt):
    say = "os.write(2, b'No order 17.\\n')"
    assert error_of(rt, say) == f"{EXITED}\nIts stderr ends with:\nNo order 17."
    assert error_of(rt, f"{say}; print(json.dumps(dict(error='Busy.')))") == "Busy."
    assert error_of(rt, "pass") == EXITED
    assert rt.client().call("handler").error == EXITED


def test_no_part_of_a_secret_or_a_sensitive_value_is_quoted(rt):
    error = error_of(rt, "print(os.environ['TOOLCELL_SECRET_KEY'], 'is bad', file=sys.stderr)")
    assert error.endswith("is bad") and "test-secret" not in error
    error = error_of(rt, "sys.stderr.write('a' * 5000 + args['password'] + '.' * 995)")
    assert error.endswith("." * 995) and "1234" not in error and len(error) < 1100
