"""A real Gitea on a loopback port, from conda-forge."""

import os
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.harness import eventually, free_port
from tests.installs import conda_programs

NOBODY = 65534
SETTINGS = """
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
"""


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url):
        return True


@contextmanager
def running_gitea():
    """Its URL, and a token of its administrator ana. Gitea refuses to run as root."""
    programs, port = conda_programs("gitea=1.25.5"), free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.ini").write_text(SETTINGS.format(port=port))
        env = {"PATH": f"{programs}:{os.defpath}", "HOME": folder, "USER": "gitea"}
        how = {"env": env, "cwd": folder}
        if os.getuid() == 0:
            how |= {"user": NOBODY, "group": NOBODY}
            for path in (folder, Path(folder, "app.ini")):
                os.chown(path, NOBODY, NOBODY)
        command = [programs / "gitea", "--work-path", folder, "--config", f"{folder}/app.ini"]

        def run(words):
            return subprocess.check_output([*command, *words.split()], text=True, **how)

        run("migrate")
        run("admin user create --username ana --random-password --email ana@example.com --admin")
        token = run("admin user generate-access-token --username ana --scopes all --raw").strip()
        with subprocess.Popen([*command, "web"], stdout=subprocess.DEVNULL, **how) as server:
            try:
                url = f"http://127.0.0.1:{port}"
                eventually(lambda: answers(f"{url}/api/v1/version"))
                yield url, token
            finally:
                server.kill()
