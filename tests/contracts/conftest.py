from pathlib import Path

import pytest

from toolcell_runtime.contracts import load


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def tools(cache):
    """The contracts of everything.proto, by name."""
    loaded = load([Path(__file__).with_name("everything")], cache)
    assert loaded.problems == {}
    return {contract.name: contract for contract in loaded.contracts}
