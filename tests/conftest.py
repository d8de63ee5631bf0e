import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import serving

pytest_plugins = ["tests.needs"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
