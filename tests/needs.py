"""A pytest plugin that marks each test with what it needs, and selects tests by those marks.

A test needs whatever the helpers in HELPERS need, if it, a fixture or a parameter of it refers to
them, directly or through other functions and classes of tests/ and bench/. So a new test is marked
without its author doing anything. Two cases are marked by hand: a test that gets such a fixture
from `request.getfixturevalue`, and one that is `slow`. Every property test is `slow`.

`--quick` selects the tests that have none of these marks, and fails any that reaches for Docker.
"""

import functools
import inspect
import os
import socket
import tempfile
import threading
from contextlib import suppress
from types import CodeType, ModuleType

import pytest
from hypothesis import is_hypothesis_test

MARKS = {
    "docker": "uses the machine's Docker engine",
    "command": "runs the toolcell command, which is slow to start and mostly uses Docker",
    "postgres": "starts a PostgreSQL server",
    "root": "starts a private Docker engine or mounts a file system",
    "slow": "takes too long for the quick tests, or runs a program from a system package",
}
HELPERS = {
    "tests.engines.private_engine": "root",
    "tests.harness.Site": "command",
    "tests.postgres.program": "postgres",
    "tests.sandbox.rig.built_in": "docker",
    "tests.store.small_disk.small_disk": "root",
    "toolcell_runtime.images.builder.open_builder": "docker",
    "toolcell_runtime.images.docker_host.connect": "docker",
}


@functools.cache
def needs_of(function):
    """The marks of the helpers that this function or class refers to, however indirectly."""
    needs, seen, waiting = set(), set(), [function]
    while waiting:
        current = waiting.pop()
        if current in seen:
            continue
        seen.add(current)
        if need := HELPERS.get(f"{current.__module__}.{current.__qualname__}"):
            needs.add(need)
        if current.__module__.startswith(("tests.", "bench.")):
            waiting += _referred_to_by(current)
    return needs


@functools.cache
def _referred_to_by(definition):
    """The functions and classes that a function names, or that a class is made of."""
    if inspect.isclass(definition):
        values = [*definition.__bases__, *vars(definition).values()]
    else:
        names = _names_in(definition.__code__)
        values = [definition.__globals__.get(name) for name in names]
        modules = [value for value in values if isinstance(value, ModuleType)]
        values += [vars(module).get(name) for module in modules for name in names]
    return _definitions(values)


def _definitions(values):
    unwrapped = (inspect.unwrap(value) for value in values if callable(value))
    return [value for value in unwrapped if inspect.isfunction(value) or inspect.isclass(value)]


def _names_in(code):
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests that need nothing but Python")


def pytest_configure(config):
    for mark, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{mark}: {meaning}")
    if config.getoption("quick"):
        config.pluginmanager.register(QuickGuard())
    config.pluginmanager.register(RootTests())


@pytest.hookimpl(tryfirst=True)  # Before pytest applies -m.
def pytest_collection_modifyitems(config, items):
    for item in items:
        fixtures = [found[-1].func for found in item._fixtureinfo.name2fixturedefs.values()]
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        for function in _definitions([item.function, *fixtures, *parameters]):
            for need in needs_of(function):
                item.add_marker(need)
        if is_hypothesis_test(item.function):
            item.add_marker("slow")
    if config.getoption("quick"):
        _deselect(config, items, MARKS)


def _deselect(config, items, marks):
    """Removes the items that have one of the marks, and returns how many."""
    removed = {item for item in items if any(map(item.get_closest_marker, marks))}
    items[:] = [item for item in items if item not in removed]
    config.hook.pytest_deselected(items=list(removed))
    return len(removed)


class RootTests:
    """Leaves out the tests that need root when another user runs them, and says so."""

    left_out = 0

    @pytest.hookimpl(trylast=True)  # After -m and -k, to count only tests that were asked for.
    def pytest_collection_modifyitems(self, config, items):
        if os.geteuid() == 0:
            return
        self.left_out = _deselect(config, items, ["root"])
        if self.left_out and os.environ.get("CI"):
            raise pytest.UsageError(f"CI must run as root: {self.left_out} tests need it.")
        if hasattr(config, "workeroutput"):
            config.workeroutput["left_out"] = self.left_out

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        """With xdist it is the workers that collect, and each of them collects every test."""
        self.left_out = getattr(node, "workeroutput", {}).get("left_out", self.left_out)

    def pytest_terminal_summary(self, terminalreporter):
        if self.left_out:
            terminalreporter.write_line(
                f"NOT RUN: {self.left_out} tests need root, to start a private Docker engine or "
                "mount a file system. As root, `.venv/bin/pytest -m root` runs them.",
                yellow=True,
                bold=True,
            )


class QuickGuard:
    """Fails a quick test that connects to Docker.

    DOCKER_HOST names a socket that notes each connection and closes it. That also catches a
    subprocess, and code that carries on after Docker has failed to answer.
    """

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        path = f"{self._folder.name}/docker.sock"
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        self._reached = threading.Event()
        os.environ["DOCKER_HOST"] = f"unix://{path}"
        threading.Thread(target=self._refuse_connections, daemon=True).start()

    def _refuse_connections(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0]:
                    self._reached.set()

    def pytest_unconfigure(self):
        self._listener.close()
        self._folder.cleanup()

    @pytest.fixture(autouse=True)
    def _no_docker(self):
        yield
        if self._reached.is_set():
            self._reached.clear()
            pytest.fail("This test reached for Docker. Give it @pytest.mark.docker.", pytrace=False)
