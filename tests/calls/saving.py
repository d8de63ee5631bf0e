"""One check of saved workspaces and snapshots, for every engine and store."""

import random
import signal

DATA = random.Random(0).randbytes(3 << 20)
PREPARE = """
set -e
mkdir -p empty locked; ln -s data link; ln data twin; echo hidden >locked/f; chmod 0 locked
printf '#!/bin/sh\\necho ran' >run; chmod 750 run; touch -d @1000000000 run
packages=$(python3 -m site --user-site || true); mkdir -p $packages
echo 'answer = 42' >$packages/installed.py; echo gone >/tmp/outside
"""
# With busybox, since GNU's stat and ls fail on Debian 12's runsc.
INSPECT = """
./run; busybox stat -c '%a %Y' run; busybox stat -c %h twin; busybox stat -c %a locked
readlink link; cd empty && cd .. || echo missing
chmod 700 locked; cat locked/f; test -e /tmp/outside || echo lost
"""
EXPECTED = "ran 750 1000000000 2 0 data hidden lost"


def check_saved_files_come_back(first, second):
    """Stops the runtime `first`, and goes on through `second`. If they are one, it is restarted."""
    workspace = first.client().workspace()
    workspace.put("data", DATA)
    prepared = workspace.call("run_shell", {"command": PREPARE})
    assert prepared.exit_code == 0, prepared
    snapshot = second.client().workspace(id=workspace.id).snapshot()
    workspace.put("later", b"1")
    assert first.stop(signal.SIGTERM) == 0
    if first is second:
        first.start()

    client = second.client()
    back, copy = client.workspace(id=workspace.id), client.workspace(snapshot=snapshot)
    for each in (back, copy):
        imported = each.call("run_python", {"code": "import installed; print(installed.answer)"})
        assert (imported.stdout, imported.state_reset) == (b"42\n", each is back), imported
        assert imported.sandbox_id != prepared.sandbox_id and not imported.files
        shown = each.call("run_shell", {"command": INSPECT})
        assert shown.stdout.decode().split() == EXPECTED.split(), (shown.stdout, shown.stderr)
        assert each.get("data") == DATA
        assert ("later" in [entry.path for entry in each.list()]) == (each is back)
    verified = second.cli("audit", "verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    back.close()
    copy.close()
    client.delete_snapshot(snapshot)
    assert client.list_workspaces() == client.list_snapshots() == []
