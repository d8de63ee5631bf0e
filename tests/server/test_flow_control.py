"""Requests are read a few at a time, and replies that nobody reads are dropped."""

import asyncio
import random
import weakref

import pytest

from tests.calls.test_runner import until
from tests.store.test_blobs import files_of
from toolcell.v1.call_pb2 import Call
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.turns import Turns
from toolcell_runtime.server import streaming


class Sender:
    """One request, which arrives only once `sent` is set."""

    def __init__(self, turns, caller, size=1):
        self.is_being_read, self.sent = False, asyncio.Event()
        self.task = asyncio.create_task(self.read(turns, caller, size))

    async def read(self, turns, caller, size):
        end_turn = await turns.take(caller, size)
        self.is_being_read = True
        try:
            await self.sent.wait()
        finally:
            end_turn()
        return b"request"


async def being_read(senders):
    for _ in range(10):
        await asyncio.sleep(0)
    return [n for n, each in enumerate(senders) if each.is_being_read and not each.task.done()]


async def test_a_burst_is_read_a_few_at_a_time_and_holds_up_no_other_caller():
    reader = Turns(6, seconds=3600)
    senders = [Sender(reader, caller) for caller in "a" * 20 + "b"]
    assert await being_read(senders) == [0, 1, 2, 20]
    senders[0].sent.set()
    senders[1].task.cancel()
    senders[3].task.cancel()
    assert await being_read(senders) == [2, 4, 19, 20]
    for each in senders:
        each.sent.set()
    assert {await each.task for each in senders[4:]} == {b"request"}


async def test_senders_that_stall_lose_their_turns():
    reader = Turns(6, seconds=0.01)
    senders = [Sender(reader, "a") for _ in range(10)]
    await until(lambda: all(each.is_being_read for each in senders))
    for each in senders:
        each.sent.set()
        assert await each.task == b"request"


@pytest.mark.parametrize("seed", range(20))
async def test_turns_of_any_sizes_keep_to_the_capacity_and_all_end(seed):
    rng, turns = random.Random(seed), Turns(100, seconds=3600)
    asked = [(rng.choice("abc"), rng.randint(1, 50)) for _ in range(40)]
    senders = [Sender(turns, *each) for each in asked]
    while reading := await being_read(senders):
        assert sum(asked[n][1] for n in reading) <= 100
        for caller in "abc":
            assert sum(asked[n][1] for n in reading if asked[n][0] == caller) <= 50
        senders[rng.choice(reading)].sent.set()
        if rng.random() < 0.3:
            rng.choice(senders).task.cancel()
    assert all(each.task.done() for each in senders)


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
