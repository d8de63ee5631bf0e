import asyncio
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.egress.servers import reply
from tests.egress.tunnels import Tunnel, parse, policy_for, request, talk


def ways(server, host=None):
    host = host or server.host
    return [(request(f"http://{host}/a"),), (request(host, method="CONNECT"), request("/a"))]


async def test_with_no_grant_nothing_is_reached_or_looked_up(server):
    lookups = []
    policy = policy_for(lookups=lookups)
    for pieces in (*ways(server), *ways(server, f"leak.test:{server.port}")):
        broker = policy.open()
        response = parse(await talk(broker, policy.ports[0], *pieces))
        assert response.status == 403
        assert "not among the hosts granted" in response.reason
        assert broker.refusals() == response.reason == response.read().decode()
        assert [(each.allowed, each.port) for each in broker.connections] == [(False, server.port)]
    assert await talk(policy.open(), server.port, request("/")) == b""
    assert server.requests == lookups == []


async def test_a_granted_host_is_reached_and_recorded(server):
    policy = policy_for(hosts=[server.host])
    attempts = [(policy.ports[0], *pieces) for pieces in ways(server)]
    for attempt in (*attempts, (policy.ports[1], request("/a"))):
        broker = policy.open()
        assert b'"target": "/a"' in await talk(broker, *attempt)
        [record] = broker.connections
        assert (record.allowed, record.address, record.reason) == (True, "127.0.0.1", "")
        assert record.bytes_sent > 20 and record.bytes_received > 50


async def test_a_name_is_resolved_once_and_its_private_address_needs_a_grant(server):
    for networks, status in (((), 403), (["127.0.0.0/8"], 200)):
        lookups = []
        policy = policy_for(lookups=lookups, hosts=[f"*.api.test:{server.port}"], networks=networks)
        raw = await talk(
            policy.open(), policy.ports[0], request(f"http://A.api.test.:{server.port}")
        )
        assert (parse(raw).status, lookups) == (status, ["a.api.test"])
    [seen] = server.requests
    assert seen.headers["Host"] == f"a.api.test:{server.port}"


async def test_each_request_on_a_kept_connection_is_checked(server):
    policy = policy_for(hosts=[server.host])
    granted, other = request(f"{server.url}/"), request(f"http://other.test:{server.port}/")
    raw = await talk(policy.open(), policy.ports[0], granted + granted + other)
    assert (raw.count(b"HTTP/1.1 200"), raw.count(b"HTTP/1.1 403")) == (2, 1)
    assert len({seen.peer_port for seen in server.requests}) == 1


async def test_a_body_is_passed_on_in_either_framing(server):
    policy = policy_for(hosts=[server.host])
    for headers, body in (
        (["Content-Length: 5", "Connection: content-length", "Expect: 100-continue"], "hello"),
        (["Transfer-Encoding: chunked"], "2\r\nhe\r\n3;x=y\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n"),
    ):
        await talk(
            policy.open(), policy.ports[0], request(server.url, *headers, method="POST"), body
        )
    assert [seen.body for seen in server.requests] == [b"hello", b"hello"]


@pytest.mark.parametrize(
    "headers",
    [
        ["Content-Length: 5", "Transfer-Encoding: chunked"],
        ["Content-Length: 5", "Content-Length: 6"],
        ["Content-Length: +5"],
        ["Transfer-Encoding: gzip, chunked"],
        ["Transfer-Encoding : chunked"],
        ["X: a\rTransfer-Encoding: chunked"],
        ["Host: second"],
    ],
)
async def test_ambiguous_framing_never_reaches_the_server(server, headers):
    policy = policy_for(hosts=[server.host])
    broker = policy.open()
    text = request(server.url, *headers, method="POST", body="0\r\n\r\n")
    assert parse(await talk(broker, policy.ports[0], text)).status == 403
    assert server.requests == []
    assert [each.allowed for each in broker.connections] == [False]


async def test_an_endless_head_is_refused():
    policy = policy_for()
    raw = await talk(policy.open(), policy.ports[0], "GET / HTTP/1.1\r\nX: ", *["a" * 9999] * 99)
    assert "too long" in parse(raw).reason


async def test_connections_are_capped_and_so_is_their_record(server):
    policy = policy_for(hosts=[server.host], max_connections=2)
    broker = policy.open()
    statuses = [
        parse(await talk(broker, policy.ports[0], request(server.url))).status for _ in range(6)
    ]
    assert statuses == [200, 200, 403, 403, 403, 403]
    assert len(broker.connections) == 3
    assert broker.refusals() == "max_connections (2) was reached; 4 more refused."


async def test_an_open_connection_ends_with_the_call():
    accepted = asyncio.Queue()
    async with await asyncio.start_server(
        lambda *ends: accepted.put_nowait(ends), "127.0.0.1"
    ) as server:
        policy = policy_for(hosts=[f"127.0.0.1:{server.sockets[0].getsockname()[1]}"])
        broker = policy.open()
        task = asyncio.create_task(broker.serve(policy.ports[1], Tunnel(b"x", stay_open=True)))
        reader, writer = await accepted.get()
        assert await reader.read(1) == b"x"
        task.cancel()
        await asyncio.wait([task])
        assert await reader.read() == b""
        writer.close()
    assert broker.connections[0].end_unix_nano


@pytest.mark.parametrize(("mib", "cut"), [(1, True), (3, False)])
async def test_bytes_are_capped(server, mib, cut):
    server.routes["/a"] = reply(bytes(2 << 20))
    policy = policy_for(hosts=[server.host], max_traffic_mib=mib)
    for pieces in ways(server):
        broker = policy.open()
        received = len(await talk(broker, policy.ports[0], *pieces))
        assert received < (1 << 20) + 200 if cut else received > 2 << 20
        assert ("max_traffic_mib" in broker.refusals()) == cut


async def test_a_server_that_is_down_is_a_reason():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        policy = policy_for(hosts=[host])
        response = parse(
            await talk(policy.open(), policy.ports[0], request(host, method="CONNECT"))
        )
    assert (response.status, "ConnectionRefused" in response.reason) == (502, True)


EDITS = st.lists(
    st.tuples(
        st.integers(0, 160),
        st.integers(0, 4),
        st.binary(max_size=3)
        | st.sampled_from(
            [
                *(b"\r\n", b"\n", b" ", b"@", b"#", b"/../", b"%2e", b":", b"?", b"HTTP/1.0"),
                *(b"\r\nContent-Length: 3", b"\r\nTransfer-Encoding: chunked", b"HEAD", b"CONNECT"),
                *(b"\r\nUpgrade: h2c", b"\r\nExpect: 100-continue", b"\r\nConnection: close"),
            ]
        ),
    ),
    max_size=3,
)


def edited(text, edits):
    data = text.encode()
    for at, length, insert in edits:
        data = data[:at] + insert + data[at + length :]
    return data


@settings(max_examples=400)
@given(edits=EDITS, seed=st.integers(0, 3), cut=st.integers(0, 200))
async def test_no_mutated_request_gets_past_the_rules(server, edits, seed, cut):
    upstream = {"url": f"{server.url}/v1", "paths": ["/open/*"], "methods": ["GET", "POST"]}
    policy = policy_for({"upstreams": {"api": upstream}}, upstreams=["api"])
    chunked = {"method": "POST", "body": "1\r\na\r\n0\r\n\r\n"}
    port, text = [
        (policy.ports[1], request("/v1/open/a?b=c") + request("/v1/closed")),
        (policy.ports[1], request("/v1/open/a", "Transfer-Encoding: chunked", **chunked) * 2),
        (policy.ports[0], request(f"http://127.0.0.1:{policy.ports[1]}/v1/open/a") * 2),
        (policy.ports[0], request(server.host, method="CONNECT") + request("/v1/closed")),
    ][seed]
    data = edited(text, edits)
    await talk(policy.open(), port, data[:cut], data[cut:])
    while server.requests:
        seen = server.requests.pop()
        assert seen.method in ("GET", "POST")
        assert seen.target.partition("?")[0].rpartition("/")[0] == "/v1/open"


@settings(max_examples=200)
@given(edits=EDITS, method=st.sampled_from(["GET", "HEAD"]), brokered=st.booleans())
async def test_no_mutated_response_breaks_the_broker(server, edits, method, brokered):
    text = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nX: y\r\n\r\n5\r\nhello\r\n0\r\n\r\n"
    server.routes["/"] = [edited(text, edits), None]
    config = {"upstreams": {"api": {"url": server.url}}}
    policy = policy_for(config, **{"upstreams": ["api"]} if brokered else {"hosts": [server.host]})
    target = f"http://127.0.0.1:{policy.ports[1] if brokered else server.port}/"
    raw = await talk(policy.open(), policy.ports[0], request(target, method=method))
    assert raw.startswith(b"HTTP/1.1 ")
