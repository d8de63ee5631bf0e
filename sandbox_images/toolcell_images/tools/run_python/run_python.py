"""Runs code as a notebook runs a cell, in this process, which is already warm.

Every sandbox compiles this file, so what few programs need is in toolcell_notebook.
"""

from __future__ import annotations

import _ast
import atexit
import builtins
import gc
import io
import os
import site
import sys

from toolcell_tool import current_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import CodeType
    from typing import Any

# Tracebacks, `inspect` and spawned processes read the program from a file.
_SOURCES = "/tmp/.toolcell"
# Programs look for their data next to `__file__`. No file is there, so the code is not returned.
_MAIN_FILE = "/tmp/work/main.py"
_USER_PACKAGES = site.getusersitepackages()  # Where pip installs.
_CO_COROUTINE = 0x80

# Touches the compiler's and the interpreter's usual paths, whose pages load on first use.
_REHEARSAL = """
def total(numbers, start=0):
    return sum(n * 2 for n in numbers if n % 2) + start
class Point:
    x = 1.5
try:
    words = sorted({str(n): [n, n / 3] for n in range(3)})
except ValueError as error:
    raise
print(6 * 7, f"{total([1, 2]):>3} {Point.x:.2f}", ", ".join(words).upper().split())
"""


class _Session:
    calls = 0
    descriptors = packages_changed = 0
    code = source = ""
    """The current call's program, and the file that holds it."""
    awaits = False

    def forget(self) -> None:
        self.main = sys.modules["__main__"] = type(sys)("__main__")
        vars(self.main)["__builtins__"] = builtins  # exec would put its dict here.
        vars(self.main)["__loader__"] = self

    def get_source(self, name: str) -> str:
        """`inspect` asks a module's loader when the module's file does not exist."""
        return self.code

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        """Python calls this first for each import. It finds only the libraries to adjust."""
        if not any(where) and os.path.isdir(_USER_PACKAGES):
            _use_installed_packages()
        if name not in ("pandas", "matplotlib", "multiprocessing.context"):
            return None
        from importlib.machinery import PathFinder

        from toolcell_notebook.libraries import adjust_after_loading

        if (spec := PathFinder.find_spec(name, *where)) and spec.loader:
            adjust_after_loading(spec, self)
        return spec


_session = _Session()
sys.meta_path.insert(0, _session)


def run_python(code: str) -> dict[str, int]:
    if not _session.calls:
        _session.forget()  # What was made while warming is frozen, and would never be finalised.
        _session.descriptors = _count_descriptors() if current_call().in_workspace else 0
    _session.calls += 1
    name = "main.py" if _session.calls == 1 else f"main_{_session.calls}.py"
    status = _execute(code, f"{_SOURCES}/{name}")
    if not current_call().in_workspace:
        _shut_down()
    elif _count_descriptors() != _session.descriptors:  # Cheaper than a search of a large heap.
        _flush_files()
    if status:
        raise SystemExit(status)
    return {"exit_code": 0}


def rehearse() -> None:
    _session.forget()
    if sys.path[0] != os.getcwd():
        sys.path.insert(0, os.getcwd())
    _execute(_REHEARSAL, f"{_SOURCES}/rehearsal.py")
    _release()


vars(run_python)["rehearse"] = rehearse


def display(*values: object) -> None:
    """Prints each value. A figure or an image is saved as a file instead."""
    for value in values:
        name = None
        if type(value).__module__ != "builtins":
            from toolcell_notebook.images import save_picture

            name = save_picture(value)
        print(f"[Saved as {name}]" if name else repr(value))


def _display_last(value: object) -> None:
    if value is not None:
        display(value)


vars(builtins).update(display=display, __display_last__=_display_last)


def _use_installed_packages() -> None:
    """Lets the program import what pip has installed since the interpreter started."""
    if (changed := os.stat(_USER_PACKAGES).st_mtime_ns) != _session.packages_changed:
        _session.packages_changed = changed
        if _USER_PACKAGES not in sys.path:  # After the standard library, and before the image's.
            image = (i for i, folder in enumerate(sys.path) if folder.endswith("-packages"))
            sys.path.insert(next(image, len(sys.path)), _USER_PACKAGES)
        site.addsitedir(_USER_PACKAGES)


def _execute(code: str, path: str) -> object:
    """Returns what the program would exit with."""
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(code.encode())
    except OSError:  # An earlier call filled or cleared the disk, and this one may put that right.
        path = "<code>"
    _session.source, _session.code = path, code
    _session.main.__file__ = _MAIN_FILE
    sys.argv = [_MAIN_FILE]
    if _session.calls > 1:
        sys.path_importer_cache.pop(sys.path[0], None)  # Modules may have been sent since.
    try:
        program = _compile(code.removeprefix("\ufeff"), path)
        _session.awaits = bool(program.co_flags & _CO_COROUTINE)
        try:
            coroutine = eval(program, vars(_session.main))
            if _session.awaits:
                from toolcell_notebook import awaiting

                awaiting.run(coroutine)
        finally:
            if figures := sys.modules.get("toolcell_notebook.figures"):
                figures.finish_call(save=sys.exc_info()[0] in (None, SystemExit))
    except SystemExit as exit:
        return exit.code
    except BaseException as error:
        _print_error(error, path)
        return 1
    return 0


def _compile(code: str, path: str) -> CodeType:
    """If the last statement is an expression with no `;` after it, its value will be displayed."""
    flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        tree = compile(code, path, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, _ast.Expr):
            line = code.encode().splitlines()[(last.end_lineno or 1) - 1]
            if not line[last.end_col_offset :].lstrip().startswith(b";"):
                place = {name: getattr(last, name) for name in last._attributes}
                function = _ast.Name("__display_last__", _ast.Load(), **place)
                last.value = _ast.Call(function, [last.value], [], **place)
        compiled: CodeType = compile(tree, path, "exec", flags, dont_inherit=True)
    except RecursionError:  # Python takes deeper expressions as text than as a tree.
        compiled = compile(code, path, "exec", flags, dont_inherit=True)
    return compiled


def _print_error(error: BaseException, path: str) -> None:
    """Prints the traceback from the program's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != path:
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    if isinstance(error, SyntaxError) and (error.text or "").lstrip().startswith(("%", "!")):
        print("There are no % or ! commands here. Run programs with subprocess.", file=sys.stderr)


def _shut_down() -> None:
    """What the interpreter does as it exits, and programs rely on."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    _release()


def _release() -> None:
    """Finalise objects, so that a file or an archive that was left open is written whole."""
    if _flush_files():
        # The collector would close a file before the archive that still has to write to it.
        names = vars(_session.main)
        for name in reversed(list(names)):
            if all(hasattr(type(names.get(name)), method) for method in ("write", "__del__")):
                del names[name]
        del names
    _session.forget()
    gc.collect()


def _flush_files() -> bool:
    """Returns whether any was open."""
    found = False
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            try:
                item.flush()
                found = True
            except (OSError, ValueError):
                continue
    return found


def _count_descriptors() -> int:
    try:
        return len(os.listdir("/proc/self/fd"))
    except OSError:  # The program has used them all.
        return -1
