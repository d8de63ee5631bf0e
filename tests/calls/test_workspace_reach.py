"""What a workspace's file tools cannot get at, since no rule on its tool sees them."""

import json
import time

import pytest

from tests.actions import admin
from tests.calls.tools import write_tool
from tests.harness import eventually, serving
from toolcell.v1.admin_pb2 import DisableRequest

CONFIG = """
tool_folders = ["tools"]
[sandbox]
warm = 0
[secrets.key]
file = "key"
[grants.holder]
pin = false
secrets = ["key"]
[grants.run_shell]
requires_approval = true
folders.sales = "sales"
[grants.workspace_put]
requires_approval = false
"""
HOLDER = """
    key = current_call().secrets["key"]
    open(text, "w").write(key)
    return {"text": key[::-1]}
"""
TICKER = """
def tick():
    while True:
        time.sleep(0.02)
        open("/tmp/work/tick", "a").write(".")

import threading
threading.Thread(target=tick, daemon=True).start()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reach")
    (folder / "key").write_text("the-first-secret-value")
    (folder / "sales").mkdir()
    (folder / "sales/may.csv").write_text("40")
    write_tool(folder, "holder", HOLDER)
    with (write_tool(folder, "ticker") / "handler.py").open("a") as handler:
        handler.write(TICKER)
    with serving(folder, CONFIG) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def guarded(site):
    with site.client().workspace("run_shell") as workspace:
        yield workspace


def test_the_file_tools_do_not_read_a_granted_folder(guarded):
    guarded.put_many({"mine": b"1"}, links={"sales": "/data/sales"})
    assert guarded.get("mine") == b"1"
    for folder in ("/data/sales", "sales", "../../data/sales"):
        with pytest.raises(PermissionError):
            guarded.get(f"{folder}/may.csv")
        with pytest.raises(PermissionError):
            guarded.list(folder)
    listed = [entry.path for entry in guarded.list("/tmp")]
    assert "work/mine" in listed
    assert not [path for path in listed if path.startswith(".toolcell/")]


def test_a_link_for_an_authors_tool_cannot_lead_out_of_the_work_folder(site):
    with site.client().workspace("holder") as workspace:
        workspace.put_many({"a/b": b"1"}, links={"inside": "a/b"})
        for target in ("/data/sales/may.csv", "../output", "later/../x"):
            with pytest.raises(PermissionError, match="relative path"):
                workspace.put_many({}, links={"input": target})
        assert workspace.get("inside") == b"1"


def test_a_secret_that_was_replaced_is_still_masked(site):
    with site.client().workspace("holder") as workspace:

        def write_key(name):
            return json.loads(workspace.call("holder", {"text": name}).result_json)["text"][::-1]

        assert write_key("first") == "the-first-secret-value"
        (site.folder / "key").write_text("the-second-secret-value")
        site.configure(f"{CONFIG}\n# The key was replaced.\n")
        eventually(lambda: write_key("second") == "the-second-secret-value")
        assert list(workspace.get_many(["first", "second"]).values()) == [b"[secret]"] * 2


def test_opening_a_workspace_does_not_let_a_disabled_tools_code_run(site):
    def keeps_ticking(workspace):
        before = [entry.size for entry in workspace.list()]
        time.sleep(0.2)
        return [entry.size for entry in workspace.list()] != before

    with site.client().workspace("ticker") as workspace:
        eventually(lambda: keeps_ticking(workspace))
    admin(site).Disable(DisableRequest(subject={"tool": "ticker"}))
    with site.client().workspace("ticker") as workspace:
        assert not keeps_ticking(workspace)
