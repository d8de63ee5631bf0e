from pathlib import Path

import pytest

from tests.harness import serving

SOURCE = Path(__file__).with_name("small_server.py").read_text()
SMALL_SERVER = ("python3", "-c", SOURCE)


def add(site, *arguments, env=None):
    done = site.cli("add", "mcp", "--yes", *arguments, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("mcp"), "[sandbox]\nwarm = 3\n") as running:
        yield running
