"""A template: the privileged process that sandboxes are forked from.

The rules it keeps:
- It reads only the carrier's requests, which hold numbers and limits. No byte of a call or of an
  author's code is ever in its memory, so none can be in a later sandbox's.
- A fork runs nothing but `Jailer.enter` until its jail is closed. If any step fails, it exits.
- Each START gets one ENDED, after the sandbox's processes and cgroups are gone.
- The first template is the container's PID 1. It exits when the carrier does, or when another
  template fails, and the kernel then ends every sandbox.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import select
import sys
from _struct import unpack

from .. import frames, supervisor
from ..worker_process import exit_code_of
from . import carrier, kernel, messages, preload
from .jail import Jailer, become_user

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

# Not the sandboxes' user, so that it shares no per-user limit with them.
_CARRIER_USER = 65533
_CONFIGURE_WAIT_SECONDS = 600
_JAIL_FAILED_STATUS = 125
_DESCRIPTORS_BYTES = _socket.CMSG_SPACE(8)


def main() -> None:
    # An engine that is killed as it starts a container forgets it, and never closes its stream.
    if not select.select([0], [], [], _CONFIGURE_WAIT_SECONDS)[0]:
        raise SystemExit("No runtime spoke to this helper.")
    requests, carriers_end = _socket.socketpair()
    carriers_reports, reports = os.pipe()

    def carry() -> None:
        requests.close()
        become_user(_CARRIER_USER)
        carrier.Carrier(carriers_end, carriers_reports).serve()

    if not os.fork():
        _run_and_exit(carry)
    carriers_end.close()
    os.close(carriers_reports)
    with open(os.devnull, "r+b", buffering=0) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    settings = marshal.loads(_receive(requests)[2])
    try:
        template = Template(Jailer(settings["denied_calls"]), requests, reports)
        template.try_jail(settings["jail"])
    except OSError as error:
        raise SystemExit(str(error)) from None
    preload.guest()
    os.write(reports, messages.encode(messages.PONG))
    template.serve()


class Template:
    """Starts, kills and reaps sandboxes, as the carrier asks."""

    def __init__(self, jailer: Jailer, requests: _socket.socket, reports: int) -> None:
        self._jailer = jailer
        self._cgroups = jailer.cgroups
        self._requests = requests
        self._reports = reports
        self._numbers: dict[int, int] = {}
        """Each sandbox's number, by the id of its first process."""
        self._pids: dict[int, int] = {}

    def try_jail(self, jail: dict[str, Any]) -> None:
        """Raises OSError unless this host lets every part of a jail be applied."""
        self._cgroups.create(b"trial", jail)
        if not (pid := self._jailer.fork()):
            _run_and_exit(lambda: self._enter_jail(b"trial", jail))
        if os.waitpid(pid, 0)[1]:
            raise OSError("A trial sandbox failed.")
        self._cgroups.ran_out_of_memory(b"trial")
        self._cgroups.remove(b"trial")

    def serve(self) -> NoReturn:
        exits, self._wake = os.pipe2(os.O_NONBLOCK)
        _signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        waiting = select.poll()
        waiting.register(exits, select.POLLIN)
        waiting.register(self._requests, select.POLLIN)
        # A collection in a sandbox need not walk, and so copy, what the template has loaded.
        gc.freeze()
        while True:
            for fd, _ in waiting.poll():
                if fd == exits:
                    os.read(exits, 4096)
                    self._reap()
                else:
                    self._handle(*_receive(self._requests))

    def _handle(self, kind: int, number: int, body: bytes, descriptors: tuple[int, ...]) -> None:
        if kind == messages.START:
            self._start(number, marshal.loads(body), *descriptors)
        elif kind == messages.KILL and number in self._pids:
            os.kill(self._pids[number], _signal.SIGKILL)
        elif kind == messages.PING:
            os.write(self._reports, messages.encode(messages.PONG))
        elif kind == messages.ADD_TEMPLATE and not os.fork():
            _run_and_exit(lambda: self._become_template(*descriptors))
        for fd in descriptors:
            os.close(fd)

    def _become_template(self, fd: int) -> None:
        """The new template reads what to preload itself, so that this one's forks never hold it."""
        self._requests.close()
        requests = _socket.socket(fileno=fd)
        kernel.unshare(kernel.NEW_MOUNTS)
        kernel.mount(b"tmpfs", b"/tmp", b"tmpfs", kernel.INERT)
        preload.load(marshal.loads(_receive(requests)[2]))
        kernel.unmount(b"/tmp")
        Template(self._jailer, requests, self._reports).serve()

    def _start(self, number: int, jail: dict[str, Any], channel: int, stderr: int) -> None:
        name = b"%d" % number
        try:
            self._cgroups.create(name, jail)
            pid = self._jailer.fork()
        except OSError as error:
            os.write(stderr, str(error).encode())
            self._report_end(number, messages.JAIL_FAILED, False)
            return
        if not pid:
            _run_and_exit(lambda: self._become_sandbox(name, jail, channel, stderr))
        self._numbers[pid], self._pids[number] = number, pid

    def _become_sandbox(self, name: bytes, jail: dict[str, Any], channel: int, stderr: int) -> None:
        _signal.set_wakeup_fd(-1)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        os.dup2(channel, 0)
        os.dup2(channel, 1)
        os.dup2(stderr, 2)
        self._enter_jail(name, jail)
        preload.install_files()
        supervisor.main()

    def _enter_jail(self, name: bytes, jail: dict[str, Any]) -> None:
        try:
            self._jailer.enter(name, jail)
        except OSError as error:
            os.write(2, f"{error}\n".encode())
            os._exit(_JAIL_FAILED_STATUS)

    def _reap(self) -> None:
        """The kernel lets PID 1 of a namespace be reaped only once all its processes are gone."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            code = exit_code_of(status)
            if number := self._numbers.pop(pid, 0):
                del self._pids[number]
                out_of_memory = self._cgroups.ran_out_of_memory(b"%d" % number)
                failed = code == _JAIL_FAILED_STATUS
                self._report_end(number, messages.JAIL_FAILED if failed else code, out_of_memory)
            elif code:
                raise SystemExit(f"A template or the carrier ended with status {code}.")

    def _report_end(self, number: int, code: int, out_of_memory: bool) -> None:
        self._cgroups.remove(b"%d" % number)
        report = messages.EXIT.pack(code, out_of_memory)
        os.write(self._reports, messages.encode(messages.ENDED, number, report))


def _receive(requests: _socket.socket) -> tuple[int, int, bytes, tuple[int, ...]]:
    """A request's kind, number, body and descriptors. Exits if the carrier has hung up."""
    header, attached, _, _ = requests.recvmsg(
        frames.HEADER.size, _DESCRIPTORS_BYTES, _socket.MSG_WAITALL
    )
    if not header:
        os._exit(0)
    kind, length = frames.HEADER.unpack(header)
    payload = b""
    while len(payload) < length:  # A signal can cut a read short.
        payload += requests.recv(length - len(payload)) or os._exit(0)
    packed = attached[0][2] if attached else b""
    return kind, *messages.split(payload), unpack(f"{len(packed) // 4}i", packed)


def _run_and_exit(work: Callable[[], object]) -> NoReturn:
    """For a forked child, which must never return into its parent's loop."""
    try:
        work()
        os._exit(0)
    except BaseException:
        sys.__excepthook__(*sys.exc_info())
    finally:
        os._exit(1)
