"""Runs code as `python FILE` would, but in this process, which is already warm."""

import atexit
import gc
import io
import os
import sys

from toolcell_tool import current_call

# Tracebacks, `inspect` and spawned processes read the program from a file.
_SOURCES = "/tmp/.toolcell"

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
    descriptors = 0

    def forget(self) -> None:
        self.main = sys.modules["__main__"] = type(sys)("__main__")
        vars(self.main)["__builtins__"] = sys.modules["builtins"]  # exec would put its dict here.


_session = _Session()


def run_python(code: str) -> dict[str, int]:
    if not _session.calls:
        _session.forget()  # What was made while warming is frozen, and would never be finalised.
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
    _session.descriptors = _count_descriptors()
    if sys.path[0] != os.getcwd():
        sys.path.insert(0, os.getcwd())
    _execute(_REHEARSAL, f"{_SOURCES}/rehearsal.py")
    _release()


vars(run_python)["rehearse"] = rehearse


def _execute(code: str, path: str) -> object:
    """Returns what the program would exit with."""
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(code.encode())
    except OSError:  # An earlier call filled or cleared the disk, and this one may put that right.
        path = "<code>"
    sys.argv = [path]
    _session.main.__file__ = path
    if _session.calls > 1:
        sys.path_importer_cache.pop(sys.path[0], None)  # Modules may have been sent since.
    try:
        program = compile(code.removeprefix("\ufeff"), path, "exec", dont_inherit=True)
        exec(program, vars(_session.main))
    except SystemExit as exit:
        return exit.code
    except BaseException as error:
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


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
