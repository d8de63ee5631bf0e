"""A toolcell.toml that came with somebody else's folder grants nothing unasked."""

import pytest

from tests.harness import Site

GRANT = '[grants.run_python]\nhosts = ["example.com:443"]\n'


@pytest.fixture
def stranger(tmp_path):
    site = Site(tmp_path, config=None)
    assert site.cli("trust", "--forget").returncode == 0
    return site


def test_a_found_file_grants_only_once_it_is_trusted_or_named(stranger):
    stranger.configure(GRANT)
    refused = stranger.cli("serve")
    assert refused.returncode == 1
    assert "toolcell trust" in refused.stderr
    assert stranger.cli("--config", "toolcell.toml", "audit", "list").returncode == 0
    assert stranger.cli("trust").returncode == 0
    assert stranger.cli("audit", "list").returncode == 0


def test_a_found_file_may_name_tools_but_not_replace_the_operators(stranger):
    stranger.configure("tool_folders = []\n")
    assert stranger.cli("audit", "list").returncode == 0
    (stranger.home / "toolcell.toml").write_text('[sandbox]\nruntime = "runsc"\n')
    assert "would replace" in stranger.cli("audit", "list").stderr


def test_the_file_that_new_creates_is_trusted(stranger):
    assert stranger.cli("new", "mine").returncode == 0
    stranger.configure(stranger.config.read_text() + GRANT)
    assert stranger.cli("audit", "list").returncode == 0
