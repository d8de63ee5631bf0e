"""Requests are read a few at a time, and replies that nobody reads are dropped."""

import asyncio
import weakref

import pytest

from tests.calls.test_runner import until
from tests.store.test_blobs import files_of
from toolcell.v1.call_pb2 import Call
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.server import streaming
from toolcell_runtime.server.grpc import reading


class Sender:
    """One request, which arrives only once `sent` is set."""

    def __init__(self, reader, caller):
        self.is_being_read, self.sent = False, asyncio.Event()
        self.task = asyncio.create_task(reader.read(caller, self))

    async def read(self):
        self.is_being_read = True
        await self.sent.wait()
        return b"request"


async def being_read(senders):
    for _ in range(10):
        await asyncio.sleep(0)
    return [n for n, each in enumerate(senders) if each.is_being_read and not each.task.done()]


async def test_a_burst_is_read_a_few_at_a_time_and_holds_up_no_other_caller(monkeypatch):
    monkeypatch.setattr(reading, "_TURN_SECONDS", 3600)
    reader = reading.RequestReader()
    senders = [Sender(reader, caller) for caller in "a" * 20 + "b"]
    assert await being_read(senders) == [0, 1, 2, 20]
    senders[0].sent.set()
    senders[1].task.cancel()
    senders[3].task.cancel()
    assert await being_read(senders) == [2, 4, 19, 20]
    for each in senders:
        each.sent.set()
    assert {await each.task for each in senders[4:]} == {b"request"}


async def test_senders_that_stall_lose_their_turns(monkeypatch):
    monkeypatch.setattr(reading, "_TURN_SECONDS", 0.01)
    reader = reading.RequestReader()
    senders = [Sender(reader, "a") for _ in range(10)]
    await until(lambda: all(each.is_being_read for each in senders))
    for each in senders:
        each.sent.set()
        assert await each.task == b"request"


def stream_of_a_file(uploads):
    """The stream, and a weak reference to the files that it holds."""
    files = files_of({"big": bytes(3 * MIB)})
    result = CallResult(Call(call_id="c", files=files.describe(content=False)), files=files)
    replies = streaming.ReplyBuffer(lambda size: uploads.count("a", size))
    return replies.stream("c", asyncio.sleep(0, result)), weakref.ref(files)


def take(uploads, caller):
    with uploads.reserving(caller) as take:
        take(2 * MIB)


async def test_an_unread_reply_counts_against_its_caller_until_it_is_read():
    stream, _ = stream_of_a_file(uploads := streaming.Uploads(8 * MIB))
    await anext(stream)
    with pytest.raises(RequestError, match="waits to be read"):
        take(uploads, "a")
    take(uploads, "b")
    assert [reply.WhichOneof("part") async for reply in stream] == ["file", "file", "call"]
    take(uploads, "a")


async def test_a_silent_readers_files_are_dropped(monkeypatch):
    stream, files = stream_of_a_file(uploads := streaming.Uploads(8 * MIB))
    await anext(stream)
    monkeypatch.setattr(streaming, "_SILENCE_SECONDS", 0)
    await anext(stream)
    await until(lambda: files() is None)
    take(uploads, "a")
    with pytest.raises(RequestError, match="GetCall") as raised:
        await anext(stream)
    assert raised.value.metadata == {"call_id": "c"}
