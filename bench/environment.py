"""What every row runs on: one runtime with the default settings, and the peers if it needs them."""

import functools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bench import baselines
from bench.timing import ANSWER, CODE, check
from tests.harness import Site, eventually, serving
from toolcell_runtime.sandbox.engines.fork.privileges import HELPER_LABEL


class Environment(ExitStack):
    """Starts what a benchmark asks for, once, and stops all of it when the run ends."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self._sandboxes = set()

    def folder(self):
        # Not /tmp, which may be in memory and so make the ledger's commits free.
        cache = baselines.ROOT / ".cache"
        cache.mkdir(exist_ok=True)
        return Path(self.enter_context(tempfile.TemporaryDirectory(dir=cache)))

    def serving(self, config="", folder=None):
        """Another runtime, for a row that needs other tools."""
        folder = folder or self.folder()
        built = Site(folder, config).cli("build", timeout=1800)
        assert built.returncode == 0, built.stderr
        return serving(folder, config)

    @functools.cached_property
    def runtime(self):
        return self.enter_context(self.serving())

    @functools.cached_property
    def client(self):
        return self.runtime.client()

    @functools.cached_property
    def image(self):
        return image_of(self.runtime, "run_python")

    @functools.cached_property
    def peer(self):
        return self.enter_context(baselines.peers(self.image))

    def verify(self, call, answer=ANSWER):
        """Checks the answer, and that it came from a container that no other call used."""
        check(call.stdout.decode() or str(call.error), answer)
        assert call.sandbox_id not in self._sandboxes, "a container was reused"
        self._sandboxes.add(call.sandbox_id)

    def fresh_call(self, _caller=None):
        self.verify(self.client.call("run_python", {"code": CODE}))

    def settle(self, runtime=None, repeated=()):
        """Wait until the pool is full and the engine has nothing left to remove.

        `repeated` names the tools that share another's sandboxes, and so repeat its counts.
        """
        runtime = runtime or self.runtime

        def quiet():
            tools = [tool for tool in runtime.status().tools if tool.name not in repeated]
            held = sum(tool.warm + tool.busy for tool in tools if tool.engine != "fork")
            held += len(runtime.containers(label=HELPER_LABEL))
            return not any(tool.starting for tool in tools) and len(runtime.containers()) == held

        eventually(quiet, timeout=300)
        time.sleep(0.3)


def image_of(runtime, tool):
    return next(each.image for each in runtime.status().tools if each.name == tool)
