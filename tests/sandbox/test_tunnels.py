"""Connections to a sandbox's loopback listeners. Runs on every engine."""

import asyncio
from textwrap import dedent

import pytest

from tests.sandbox.rig import run

pytestmark = pytest.mark.asyncio(loop_scope="module")

PRELUDE = """
import hashlib, os, socket, threading
from concurrent.futures import ThreadPoolExecutor
def dial(port=3128): return socket.create_connection(("127.0.0.1", port))
def read_all(connection): return connection.makefile("rb").read()
"""


async def echo(port, tunnel):
    while data := await tunnel.read():
        await tunnel.write(data)
    await tunnel.write(b"%d" % port)


async def talk(rig, code, serve):
    spec = rig.spec(ports=(3128, 3129))
    call = await rig.call(spec, {"code": PRELUDE + dedent(code)}, on_connection=serve)
    assert call.outcome == "OK", call.error + call.stderr.decode()
    return call.stdout.decode().split()


async def test_bytes_cross_whole_both_ways_with_half_close(rig):
    code = """
        data, connection = os.urandom(8 * 2**20), dial(3129)
        def send():
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        threading.Thread(target=send).start()
        print(read_all(connection) == data + b"3129")
    """
    assert await talk(rig, code, echo) == ["True"]


async def test_connections_past_the_cap_wait_their_turn(rig):
    code = """
        connections = [dial() for _ in range(100)]
        for connection in connections:
            connection.shutdown(socket.SHUT_WR)
        print(sum(read_all(connection) == b"3128" for connection in connections))
    """
    assert await talk(rig, code, echo) == ["100"]


async def test_a_stalled_connection_holds_up_only_itself_and_ends_with_the_call(rig):
    written, cancelled = 0, False

    async def serve(port, tunnel):
        nonlocal written, cancelled
        if port == 3129:
            return await echo(port, tunnel)
        try:
            while True:
                await tunnel.write(bytes(2**16))
                written += 2**16
        except asyncio.CancelledError:
            cancelled = True
            raise

    code = """
        stalled, sent = dial(), 0
        stalled.settimeout(0.5)
        try:
            while True:
                sent += stalled.send(bytes(2**16))
        except TimeoutError:
            print(sent)
        other = dial(3129)
        other.sendall(b"free")
        print(other.recv(4).decode())
        os.set_inheritable(os.dup(stalled.fileno()), True)  # Still open when the call ends.
    """
    sent, word = await talk(rig, code, serve)
    assert word == "free"
    assert 0 < int(sent) < 2**25
    assert 0 < written < 2**25
    assert cancelled


async def test_writing_to_a_tool_that_hung_up_fails(rig):
    failed = asyncio.Event()

    async def serve(port, tunnel):
        if port == 3129:
            await failed.wait()
            await tunnel.write(b"failed")
            return
        with pytest.raises(ConnectionResetError):
            while True:
                await tunnel.write(bytes(2**16))
        failed.set()

    code = "dial().close(); print(read_all(dial(3129)).decode())"
    assert await talk(rig, code, serve) == ["failed"]


async def test_a_waiting_sandbox_has_no_egress_and_no_secret(rig):
    source = dedent("""
        import socket
        from toolcell_tool import current_call

        def handle():
            reply = socket.create_connection(("127.0.0.1", 3128)).recv(5).decode()
            return {"now": [reply, current_call().secrets], "before": BEFORE}

        BEFORE = None
        BEFORE = handle()["now"]
    """)

    async def greet(port, tunnel):
        await tunnel.write(b"hello")

    async with rig.sandbox(rig.tool(source, ports=(3128,)), keep=False) as sandbox:
        call = await run(sandbox, {}, on_connection=greet, secrets={"key": "hush"})
    assert call.result == {"before": ["", {}], "now": ["hello", {"key": "hush"}]}
