"""Docker contexts are read as the docker command reads them. Nothing here connects to an engine."""

import hashlib
import json

import pytest

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.docker_host import DockerHost, find

HOST = "tcp://127.0.0.1:2376"
KEY = hashlib.sha256(b"remote").hexdigest()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    meta = tmp_path / "contexts/meta" / KEY
    meta.mkdir(parents=True)
    endpoints = {"docker": {"Host": HOST, "SkipTLSVerify": False}}
    context = {"Name": "remote", "Metadata": {}, "Endpoints": endpoints}
    (meta / "meta.json").write_text(json.dumps(context))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    return tmp_path


def test_a_named_context_needs_no_config_file(folder, monkeypatch):
    monkeypatch.setenv("DOCKER_CONTEXT", "remote")
    assert find() == DockerHost(HOST)


def test_a_context_with_only_a_ca_uses_tls(folder):
    (folder / "config.json").write_text('{"currentContext": "remote"}')
    ca = folder / "contexts/tls" / KEY / "docker/ca.pem"
    ca.parent.mkdir(parents=True)
    ca.touch()
    assert find() == DockerHost(HOST, tls=True, verify=True, ca=str(ca))


def test_a_corrupt_config_file_does_not_select_the_local_engine(folder):
    (folder / "config.json").write_text('{"currentContext": "remote",}')
    with pytest.raises(SetupError, match="cannot be read"):
        find()
