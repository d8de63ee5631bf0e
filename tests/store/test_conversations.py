import asyncio

import pytest

from tests.store.calls import ODD
from tests.store.test_usage import quotas_on
from toolcell.v1 import conversations_pb2 as pb
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, unavailable
from toolcell_runtime.server.grpc.conversations import Conversations
from toolcell_runtime.store import conversations

ADA = Caller("ada")


def conversations_of(store):
    return Conversations(store.conversations, quotas_on(store))


async def append(store, expected, *entries, name=ODD, caller=ADA):
    request = pb.AppendConversationRequest(
        conversation_id=name, expected_length=expected, entries=entries
    )
    return (await conversations_of(store).AppendConversation(request, caller)).length


async def read(store, caller=ADA, **fields):
    request = pb.ReadConversationRequest(conversation_id=ODD, **fields)
    return await conversations_of(store).ReadConversation(request, caller)


async def code(attempt):
    with pytest.raises(RequestError) as raised:
        await attempt
    return raised.value.code


async def test_entries_read_back_in_order_and_are_encrypted(site, store):
    assert await append(store, 0, b"swordfish", b"") == 2
    assert await append(store, 2, b"\0\xff") == 3
    first = await read(store, page_size=2)
    last = await read(store, page_token=first.next_page_token)
    assert [*first.entries, *last.entries] == [b"swordfish", b"", b"\0\xff"]
    assert (last.length, last.next_page_token) == (3, "")
    assert (await read(store, skip=2)).entries == last.entries
    assert not (await read(store, skip=2**64 - 1)).entries
    assert b"swordfish" not in b"".join(
        d for (d,) in site.sql("SELECT data FROM conversation_entries")
    )


@pytest.mark.parametrize("length", [0, 1])
async def test_one_of_two_racing_appends_wins(length, site):
    async with site.open() as one, site.open() as two:
        if length:
            await append(one, 0, b"start")
        results = await asyncio.gather(
            append(one, length, b"one"), append(two, length, b"two"), return_exceptions=True
        )
        [loser] = [result for result in results if isinstance(result, RequestError)]
        assert (loser.code, loser.metadata) == (
            ErrorCode.ABORTED,
            {"length": f"{length + 1}"},
        )
        assert (await read(one)).entries[length:] == [b"one" if results[1] is loser else b"two"]


async def test_repeating_the_latest_append_adds_nothing(store):
    assert [await append(store, 0, b"a", b"b") for _ in range(2)] == [2, 2]
    assert await code(append(store, 2**64 - 1, b"c")) == ErrorCode.ABORTED
    assert (await read(store)).length == 2


async def test_others_cannot_read_list_or_delete_a_conversation(store):
    await append(store, 0, b"mine")
    delete = pb.DeleteConversationRequest(conversation_id=ODD)
    for other in (Caller("bob"), Caller("ada", end_user="eve")):
        assert await code(read(store, other)) == ErrorCode.NOT_FOUND
        deleting = conversations_of(store).DeleteConversation(delete, other)
        assert await code(deleting) == ErrorCode.NOT_FOUND
        page = await conversations_of(store).ListConversations(pb.ListConversationsRequest(), other)
        assert not page.conversations
    await conversations_of(store).DeleteConversation(delete, ADA)
    assert await code(read(store)) == ErrorCode.NOT_FOUND
    assert await append(store, 0, b"anew") == 1


async def test_conversations_list_by_their_last_change(store):
    for name in (ODD, "b", "c"):
        await append(store, 0, b"x", name=name)
    await append(store, 1, b"y")
    listing = conversations_of(store).ListConversations
    first = await listing(pb.ListConversationsRequest(page_size=2), ADA)
    last = await listing(pb.ListConversationsRequest(page_token=first.next_page_token), ADA)
    found = [(c.conversation_id, c.length) for c in (*first.conversations, *last.conversations)]
    assert found == [(ODD, 2), ("c", 1), ("b", 1)]


async def test_sizes_are_bounded(store, monkeypatch):
    monkeypatch.setattr(conversations, "MAX_BYTES", 5 << 20)
    await append(store, 0, bytes(4 << 20), b"small")
    assert len((await read(store)).entries) == 1
    assert await code(append(store, 2, bytes(1 << 20))) == ErrorCode.RESOURCE_EXHAUSTED
    assert await code(append(store, 2)) == ErrorCode.INVALID_ARGUMENT
    assert await code(append(store, 0, b"x", name="é" * 129)) == ErrorCode.INVALID_ARGUMENT


async def test_a_large_one_is_deleted_in_small_writes_even_if_cut_short(site, store, monkeypatch):
    monkeypatch.setattr(conversations, "PAGE_BYTES", 1)
    await store.apply_retention()
    await append(store, 0, b"a", b"b", b"c")
    write = store.database.write

    def unless_dropping(work):
        if getattr(work, "__name__", "") == "drop_some":
            raise unavailable("LEDGER_UNAVAILABLE", "")
        return write(work)

    with monkeypatch.context() as failing:
        failing.setattr(store.database, "write", unless_dropping)
        request = pb.DeleteConversationRequest(conversation_id=ODD)
        await code(conversations_of(store).DeleteConversation(request, ADA))
        assert site.sql("SELECT count(*) FROM conversation_entries") == [(2,)]
        assert await code(read(store)) == ErrorCode.NOT_FOUND
        assert await code(append(store, 0, b"new")) == ErrorCode.UNAVAILABLE
    await store.apply_retention()
    assert site.sql("SELECT count(*) FROM conversation_entries") == [(0,)]
    await append(store, 0, b"new")
    assert (await read(store)).entries == [b"new"]
