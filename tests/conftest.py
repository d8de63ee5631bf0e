import gc
import signal

import pytest
from hypothesis import HealthCheck, settings
from xdist.scheduler import LoadScopeScheduling

from tests.harness import Site, serving
from tests.new_stores import give_empty_store

pytest_plugins = ["tests.needs"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

Site.prepare = staticmethod(give_empty_store)


class ByFolder(LoadScopeScheduling):
    """Gives each folder to one worker, so that the runtime which its tests share starts once."""

    def _split_scope(self, nodeid):
        return "/".join(nodeid.partition("::")[0].split("/")[:2])


def pytest_xdist_make_scheduler(config, log):
    return ByFolder(config, log) if config.getoption("dist") == "loadscope" else None


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all the tests and all that they import.


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    """A real runtime with the default settings, shared by the tests that do not disturb it."""
    with serving(tmp_path_factory.mktemp("runtime")) as rt:
        yield rt


@pytest.fixture
def deep_recursion():
    """Holds off the collector: another test's finalizer would fail at the recursion limit."""
    gc.disable()
    yield
    gc.enable()
