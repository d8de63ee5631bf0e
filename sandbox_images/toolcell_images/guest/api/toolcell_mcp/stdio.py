"""Runs a server as a child process, and exchanges lines of JSON with it."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import time
from collections import deque

from .transport import MAX_MESSAGE_BYTES, ConnectionLost, Json, messages_in, too_large

_READ_BYTES = 1 << 16
_LOG_BYTES_IN_ERROR = 2000
_POLL_SECONDS = 0.25
_NPM_PREFIX = "/opt/npm"


class StdioTransport:
    """One server process. Its log goes to this process's stderr during a call."""

    def __init__(self, command: list[str], environment: dict[str, str], folder: str) -> None:
        command, pipe = _without_npx(command), subprocess.PIPE
        try:
            self._process = process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd=folder
            )
        except OSError as error:
            raise ConnectionLost(
                f"The MCP server could not be started: {error.filename}: {error.strerror}."
            ) from None
        assert process.stdin and process.stdout and process.stderr
        self._stdin, self._stdout = process.stdin.fileno(), process.stdout.fileno()
        self._stderr = process.stderr.fileno()
        # All three are served together, or a server that logs while it reads a long request would
        # wait for this process, which would wait for the server.
        for fd in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(fd, False)
        self._readable = [self._stdout, self._stderr]
        self._unsent, self._line = bytearray(), bytearray()
        self._received: deque[Json] = deque()
        self._log = b""
        self._in_call = False

    def send(self, message: Json) -> None:
        self._unsent += json.dumps(message, separators=(",", ":")).encode() + b"\n"
        self._write()

    def receive(self, deadline: float) -> Json | None:
        while not self._received:
            if self._stdout not in self._readable:
                raise self._exited()
            if (left := deadline - time.time()) <= 0:
                return None
            writable = [self._stdin] if self._unsent else []
            ready, _, _ = select.select(self._readable, writable, [], min(left, _POLL_SECONDS))
            self._write()
            for fd in ready:
                self._read(fd)
            # A process that the server started may hold its pipes open.
            if not ready and self._process.poll() is not None:
                raise self._exited()
        return self._received.popleft()

    def begin_call(self) -> None:
        self._in_call = True

    def end_call(self) -> None:
        self._read(self._stderr)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def end_of_log(self) -> str:
        """A sentence that quotes the end of the server's stderr. Empty if it wrote none."""
        self._read(self._stderr)
        log = self._log.decode(errors="backslashreplace").strip()
        return f" Its stderr ends with:\n{log}" if log else ""

    def _write(self) -> None:
        try:
            if self._unsent:
                del self._unsent[: os.write(self._stdin, self._unsent)]
        except BlockingIOError:
            return
        except BrokenPipeError:  # The server's exit is noticed when its output ends.
            self._unsent.clear()

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._readable = [each for each in self._readable if each != fd]
        elif fd == self._stderr:
            self._write_log(data)
        else:
            self._line += data
            if len(self._line) > MAX_MESSAGE_BYTES:
                raise too_large()
            if b"\n" in data:
                *lines, self._line = self._line.split(b"\n")
                for line in lines:
                    self._parse(line)

    def _parse(self, line: bytearray) -> None:
        try:
            messages = messages_in(json.loads(line))
        except (ValueError, RecursionError):
            messages = []
        self._received.extend(messages)
        if not messages and line.strip():  # Many servers print a banner or a log line to stdout.
            self._write_log(bytes(line) + b"\n")

    def _write_log(self, data: bytes) -> None:
        self._log = (self._log + data)[-_LOG_BYTES_IN_ERROR:]
        while self._in_call and data:
            data = data[os.write(2, data) :]

    def _exited(self) -> ConnectionLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        ended = "closed its stdout" if status is None else f"exited with status {status}"
        return ConnectionLost(f"The MCP server {ended}.{self.end_of_log()}")


def _without_npx(command: list[str]) -> list[str]:
    """Runs an installed package's program directly, since npx would first ask the registry."""
    launcher, package, *arguments = [*command, ""] if len(command) < 2 else command
    manifest = f"{_NPM_PREFIX}/lib/node_modules/{package}/package.json"
    if launcher != "npx" or not os.path.isfile(manifest):
        return command
    with open(manifest, "rb") as file:
        programs = json.load(file).get("bin")
    name = package.rpartition("/")[2]
    if isinstance(programs, dict) and name not in programs:
        name = next(iter(programs), name)
    return [f"{_NPM_PREFIX}/bin/{name}", *arguments]
