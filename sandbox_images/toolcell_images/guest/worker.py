"""The process that runs the tool. The tool controls it, so its replies are never trusted.

Its first calls are warm-ups, which load the handler and touch the pages that a call needs.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import io
import marshal
import os
import sys
import time

from . import frames, handlers, layout, libc, work_folder
from .channel import READ_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# Clear of the numbers that programs pick for themselves.
REQUESTS = 200
REPLIES = 201

_GUEST = __file__.rpartition("/")[0]
_STREAMS = ("stdin", "stdout", "stderr")
_MAX_ERROR_CHARACTERS = 16_000


def main() -> None:
    pid = os.getpid()
    for fd in (REQUESTS, REPLIES):
        os.set_inheritable(fd, False)
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    sys.dont_write_bytecode = True
    sys.path.append(f"{_GUEST}/api")
    _open_streams()
    time.tzset()
    requests = _requests()
    worker = _Worker(next(requests))
    for call in requests:
        verdict, status, body = worker.answer(call)
        _flush()
        if os.getpid() != pid:  # The tool forked, and the copy came back here too.
            os._exit(status if verdict == frames.EXITED else verdict != frames.RETURNED)
        work_folder.write_all(REPLIES, frames.encode(verdict, bytes([status]), body))


class _Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        import toolcell_tool

        self._api = toolcell_tool
        self._settings = settings
        layout.CODE = settings["code"]
        self._tool: handlers.Function | handlers.Command | None = None
        self._has_served = False

    def answer(self, call: dict[str, Any]) -> tuple[int, int, bytes]:
        """The verdict, the tool's exit status if it has one, and the result or the error's text."""
        try:
            self._enter(call)
            if not (self._tool or call["warm_up"]):  # A fork that was wanted at once.
                self._warm_up()
            result = self._tool(call) if self._tool and not call["warm_up"] else self._warm_up()
        except self._api.ToolError as error:
            return frames.FAILED_FOR_NOW if error.transient else frames.FAILED, 0, _text(str(error))
        except handlers.CallFailure as error:
            return error.verdict, error.status, _text(str(error))
        except SystemExit as error:
            if isinstance(error.code, int) or error.code is None:
                return frames.EXITED, (error.code or 0) & 0xFF or bool(error.code), b""
            print(error.code, file=sys.stderr)
            return frames.EXITED, 1, b""
        except BaseException as error:
            trace = error.__traceback__
            while trace and trace.tb_frame.f_code.co_filename.startswith(_GUEST):
                trace = trace.tb_next
            sys.__excepthook__(type(error), error.with_traceback(trace), trace)
            return frames.FAILED, 0, _text(f"{type(error).__name__}: {error}".rstrip(": "))
        return frames.RETURNED, 0, result[: self._settings["result_bytes"] + 1]

    def _enter(self, call: dict[str, Any]) -> None:
        if self._has_served and any(getattr(sys, f"__{name}__").closed for name in _STREAMS):
            _open_streams()  # exit() closes stdin.
        self._has_served = not call["warm_up"]
        os.chdir(layout.WORK)
        current = self._api._current = self._api.Call()
        vars(current).update(call["context"])
        current.deadline = call["deadline"] = time.time() + call["seconds"]
        current.in_workspace = call["keep"]
        current.secrets = call["secrets"]
        for name, value in call["secrets"].items():
            if "\0" not in value:
                os.environ["TOOLCELL_SECRET_" + name.upper().replace("-", "_")] = value

    def _warm_up(self) -> bytes:
        settings = self._settings
        if not self._tool:
            for name in settings["folders"]:
                if not os.access(f"{layout.DATA}/{name}", os.R_OK):
                    raise self._api.ToolError(
                        f"The folder {name!r} is not readable by the sandbox's user "
                        f"({os.getuid()}). Let others read it: chmod -R o+rX."
                    )
            if adopt := handlers.preloaded.get((layout.CODE, settings["handler"])):
                self._tool = adopt()
                return b"{}"
            if settings["handler"]:
                self._tool = handlers.load_function(settings["handler"], settings["interface"])
            else:
                self._tool = handlers.Command(settings["command"], settings["result_bytes"])
        result = self._tool.warm_up()
        # A collection during the call need not walk, and so copy, all that was imported.
        gc.freeze()
        return result


def _requests() -> Iterator[dict[str, Any]]:
    decoder = frames.Decoder()
    while data := _read_request():
        for _, payload in decoder.feed(data):
            yield marshal.loads(payload)


def _read_request() -> bytes:
    while True:
        try:
            return os.read(REQUESTS, READ_BYTES)
        except KeyboardInterrupt:  # It was meant for a call that has just returned.
            continue


def _open_streams() -> None:
    for fd, name in enumerate(_STREAMS):
        # Output is unbuffered, since what was printed must survive a kill.
        raw = open(fd, "wb" if fd else "rb", buffering=0 if fd else -1, closefd=False)  # noqa: SIM115
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:  # The tool may have closed it, or put anything in its place.
            continue
    libc.flush_streams()


def _text(message: str) -> bytes:
    return message[:_MAX_ERROR_CHARACTERS].encode(errors="backslashreplace")
