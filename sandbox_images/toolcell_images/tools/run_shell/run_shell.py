"""Runs a command line in bash, or in sh where the image has no bash."""

import _signal  # type: ignore[import-not-found]
import os

from toolcell_tool import ToolError

_SHELL = "bash" if os.path.exists("/bin/bash") else "sh"
_SCRIPT = "/tmp/.toolcell/command.sh"
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # The kernel's, for one argument.


def run_shell(command: str) -> dict[str, int]:
    script = command.encode()
    if b"\0" in script:
        raise ToolError("A shell command cannot hold a NUL character.")
    if len(script) > _MAX_ARGUMENT_BYTES:
        with open(_SCRIPT, "wb") as file:
            file.write(script)
        arguments = [_SHELL, _SCRIPT]
    else:
        arguments = [_SHELL, "-c", "--", command]
    # Python ignores these two, and `yes | head` needs them back.
    restored = (_signal.SIGPIPE, _signal.SIGXFSZ)
    pid = os.posix_spawn(f"/bin/{_SHELL}", arguments, os.environ, setsigdef=restored)
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        raise SystemExit(status if status > 0 else 128 - status)
    return {"exit_code": 0}


vars(run_shell)["rehearse"] = lambda: run_shell("echo $((6 * 7))")
