"""Runs a command line in bash, or in sh where the image has no bash.

In a workspace, a command starts in the folder and with the exported variables that earlier ones
left. Each has a shell of its own, so commands can run side by side and `exit` harms no other.
"""

import _signal  # type: ignore[import-not-found]
import marshal
import os

from toolcell_tool import ToolError, current_call

_SHELL = "bash" if os.path.exists("/bin/bash") else "sh"
_PRIVATE = "/tmp/.toolcell"
_SESSION = f"{_PRIVATE}/shell"
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # The kernel's, for one argument.
# It goes on the command's first line, so that line numbers in error messages stay right. Its
# stderr is discarded, which keeps it out of what `set -x` prints.
_ON_EXIT = "trap '{ { /usr/bin/env -0 && echo; } >|%s || :; } 2>/dev/null' EXIT; "
_SET_BY_THE_SHELL = (b"_", b"SHLVL")

_Variables = dict[bytes, bytes | None]


def run_shell(command: str) -> dict[str, int]:
    script = command.encode()
    if b"\0" in script:
        raise ToolError("A shell command cannot hold a NUL character.")
    run = _run_in_session if current_call().in_workspace else _run
    if status := run(script, dict(os.environb)):
        raise SystemExit(status if status > 0 else 128 - status)
    return {"exit_code": 0}


vars(run_shell)["rehearse"] = lambda: _run(b"echo $((6 * 7))", dict(os.environb))


def _run(script: bytes, environment: dict[bytes, bytes]) -> int:
    arguments: list[str | bytes] = [_SHELL, "-c", "--", script]
    if len(script) > _MAX_ARGUMENT_BYTES:
        arguments[1:] = [f"{_PRIVATE}/command-{os.getpid()}.sh"]
        with open(arguments[1], "wb") as file:
            file.write(script)
    # Python ignores these two, and `yes | head` needs them back.
    restored = (_signal.SIGPIPE, _signal.SIGXFSZ)
    pid = os.posix_spawn(f"/bin/{_SHELL}", arguments, environment, setsigdef=restored)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if len(script) > _MAX_ARGUMENT_BYTES:
        _take(arguments[1])
    return status


def _run_in_session(script: bytes, environment: dict[bytes, bytes]) -> int:
    before = {k: v for k, v in (environment | _load()).items() if v is not None}
    folder = before.setdefault(b"PWD", os.getcwdb())
    try:
        os.chdir(folder)
    except OSError as error:
        where = f"{os.fsdecode(folder)}: {error.strerror}. This command starts in {os.getcwd()}"
        os.write(2, f"{_SHELL}: {where}.\n".encode(errors="backslashreplace"))
    report = f"{_SESSION}-{os.getpid()}"
    status = _run((_ON_EXIT % report).encode() + script, before)
    if (text := _take(report)).endswith(b"\0\n"):
        after = dict(entry.partition(b"=")[::2] for entry in text[:-2].split(b"\0"))
        names = (before.keys() | after.keys()).difference(_SET_BY_THE_SHELL)
        # Only its own changes are kept, so that it does not undo those of a command beside it.
        if changes := {n: after.get(n) for n in names if after.get(n) != before.get(n)}:
            _save(_load() | changes)
    return status


def _load() -> _Variables:
    """How the session's variables differ from the tool's own. None stands for one that is unset."""
    try:
        with open(_SESSION, "rb") as file:
            return dict(marshal.load(file))
    except (OSError, EOFError, ValueError):
        return {}


def _save(variables: _Variables) -> None:
    draft = f"{_SESSION}-{os.getpid()}"
    try:
        with open(draft, "wb") as file:
            marshal.dump(variables, file)
        os.replace(draft, _SESSION)
    except OSError:  # The disk is full, and the command's own result matters more.
        return


def _take(path: str | bytes) -> bytes:
    """Reads and removes a file, which the command may have removed already."""
    try:
        with open(path, "rb") as file:
            os.unlink(path)
            return file.read()
    except OSError:
        return b""
