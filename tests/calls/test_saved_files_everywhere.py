"""What saved files hold, and that they come back on PostgreSQL's replicas and under gVisor."""

import signal

import pytest

from tests.calls.saving import check_saved_files_come_back
from tests.calls.tools import write_tool
from tests.engines import private_engine
from tests.harness import serving
from tests.postgres import postgres
from tests.sandbox.rig import built_in
from toolcell_runtime.store import keys, saved_files

COLD = "[sandbox]\nwarm = 0\n"
SECRETS = """
tool_folders = ["tools"]
[sandbox]
warm = 0
[workspaces]
max_saved_mib = 2
[secrets.key]
file = "key"
[secrets.unused]
file = "unused"
[grants.holder]
pin = false
secrets = ["key", "unused"]
"""
HOLDER = """
    if text == "write":
        open("config", "w").write(f"token={current_call().secrets['key']}.")
    print(open("config").read())
    return {"text": open("config").read()}
"""


def test_on_postgresql_another_replica_brings_them_back(tmp_path):
    with postgres() as server:
        config = f'{COLD}[store]\nurl = "{server.url()}"\nkeys = "{tmp_path}/keys"\n'
        with serving(tmp_path / "a", config) as first, serving(tmp_path / "b", config) as second:
            check_saved_files_come_back(first, second)


@pytest.mark.integration
def test_under_gvisor_they_outlast_a_restart(tmp_path):
    with (
        private_engine(built_in("run_python").image) as engine,
        serving(tmp_path, f'{COLD}runtime = "runsc"\n', engine.env) as site,
    ):
        check_saved_files_come_back(site, site)


def test_a_replaced_secret_stays_masked_and_packages_never_cost_the_work_folder(tmp_path):
    def restart_with(secret):
        assert site.stop(signal.SIGTERM) == 0
        (tmp_path / "key").write_text(secret)
        site.start()
        return site.client()

    (tmp_path / "key").write_text("the-first-value")
    (tmp_path / "unused").write_text("in-no-file-at-all")
    write_tool(tmp_path, "holder", HOLDER)
    with serving(tmp_path, SECRETS) as site:
        holder, coder = site.client().workspace("holder"), site.client().workspace("run_shell")
        assert holder.call("holder", {"text": "write"}).outcome == "OK"
        snapshot = holder.snapshot()
        coder.put_many({"work": b"kept", "/tmp/.local/large": bytes(3 << 20)})

        client = restart_with("the-second-value")
        call = client.workspace(id=coder.id).call("run_shell", {"command": "cat work; ls /tmp/.l*"})
        assert call.stdout == b"kept" and "packages in /tmp/.local were lost" in call.notes[1]
        assert client.workspace(id=holder.id).get("config") == b"token=[secret]."

        client = restart_with("the-third-value")
        for each in (client.workspace(id=holder.id), client.workspace(snapshot=snapshot)):
            call = each.call("holder", {"text": "read"})
            assert (call.stdout, call.result) == (b"token=[secret].\n", {"text": "token=[secret]."})
        with site.store() as db:
            rows = db.execute(f"SELECT {saved_files.COLUMNS} FROM saved_files").fetchall()
    body_keys = keys.BodyKeys(site.home / "keys")
    stored = {value for row in rows for value in saved_files.parse(body_keys, row).secrets}
    assert stored == {"the-first-value"}
