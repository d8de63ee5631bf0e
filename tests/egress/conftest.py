import pytest

from tests.egress.servers import http_server
from toolcell_runtime.egress import connections


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Even if a rule under test is broken, nothing beyond loopback is dialled."""
    connect = connections._connect

    def guarded(address, *rest):
        assert address == "127.0.0.1"
        return connect(address, *rest)

    monkeypatch.setattr(connections, "_connect", guarded)


@pytest.fixture
def server():
    with http_server() as server:
        yield server
