"""`toolcell check` reads a handler's source, and runs none of it."""

import json

import pytest

from tests.guest.conftest import write_tool
from tests.harness import Site
from toolcell_runtime.contracts.lint.handlers import handler_problems

REQUEST = "double amount = 1; repeated string tags = 2;"


@pytest.mark.parametrize(
    ("handler", "source", "words"),
    [
        ("handler:runn", "def run(amount, tags): pass", "no function `runn`. The nearest is `run`"),
        ("handlr:run", "", "handlr.py for the handler. The nearest is `handler`"),
        ("handler:run", "def run(net, tags): pass", "needs `net`, but no field has that name"),
        ("handler:run", "def run(amount): pass", "does not take the field `tags`"),
        ("handler:run", "def run(amount, tags) pass", "is not valid Python"),
        ("handler:run", "def run(tags, amount=0.2): pass", "Mark the field `optional`"),
        ("handler:run", "@cache\ndef run(tags, amount=1): pass", "Mark the field `optional`"),
        ("handler:run", "def run(amount, tags=['a']): pass", "message of its own"),
        ("handler:run", "def run(amount, tags=None): return tags is None", "which it never is"),
    ],
)
def test_a_handler_that_cannot_run_is_found(contract_for, handler, source, words):
    place, message = handler_problems(contract_for(REQUEST, "", source, handler))[0]
    assert words in message
    assert "handler.py:" in place or ".proto:" in place


@pytest.mark.parametrize(
    "source",
    [
        "\ufeffasync def run(amount=0, *, tags=(), spare=1):\r\n  pass\r\n",
        "def run(**fields): pass",
        "from other import main as run",
        "from other import *",
        "run = make()",
        "@inject\ndef run(database): pass",
        "def run(net): pass\nrun = adapt(run)",
        "try:\n  from fast import run\nexcept ImportError:\n  def run(net): pass",
        "def run(amount, tags=None):\n  if tags is None:\n    tags = []",
        "def run(amount, tags=None): return tags if tags is not None else []",
        "x = " + "-" * 100_000 + "1\ndef run(amount, tags): pass",
    ],
    ids=range(11),
)
def test_a_handler_that_may_run_passes(contract_for, source):
    assert handler_problems(contract_for(REQUEST, "", source)) == []


def test_a_module_that_a_package_may_bring_passes(contract_for):
    contract = contract_for(handler="acme.tools:run")
    assert handler_problems(contract)
    (contract.folder / "requirements.txt").write_text("acme")
    assert handler_problems(contract) == []


def test_check_reports_the_file_without_running_it(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef run(): pass"
    write_tool(tmp_path / "tools" / "bad", "bad", "", "", source, "handler:runn")
    write_tool(tmp_path / "tools" / "good", "good", "", "", source)
    done = Site(tmp_path).cli("check", "tools", "--json", "--ignore", "look-alike")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["rule"], finding["tool"]) == (1, "handler", "bad")
    assert finding["place"].endswith("bad/handler.py:1")
    assert not (tmp_path / "ran").exists()
