"""What a template loads once, so that its sandboxes need not. It is never an author's code."""

from __future__ import annotations

import os
import sys

from .. import handlers, layout, work_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def guest() -> None:
    """For the first template: what every worker loads."""
    # A tool may have modules of these names, which only the helper has imported.
    for name in ("ctypes", "ctypes._endian", "struct", "types"):
        sys.modules.pop(name, None)
    path = sys.path[:]
    sys.path.append(handlers.__file__.rpartition("/")[0] + "/api")
    __import__("toolcell_tool")
    sys.path[:] = path
    handlers.site_folders()


def load(settings: dict[str, Any]) -> None:
    """For a further template: some modules, and perhaps one of Toolcell's own tools."""
    path, arguments, main = sys.path[:], sys.argv, sys.modules["__main__"]
    try:
        for name in settings["modules"]:
            __import__(name)
        if tool := settings["tool"]:
            _import_tool(tool)
    except Exception:  # Each sandbox imports the tool again, and reports the failure as its own.
        sys.__excepthook__(*sys.exc_info())
    # The supervisor must not import from a folder that a tool can write to.
    sys.path[:], sys.argv, sys.modules["__main__"] = path, arguments, main
    sys.path_importer_cache.clear()
    os.chdir("/")
    os.register_at_fork(after_in_child=_reseed_worker)


def _import_tool(tool: dict[str, Any]) -> None:
    os.environ.update(tool["environment"])
    before = dict(os.environ)
    work_folder.install(layout.CODE, tool["bundle"])
    os.mkdir(layout.WORK)
    os.chdir(layout.WORK)
    sys.dont_write_bytecode = True
    sys.path.append(handlers.__file__.rpartition("/")[0] + "/api")
    handlers.import_handler(tool["handler"])
    handlers.SET_AT_IMPORT.update(os.environ.items() - before.items())


def _reseed_worker() -> None:
    """Python reseeds `random` in each fork, but these generators would repeat in every sandbox."""
    if os.getppid() != 1:  # What a tool forks keeps its state, as it would anywhere.
        return
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # OpenSSL notices a fork by a new process id, and ids repeat between PID namespaces.
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(48), 48)
