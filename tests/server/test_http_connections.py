"""Limits on connections and slow clients, on real sockets, with a stand-in for the service."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest

from tests.calls.test_runner import until
from toolcell.v1 import access_pb2, runtime_pb2
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, SetupError
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.authorization import Authorizer
from toolcell_runtime.server.http import bodies, listener, responses
from toolcell_runtime.server.http.dispatch import HttpDispatcher

LIST = b"GET /v1/tools HTTP/1.1\r\nHost: localhost\r\nAuthorization: good\r\n\r\n"
CALL = (
    b"POST /v1/tools/%b HTTP/1.1\r\nHost: localhost\r\nAuthorization: good\r\nAccept: %b\r\n"
    b"Content-Type: application/json\r\nContent-Length: 2\r\n\r\n"
)


class Service:
    def __init__(self):
        self.memory = MemoryBudget(held_bytes=2**18)
        self.started, self.ended = asyncio.Event(), asyncio.Event()

    async def ListTools(self, request, caller):
        return runtime_pb2.ListToolsResponse()

    async def Execute(self, request, caller):
        if request.tool == "faulty":
            raise ConnectionResetError("a private detail")
        self.started.set()
        try:
            await asyncio.Future()
        finally:
            self.ended.set()

    async def ExecuteStream(self, parts, caller):
        tool = (await anext(parts)).request.tool
        try:
            yield runtime_pb2.ExecuteStreamResponse(call_id="1")
            while tool == "loud":
                yield runtime_pb2.ExecuteStreamResponse(stdout=b"x" * 2**20)
            await asyncio.Future()
        finally:
            self.ended.set()


async def authenticate(credentials):
    if (name := credentials.headers.get("authorization")) not in ("good", "other"):
        raise RequestError(ErrorCode.UNAUTHENTICATED, "NO_CREDENTIAL", "No.")
    return Caller(name, rights=frozenset([access_pb2.RIGHT_CALL]))


class Port(AsyncExitStack):
    def listener(self):
        self.service = Service()
        authorizer = Authorizer(authenticate, AuthFailures(lambda *_: None))
        dispatcher = HttpDispatcher(self.service, authorizer, lambda: True)
        return listener.HttpListener(dispatcher, lambda: None, lambda: False)

    async def open(self):
        url = await self.enter_async_context(self.listener().serving("127.0.0.1:0"))
        self.number = int(url.rpartition(":")[2])

    async def send(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.number)
        self.callback(writer.close)
        writer.write(data)
        return reader, writer


@pytest.fixture
async def port():
    async with Port() as port:
        yield port


async def status(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readuntil(b"}")
    return int(head.split()[1])


async def is_closed(reader):
    with suppress(ConnectionResetError):
        return await asyncio.wait_for(reader.read(), 30) == b""
    return True


async def test_a_connection_that_shows_no_credential_is_closed(port, monkeypatch):
    monkeypatch.setattr(listener, "ANONYMOUS_SECONDS", 3)
    await port.open()
    reader, writer = await port.send(LIST)
    assert await status(reader) == 200
    refused, _ = await port.send(LIST.replace(b"good", b"bad"))
    assert await status(refused) == 401
    silent, slow = [(await port.send(data))[0] for data in (b"", LIST[:-4])]
    assert [await is_closed(each) for each in (refused, silent, slow)] == [True] * 3
    writer.write(LIST)
    assert await status(reader) == 200


async def test_strangers_make_room_for_callers_and_callers_are_bounded(port, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 4)
    await port.open()
    strangers = [(await port.send(b""))[0] for _ in range(6)]
    for _ in range(3):
        assert await status((await port.send(LIST))[0]) == 200
    assert await status((await port.send(LIST))[0]) == 429
    assert await status((await port.send(LIST.replace(b"good", b"other")))[0]) == 200
    assert all([await is_closed(each) for each in strangers])
    assert await is_closed((await port.send(LIST))[0])


@pytest.mark.parametrize("limit", ["IDLE_SECONDS", "MAX_AGE_SECONDS"])
async def test_an_idle_or_old_connection_is_closed_after_its_answer(port, monkeypatch, limit):
    monkeypatch.setattr(listener, limit, 0.2 if limit == "IDLE_SECONDS" else 0)
    await port.open()
    reader, _ = await port.send(LIST)
    assert await status(reader) == 200
    assert await is_closed(reader)


@pytest.mark.parametrize("limit", ["SILENCE_SECONDS", "WHOLE_BODY_SECONDS"])
async def test_a_body_that_does_not_come_gets_408(port, monkeypatch, limit):
    monkeypatch.setattr(bodies, limit, 0.05)
    await port.open()
    assert await status((await port.send(CALL % (b"a", b"*/*") + b"{"))[0]) == 408
    assert not port.service.started.is_set()


async def test_hanging_up_cancels_the_handler(port):
    await port.open()
    _, writer = await port.send(CALL % (b"a", b"*/*") + b"{}")
    await port.service.started.wait()
    writer.close()
    await asyncio.wait_for(port.service.ended.wait(), 30)


async def test_bodies_count_against_the_memory_budget_while_they_arrive(port):
    await port.open()
    large, held = CALL.replace(b"Length: 2", b"Length: 100000"), port.service.memory._held._held
    _, holder = await port.send(large % (b"a", b"*/*") + b" " * 90_000)
    await until(lambda: held.total() == 90_000)
    another = large % (b"faulty", b"*/*") + b" " * 100_000
    assert await status((await port.send(another))[0]) == 429
    assert await status((await port.send(CALL % (b"faulty", b"*/*") + b"{}"))[0]) == 500
    holder.close()
    await until(lambda: not held)
    assert await status((await port.send(another))[0]) == 500


async def test_a_client_that_stops_reading_is_disconnected(port, monkeypatch):
    monkeypatch.setattr(responses, "STALL_SECONDS", 0.1)
    await port.open()
    await port.send(CALL % (b"loud", b"text/event-stream") + b"{}")
    await asyncio.wait_for(port.service.ended.wait(), 30)


async def test_a_quiet_stream_gets_comments(port, monkeypatch):
    monkeypatch.setattr(responses, "HEARTBEAT_SECONDS", 0.01)
    await port.open()
    reader, _ = await port.send(CALL % (b"quiet", b"text/event-stream") + b"{}")
    assert b"event: call_id" in await asyncio.wait_for(reader.readuntil(b"\n:\n\n"), 30)


async def test_a_fault_is_logged_and_not_shown(port, caplog):
    await port.open()
    reader, _ = await port.send(CALL % (b"faulty", b"*/*") + b"{}")
    answer = await reader.readuntil(b"}")
    assert b"RUNTIME_FAULT" in answer
    assert b"private" not in answer
    assert "a private detail" in caplog.text


async def test_a_port_that_is_in_use_is_a_setup_error(port):
    await port.open()
    with pytest.raises(SetupError, match="in use"):
        await port.enter_async_context(port.listener().serving(f"127.0.0.1:{port.number}"))
