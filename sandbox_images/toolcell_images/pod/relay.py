"""The trusted half of a sandbox pod. Standard library only.

It runs in a container of its own, from the base image, and alone holds the attach stream. The
tool's container waits on two named pipes, and starts nothing of its author's until they are opened.

- All that it writes is TLS, because the node copies a container's stdout to a log.
- It opens the pipes only once it has seen that the pod's network is cut off.
- It exits when the runtime falls silent, which ends the supervisor's input.

The runtime sends one byte (what is written before it attaches is lost) and is then the TLS server.
Inside, it sends chunks, each after a 4-byte length, with an empty one as a heartbeat. The relay
sends one line of JSON, its findings, and after that the supervisor's output.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import ssl
import stat
import sys
import threading
import time
from typing import Any

PIPES = ("/pipes/in", "/pipes/out")
BUFFER_BYTES = 256 * 1024
# Long enough for a lost SYN to be sent again.
CONNECT_SECONDS = 1.5
RECHECK_SECONDS = 15


def has_network() -> bool:
    """A kernel with tunnel modules loaded gives every namespace some interfaces that are down."""
    for _, name in socket.if_nameindex():
        try:
            with open(f"/sys/class/net/{name}/flags") as flags:
                up = int(flags.read(), 16) & 1
        except OSError:
            up = True
        if up and name != "lo":
            return True
    return False


def reached(canaries: list[tuple[str, int]]) -> str | None:
    """The first of these addresses that accepts a connection, or None."""
    with contextlib.ExitStack() as stack:
        waiting = {}
        for host, port in canaries:
            probe = stack.enter_context(
                socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
            )
            probe.setblocking(False)
            probe.connect_ex((host, port))
            waiting[probe] = f"{host}:{port}"
        deadline = time.monotonic() + CONNECT_SECONDS
        while waiting and (ready := select.select([], waiting, [], left(deadline))[1]):
            for probe in ready:
                address = waiting.pop(probe)
                with contextlib.suppress(OSError):
                    probe.getpeername()
                    return address
    return None


def left(deadline: float) -> float:
    return max(0, deadline - time.monotonic())


def inspect(settings: dict[str, Any]) -> dict[str, object]:
    findings: dict[str, object]
    findings = {"network": has_network(), "reached": None, "folder": unfit(settings["folders"])}
    if findings["network"]:
        # A policy can take hold some time after the pod has started.
        deadline = time.monotonic() + settings["policy_seconds"]
        while (address := reached(settings["canaries"])) and left(deadline):
            time.sleep(0.25)
        findings["reached"] = address
    return findings


def unfit(folders: list[str]) -> str | None:
    """A socket or a pipe is a way out, even on a read-only mount."""
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                path = os.path.join(parent, name)
                with contextlib.suppress(FileNotFoundError):
                    mode = os.lstat(path).st_mode
                    if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or name == "operator.token":
                        return path
    return None


def stay_cut_off(canaries: list[tuple[str, int]]) -> None:
    while True:
        time.sleep(RECHECK_SECONDS)
        if has_network() and (address := reached(canaries)):
            print(f"The pod can now reach {address}.", file=sys.stderr, flush=True)
            os._exit(1)


class Channel:
    """TLS over stdin and stdout."""

    def __init__(self, certificate: str, silence_seconds: int) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.load_verify_locations(cadata=certificate)
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing)
        self.silence_seconds = silence_seconds
        self.deadline = time.monotonic() + silence_seconds
        self.unsent = bytearray()
        self.chunks = bytearray()
        os.set_blocking(1, False)

    def wait(self, readers: list[int], writers: list[int]) -> tuple[list[int], list[int]]:
        readable, writable, _ = select.select(readers, writers, [], left(self.deadline))
        if not left(self.deadline) and 0 not in readable:
            sys.exit("The runtime fell silent.")
        return readable, writable

    def take(self) -> bytes:
        if not (data := os.read(0, BUFFER_BYTES)):
            sys.exit()
        self.deadline = time.monotonic() + self.silence_seconds
        return data

    def handshake(self) -> None:
        self.wait([0], [])
        self.take()
        while True:
            try:
                return self.tls.do_handshake()
            except ssl.SSLWantReadError:
                self.flush()
                self.wait([0], [])
                self.incoming.write(self.take())

    def send(self, data: bytes) -> None:
        self.tls.write(data)
        self.unsent += self.outgoing.read()

    def push(self) -> None:
        del self.unsent[: os.write(1, self.unsent)]

    def flush(self) -> None:
        self.unsent += self.outgoing.read()
        while self.unsent:
            self.wait([], [1])
            self.push()

    def receive(self) -> bytearray:
        self.incoming.write(self.take())
        with contextlib.suppress(ssl.SSLWantReadError):
            while data := self.tls.read(BUFFER_BYTES):
                self.chunks += data
        whole = bytearray()
        while len(self.chunks) >= (end := 4 + int.from_bytes(self.chunks[:4])):
            whole += self.chunks[4:end]
            del self.chunks[:end]
        return whole


def open_pipes() -> tuple[int, int]:
    os.umask(0)
    for path in PIPES:
        os.mkfifo(path, 0o666)
    # Each open returns when the tool's container has the other end.
    ends = os.open(PIPES[0], os.O_WRONLY), os.open(PIPES[1], os.O_RDONLY)
    for path in PIPES:
        os.unlink(path)
    os.set_blocking(ends[0], False)
    return ends


def pump(channel: Channel, held: bytearray, to_tool: int, from_tool: int) -> None:
    while True:
        readers = [0] * (len(held) < BUFFER_BYTES)
        readers += [from_tool] * (len(channel.unsent) < BUFFER_BYTES)
        writers = [to_tool] * bool(held) + [1] * bool(channel.unsent)
        readable, writable = channel.wait(readers, writers)
        if 1 in writable:
            channel.push()
        if to_tool in writable:
            try:
                del held[: os.write(to_tool, held)]
            except BrokenPipeError:
                held.clear()
        if 0 in readable:
            held += channel.receive()
        if from_tool in readable:
            if not (data := os.read(from_tool, BUFFER_BYTES)):
                return channel.flush()
            channel.send(data)


def main() -> None:
    settings = json.loads(sys.argv[1])
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, lambda *_: os._exit(1))
    channel = Channel(settings["certificate"], settings["silence_seconds"])
    channel.handshake()
    findings = inspect(settings)
    channel.send(json.dumps(findings).encode() + b"\n")
    # The runtime judges the findings, and sends nothing for the tool unless it accepts them.
    held = bytearray()
    while not held:
        channel.flush()
        channel.wait([0], [])
        held = channel.receive()
    threading.Thread(target=stay_cut_off, args=[settings["canaries"]], daemon=True).start()
    signal.alarm(settings["silence_seconds"])
    pipes = open_pipes()
    signal.alarm(0)
    pump(channel, held, *pipes)


if __name__ == "__main__":
    main()
