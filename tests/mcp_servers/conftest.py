from pathlib import Path

import pytest

from tests.harness import serving

SOURCE = Path(__file__).with_name("small_server.py").read_text()
SMALL_SERVER = ("python3", "-c", SOURCE)
CONFIG = """
sandbox.warm = 3
roles.user.tools = ["*"]
callers.ana.role = "user"
"""


def add(site, *arguments, env=None):
    done = site.cli("add", "mcp", "--yes", *arguments, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("mcp"), CONFIG) as running:
        yield running
