"""The two kinds of tool. Each turns a call's arguments into the JSON of its result."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import select
import sys

from . import folder, frames, layout, values
from .link import READ_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CO_COROUTINE = 0x80


class Failure(Exception):
    """Ends the call with this verdict and message, and without a traceback."""

    def __init__(self, message: str, verdict: int = frames.FAILED, status: int = 0) -> None:
        super().__init__(message)
        self.verdict = verdict
        self.status = status


class Function:
    """A Python function. If it has a `rehearse` attribute, that is called while warming."""

    def __init__(self, name: str) -> None:
        import site

        site.main()
        paths = os.environ.get("PYTHONPATH", "").split(":")
        sys.path[:0] = [layout.CODE, *filter(None, paths)]
        module, _, attribute = name.partition(":")
        self._function = getattr(__import__(module, fromlist=["_"]), attribute)
        if not callable(self._function):
            raise TypeError(f"{name} is not a function")
        self._loop: Any = None
        self._absent: dict[str, None] = {}
        inner = self._function
        while hasattr(inner, "__wrapped__"):
            inner = inner.__wrapped__
        if code := getattr(inner, "__code__", None):
            count = code.co_argcount
            first = hasattr(inner, "__self__")
            required = [*code.co_varnames[first : count - len(inner.__defaults__ or ())]]
            keywords = code.co_varnames[count : count + code.co_kwonlyargcount]
            required += [name for name in keywords if name not in (inner.__kwdefaults__ or ())]
            self._absent = dict.fromkeys(required)
            if code.co_flags & _CO_COROUTINE:
                self._await(_nothing())

    def rehearse(self) -> bytes:
        getattr(self._function, "rehearse", dict)()
        return values.encode(values.decode(b'{"a":["b",1,2.5,true]}', []))

    def __call__(self, call: dict[str, Any]) -> bytes:
        arguments = values.decode(call["arguments"], call["binary"])
        result = self._function(**{**self._absent, **arguments})
        if hasattr(result, "__await__"):
            result = self._await(result)
        try:
            return values.encode(result)
        except (TypeError, ValueError, RecursionError) as error:
            raise Failure(f"The tool's result is not JSON: {error}.", frames.UNFIT_RESULT) from None

    def _await(self, awaitable: Any) -> object:
        if not self._loop:
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(awaitable)


async def _nothing() -> None:
    pass


class Command:
    """A program that reads JSON on stdin and writes JSON on stdout."""

    def __init__(self, words: list[str], result_bytes: int) -> None:
        self._words = [_locate(word) for word in words]
        self._result_bytes = result_bytes
        name = self._words[0]
        folders = [""] if "/" in name else os.get_exec_path()
        paths = (os.path.join(folder, name) for folder in folders)
        self._program = next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), "")
        if not self._program:
            raise FileNotFoundError(f"{words[0]!r} is not an executable file in the tool's image")

    def rehearse(self) -> bytes:
        # It may not run without a call, but its pages can be read in.
        if os.access(self._program, os.R_OK):
            with open(self._program, "rb", buffering=0) as file:
                for _ in range(256):
                    file.read(READ_BYTES)
        return b"{}"

    def __call__(self, call: dict[str, Any]) -> bytes:
        context = {f"TOOLCELL_{key.upper()}": value for key, value in call["context"].items()}
        context["TRACEPARENT"] = context.pop("TOOLCELL_TRACEPARENT", "")
        context["TOOLCELL_DEADLINE"] = str(call["deadline"])
        stdin = os.memfd_create("arguments")
        folder.write_all(stdin, call["arguments"] + b"\n")
        os.lseek(stdin, 0, os.SEEK_SET)
        results, stdout = os.pipe()
        try:
            pid = os.posix_spawn(
                self._program,
                self._words,
                {**os.environ, **context},
                file_actions=[(os.POSIX_SPAWN_DUP2, stdin, 0), (os.POSIX_SPAWN_DUP2, stdout, 1)],
                setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
            )
        finally:
            os.close(stdin)
            os.close(stdout)
        output, code = self._collect(pid, results)
        os.close(results)
        if code:
            folder.write_all(1, output)
            raise _failure_of(output, code if code > 0 else 128 - code)
        return output

    def _collect(self, pid: int, results: int) -> tuple[bytes, int]:
        output = bytearray()
        exited = status = 0
        while len(output) <= self._result_bytes:
            if select.select([results], [], [], 0 if exited else 0.05)[0]:
                if data := os.read(results, READ_BYTES):
                    output += data
                    continue
                status = status if exited else os.waitpid(pid, 0)[1]
                break
            if exited:  # Something that it left running holds the pipe open.
                break
            exited, status = os.waitpid(pid, os.WNOHANG)
        return bytes(output), os.waitstatus_to_exitcode(status)


def _failure_of(output: bytes, status: int) -> Failure:
    """A command says why it failed with {"error": TEXT, "transient": BOOL} on stdout."""
    import json

    for text in (output, output.rstrip().rpartition(b"\n")[2]):
        try:
            said = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(said, dict) and isinstance(said.get("error"), str):
            verdict = frames.FAILED_FOR_NOW if said.get("transient") is True else frames.FAILED
            return Failure(said["error"], verdict, status)
    return Failure("", frames.EXITED, status)


def _locate(word: str) -> str:
    """A word that names a file in the tool's folder means that file, whatever the directory."""
    path = os.path.normpath(f"{layout.CODE}/{word}")
    return path if not word.startswith("/") and os.path.isfile(path) else word
