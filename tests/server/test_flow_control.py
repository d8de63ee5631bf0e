"""Requests are read a few at a time, and replies that nobody reads are dropped."""

import asyncio
import random
import weakref

import grpc
import pytest

from tests.calls.test_runner import until
from tests.store.test_blobs import files_of
from toolcell.v1 import conversations_pb2
from toolcell.v1.access_pb2 import RIGHT_CALL
from toolcell.v1.call_pb2 import Call
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.turns import Turns
from toolcell_runtime.server import streaming
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.authorization import Authorizer
from toolcell_runtime.server.grpc.dispatch import RpcDispatcher

NAME = "AppendConversation"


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


async def test_large_requests_that_are_not_calls_are_served_a_few_at_a_time():
    async def authenticate(_):
        return Caller("a", rights=frozenset([RIGHT_CALL]))

    async def append(request, caller):
        serving.append(len(request.entries[0]))
        if serving[-1] > 1:
            await release.wait()
        return conversations_pb2.AppendConversationResponse()

    serving, release, memory = [], asyncio.Event(), MemoryBudget()
    memory._copying._seconds = 3600
    dispatcher = RpcDispatcher(Authorizer(authenticate, AuthFailures(lambda *_: None)), memory)
    method = conversations_pb2.DESCRIPTOR.services_by_name["Conversations"].methods_by_name[NAME]
    handlers = {NAME: dispatcher.handler(method, append, [RIGHT_CALL])}
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("s", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:

        def send(size):
            request = conversations_pb2.AppendConversationRequest(entries=[bytes(size)])
            return channel.unary_unary(f"/s/{NAME}")(request.SerializeToString())

        large = [send(6 * MIB) for _ in range(4)]
        await until(lambda: len(serving) == 2 and memory._copying._queues)
        await send(1)
        assert serving == [6 * MIB, 6 * MIB, 1]
        release.set()
        await asyncio.gather(*large)
    await server.stop(None)
    assert len(serving) == 5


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
