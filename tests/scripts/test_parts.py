import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_runtime.calls.admission import Admission, Ticket
from toolcell_runtime.calls.config import QueueConfig
from toolcell_runtime.calls.scripts import messages
from toolcell_runtime.calls.scripts.replay import Replay
from toolcell_runtime.core.errors import RequestError

VALID = b'{"op":"call","tool":"t","arguments":{"a":["x",1.5]},"files":{"f":"aGk="}}'
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
DAMAGED = st.builds(
    lambda at, cut, put: VALID[:at] + put + VALID[at + cut :],
    st.integers(0, len(VALID)),
    st.integers(0, 3),
    st.binary(max_size=3),
)
MISTYPED = st.builds(
    lambda key, value: json.dumps(json.loads(VALID) | {key: value}).encode(),
    st.sampled_from(["op", "tool", "arguments", "files", "caller"]),
    JSON,
)


@given(DAMAGED | MISTYPED)
def test_any_request_is_read_as_json_reads_it_or_refused(data):
    try:
        request = messages.decode(data)
    except RequestError as error:
        assert error.reason == "MALFORMED_REQUEST"
    else:
        assert request.tool == json.loads(data)["tool"]
        assert json.loads(bytes(request.arguments).decode()) == json.loads(data)["arguments"]


def test_a_request_that_is_nested_too_deeply_is_refused():
    assert messages.decode(VALID).files == {"f": b"hi"}
    with pytest.raises(RequestError):
        messages.decode(VALID.replace(b"1.5", b"[" * 100_000 + b"]" * 100_000))


@given(st.lists(st.binary(max_size=20), max_size=4), st.integers(1, 9))
def test_messages_are_read_whole_however_they_are_cut(sent, step):
    stream = b"".join(len(each).to_bytes(4) + each for each in sent)
    pieces = iter([stream[start : start + step] for start in range(0, len(stream), step)])

    class Tunnel:
        async def read(self):
            return next(pieces, b"")

    async def read_all():
        reader = messages.Reader(Tunnel())
        assert [await reader.read(await reader.next_length()) for _ in sent] == sent
        with pytest.raises(ConnectionError):
            await reader.next_length()

    asyncio.run(read_all())


async def test_a_replay_gives_equal_calls_in_order_and_holds_new_ones_until_the_last():
    replay = Replay([(b"a", "1"), (b"b", "2"), (b"a", "3")], [])
    assert [replay.take(each) for each in (b"a", b"a", b"a")] == ["1", "3", None]
    assert not await replay.catch_up(0.001)
    held = asyncio.create_task(replay.catch_up(60))
    await asyncio.sleep(0)
    assert not held.done() and replay.take(b"b") == "2" and await held


async def test_a_script_that_fills_the_runtime_lends_its_place_to_one_call_at_a_time():
    gate = Admission(QueueConfig(max_running=1, max_queued=1, memory_mib=100), 0)
    await gate.enter(script := Ticket("a", 100))
    calls = [Ticket("a", 50, script=script) for _ in range(3)]
    other, *waits = (asyncio.create_task(gate.enter(each)) for each in (Ticket("b", 1), *calls))
    for place, call in enumerate(calls):
        await waits[place]
        assert not any(each.done() for each in (other, *waits[place + 1 :]))
        gate.leave(call)
    gate.leave(script)
    await other
    assert (gate.running, gate.queued) == (1, 0)
