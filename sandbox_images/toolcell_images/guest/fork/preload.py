"""What a template loads once, so that its sandboxes need not. It is never an author's code."""

from __future__ import annotations

import gc
import os
import sys

from .. import handlers, layout, work_folder
from ..worker_process import WorkerProcess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_API = handlers.__file__.rpartition("/")[0] + "/api"
# Python rewrites a function's bytecode over its first calls, which would copy pages in each fork.
_REHEARSALS = 10

_bundle: list[tuple[str, int, bytes]] = []
_written: dict[str, tuple[bytes, float]] = {}
"""What importing the tool wrote, such as a library's cache: each file's content and time."""


def guest() -> None:
    """For the first template: what every worker loads."""
    # A tool may have modules of these names, which only the helper has imported.
    for name in ("ctypes", "ctypes._endian", "struct", "types"):
        sys.modules.pop(name, None)
    os.environ.clear()
    # On a busy host an idle process takes long to exit, and new sandboxes wait for old ones to go.
    WorkerProcess.exit_policy = os.SCHED_BATCH
    sys.path.append(_API)
    __import__("toolcell_tool")
    sys.path.remove(_API)
    handlers.site_folders()
    # These were made from the helper's home folder. Unset, they are made again from a tool's.
    vars(sys.modules["site"]).update(USER_BASE=None, USER_SITE=None)


def load(settings: dict[str, Any]) -> None:
    """For a further template: some modules, and perhaps one of Toolcell's own tools."""
    for name in settings["modules"]:
        __import__(name)
    if tool := settings["tool"]:
        _bundle.extend(tool["bundle"])
        untouched = _ImportState()
        try:
            handlers.preloaded[layout.CODE, tool["handler"]] = _PreloadedTool(tool).adopt
        except Exception:  # Each sandbox then imports it, and reports the failure as its own.
            sys.__excepthook__(*sys.exc_info())
        # The supervisor must not import from a folder that a tool can write to.
        untouched.restore()
        for name in _tools_modules():
            del sys.modules[name]
        os.environ.clear()
        os.chdir("/")
    os.register_at_fork(after_in_child=_reseed_worker)
    gc.collect()


def install_files() -> None:
    """Gives a new sandbox the preloaded tool's files, which the runtime then need not send."""
    work_folder.install(layout.CODE, _bundle)
    for path, (content, modified) in _written.items():
        work_folder.store(path, content)
        os.utime(path, (modified, modified))


class _ImportState:
    """Where this process looks for modules, and what it takes for its main program."""

    def __init__(self) -> None:
        self._values = {name: getattr(sys, name)[:] for name in ("path", "meta_path", "argv")}
        self._main = sys.modules["__main__"]

    def restore(self) -> None:
        for name, value in self._values.items():
            getattr(sys, name)[:] = value
        sys.modules["__main__"] = self._main


class _PreloadedTool:
    """A tool that is imported and warmed up here, with the state that a worker needs to run it."""

    def __init__(self, tool: dict[str, Any]) -> None:
        os.environ.update(tool["environment"])
        work_folder.install(layout.CODE, tool["bundle"])
        os.mkdir(layout.WORK)
        os.chdir(layout.WORK)
        sys.dont_write_bytecode = True
        sys.path.append(_API)
        self._function = handlers.load_function(tool["handler"], tool["interface"])
        _note_written_files()
        for _ in range(_REHEARSALS):
            self._function.warm_up()
        sys.stdout.flush()  # Or each fork would inherit what those printed.
        self._variables = dict(os.environ.items() - tool["environment"].items())
        self._modules = _tools_modules()
        self._imports = _ImportState()
        for folder in [name for name in sys.path_importer_cache if _is_in_scratch(name)]:
            del sys.path_importer_cache[folder]

    def adopt(self) -> handlers.Function:
        """Leaves a worker as if it had loaded the tool itself."""
        self._imports.restore()
        sys.modules.update(self._modules)
        os.environ.update(self._variables)
        return self._function


def _is_in_scratch(path: str) -> bool:
    return path.startswith(f"{layout.SCRATCH}/")


def _tools_modules() -> dict[str, Any]:
    modules = list(sys.modules.items())
    return {name: each for name, each in modules if _is_in_scratch(_file_of(each))}


def _file_of(module: object) -> str:
    return getattr(module, "__dict__", {}).get("__file__") or ""


def _note_written_files() -> None:
    for folder, _, names in os.walk(layout.SCRATCH):
        for name in () if folder.startswith(layout.CODE) else names:
            with open(f"{folder}/{name}", "rb") as file:
                _written[file.name] = file.read(), os.path.getmtime(file.name)


def _reseed_worker() -> None:
    """Python reseeds `random` in each fork, but these generators would repeat in every sandbox."""
    if os.getppid() != 1:  # What a tool forks keeps its state, as it would anywhere.
        return
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # OpenSSL notices a fork by a new process id, and ids repeat between PID namespaces.
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(48), 48)
