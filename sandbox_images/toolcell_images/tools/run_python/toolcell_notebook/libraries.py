"""Adjusts a library to the sandbox once a program has imported it."""

from __future__ import annotations

import sys
from typing import Any

# Has a spawned process load the program under the same `__file__` as its parent.
_SPAWNED_MAIN = """
__file__ = {file!r}
display = print
with open({source!r}, "rb") as __source:
    exec(compile(__source.read(), {source!r}, "exec"))
"""


def adjust_after_loading(spec: Any, session: Any) -> None:
    load = spec.loader.exec_module

    def exec_module(module: Any) -> None:
        load(module)
        if spec.name == "pandas":
            _show_whole_tables(module)
        elif spec.name == "matplotlib":
            # Not set by MPLBACKEND, since a subprocess could not import the backend.
            module.rcParams["backend"] = "module://toolcell_notebook.figures"
        else:
            for process_class in (module.SpawnProcess, module.ForkServerProcess):
                _give_children_the_program(process_class, module.ForkProcess, session)

    spec.loader.exec_module = exec_module


def _show_whole_tables(pandas: Any) -> None:
    display = pandas.options.display
    display.max_columns = display.max_rows = display.max_colwidth = 200
    display.expand_frame_repr = False


def _give_children_the_program(process_class: Any, fork_class: Any, session: Any) -> None:
    """A spawned process finds its parent's functions by running the program's file again.

    No file holds what earlier calls defined, and none can have a top-level `await`. In those two
    cases the process is forked instead, and so inherits everything.
    """
    spawn = process_class._Popen

    def start(process: Any) -> Any:
        if session.calls > 1 or session.awaits:
            return fork_class._Popen(process)
        main = sys.modules["__main__"]
        file, loader = main.__file__, f"{session.source}.spawned"
        with open(loader, "w") as stream:
            stream.write(_SPAWNED_MAIN.format(file=file, source=session.source))
        main.__file__ = loader
        try:
            return spawn(process)
        finally:
            main.__file__ = file

    process_class._Popen = staticmethod(start)
