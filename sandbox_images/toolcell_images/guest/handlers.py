"""The two kinds of tool. Each turns a call's arguments into the JSON of its result."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import select
import sys

from . import fast_json, frames, layout, work_folder
from .arguments import Arguments
from .channel import READ_BYTES
from .interface import BadValue, Mismatch
from .results import Results

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CO_ASYNC = 0x80 | 0x200  # A coroutine, or an async generator.

preloaded: dict[tuple[str, str], Callable[[], Function]] = {}
"""By code folder and handler, a way to take over the tool that a fork's template has loaded."""
_site_folders: list[str] = []


class CallFailure(Exception):
    """Ends the call with this verdict and message, and without a traceback."""

    def __init__(self, message: str, verdict: int = frames.FAILED, status: int = 0) -> None:
        super().__init__(message)
        self.verdict = verdict
        self.status = status


def site_folders() -> list[str]:
    """Where the image's packages are. A fork's template finds them once for all its forks."""
    if not _site_folders:
        import site

        before = sys.path[:]
        site.main()
        _site_folders.extend(folder for folder in sys.path if folder not in before)
        sys.path[:] = before
    return _site_folders


def import_handler(name: str) -> Any:
    sys.path += site_folders()
    paths = os.environ.get("PYTHONPATH", "").split(":")
    sys.path[:0] = [layout.CODE, *filter(None, paths)]
    if name.count(":") == 2:  # "annotated:module:function", from `toolcell add python`.
        from .functions.handler import handler_for

        return handler_for(name.partition(":")[2])
    module, _, attribute = name.partition(":")
    function = getattr(__import__(module, fromlist=["_"]), attribute)
    if not callable(function):
        raise TypeError(f"{name} is not a function")
    return function


def load_function(handler: str, interface: dict[str, Any]) -> Function:
    return Function(handler.partition(":")[2], import_handler(handler), interface)


class Function:
    """A Python function, sync or async, behind the conversions of its arguments and its result.

    If it has a `rehearse` attribute, that is called during warm-up.
    """

    def __init__(self, name: str, function: Any, interface: dict[str, Any]) -> None:
        """Raises CallFailure if the function's signature does not fit the interface."""
        self._function = function
        self._loop: Any = None
        self._arguments: Any
        self._results: Any
        inner = self._function
        while hasattr(inner, "__wrapped__"):
            inner = inner.__wrapped__
        if interface.get("verbatim"):
            self._arguments = self._results = _Verbatim()
        else:
            self._convert_by_fields(name, inner, interface)
        if getattr(getattr(inner, "__code__", None), "co_flags", 0) & _CO_ASYNC:
            self._await(_nothing())

    def _convert_by_fields(self, name: str, inner: Any, interface: dict[str, Any]) -> None:
        messages, response = interface.get("messages", {}), interface.get("response")
        request = messages.get(interface.get("request"))
        try:
            self._arguments = Arguments(f"{name}()", self._function, request, messages)
            # A decorator may return something other than what the function does.
            returned = getattr(inner, "__annotations__", {}).get("return")
            if response and inner is self._function and _needs_return_check(returned):
                from . import returns

                returns.check(f"{name}()", returned, inner, response, messages)
        except Mismatch as mismatch:
            raise CallFailure(str(mismatch)) from None
        self._results = Results(response, messages)

    def warm_up(self) -> bytes:
        getattr(self._function, "rehearse", dict)()
        self._arguments.read({})
        self._results.write({})
        return fast_json.encode(fast_json.decode(b'{"a":["b",1,2.5,true]}'))

    def __call__(self, call: dict[str, Any]) -> bytes:
        try:
            positional, keywords = self._arguments.read(fast_json.decode(call["arguments"]))
        except BadValue as error:
            raise CallFailure(f"The handler was not called. {error}.") from None
        result = self._function(*positional, **keywords)
        if hasattr(result, "__await__"):
            result = self._await(result)
        if hasattr(result, "__aiter__"):
            result = self._await(_collect(result))
        try:
            return fast_json.encode(self._results.write(result))
        except BadValue as error:
            problem = str(error)
        except RecursionError:
            problem = "it holds itself, or is nested too deeply"
        raise CallFailure(f"The tool's result does not fit: {problem}.", frames.UNFIT_RESULT)

    def _await(self, awaitable: Any) -> object:
        if not self._loop:
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(awaitable)


class _Verbatim:
    """Passes a handler its arguments as one dict, and takes its result as it is."""

    def read(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [arguments], {}

    def write(self, result: Any) -> Any:
        return result


async def _nothing() -> None:
    pass


async def _collect(items: Any) -> list[Any]:
    return [item async for item in items]


def _needs_return_check(returned: Any) -> bool:
    """A dict's keys are not known until it is returned, so a check is not worth its imports."""
    if isinstance(returned, str):  # After `from __future__ import annotations`.
        return returned.partition("[")[0] != "dict" or "|" in returned.rpartition("]")[2]
    return returned is not None and getattr(returned, "__origin__", returned) is not dict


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

    def warm_up(self) -> bytes:
        # The program must not run without a call, so only load it into the page cache.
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
        work_folder.write_all(stdin, call["arguments"] + b"\n")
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
            work_folder.write_all(1, output)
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


def _failure_of(output: bytes, status: int) -> CallFailure:
    """Parses the {"error": TEXT, "transient": BOOL} that a failed command may print on stdout."""
    import json

    for text in (output, output.rstrip().rpartition(b"\n")[2]):
        try:
            report = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(report, dict) and isinstance(report.get("error"), str):
            verdict = frames.FAILED_FOR_NOW if report.get("transient") is True else frames.FAILED
            return CallFailure(report["error"], verdict, status)
    return CallFailure("", frames.EXITED, status)


def _locate(word: str) -> str:
    """Makes a word of the command absolute if it names a file in the tool's folder."""
    path = os.path.normpath(f"{layout.CODE}/{word}")
    return path if not word.startswith("/") and os.path.isfile(path) else word
