"""The address rules, as pure functions: nothing here resolves or connects."""

import contextlib
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_runtime.egress.addresses import (
    Allowlist,
    is_public,
    parse_host_pattern,
    parse_host_port,
)
from toolcell_runtime.egress.connections import checked_addresses
from toolcell_runtime.egress.usage import EgressError


@pytest.mark.parametrize(
    ("spelling", "host"),
    [
        *(
            (spelling, "127.0.0.1")
            for spelling in (
                *("127.0.0.1.", "127.1", "2130706433", "0x7F000001", "0177.0.0.1", "0x7f.0.1"),
                *("[::ffff:127.0.0.1]", "[0:0:0:0:0:FFFF:7f00:1]", "１２７。０。０。１"),
            )
        ),
        ("[0:0::0001]", "::1"),
        ("API.Example.COM.", "api.example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
    ],
)
def test_every_spelling_has_one_canonical_host(spelling, host):
    assert parse_host_port(f"{spelling}:80").host == host


@pytest.mark.parametrize(
    "text",
    [
        *("a.example", "a.example:0", "a.example:65536", "a..example:1", ":80", "a.example:８０"),
        *("u@a.example:1", "a.example/x:1", "a.example\n:1", "a\0.example:1", "a b:1", "*:1"),
        *("1.2.3.4.5:1", "256.1.1.1:1", "[fe80::1%eth0]:1", "::1:80", "*.1.2.3.4:1", "a.*.b:1"),
        "https://a.example:443",
    ],
)
def test_a_malformed_host_is_refused(text):
    with pytest.raises(ValueError):
        parse_host_pattern(text)


@given(st.text() | st.text("0123456789abcfx.:[]-。", max_size=20))
def test_a_canonical_host_parses_to_itself(text):
    endpoint = None
    with contextlib.suppress(ValueError):
        endpoint = parse_host_port(text, 80)
    if endpoint:
        assert parse_host_port(str(endpoint)) == endpoint
        assert endpoint.address is None or str(endpoint.address) == endpoint.host


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "10.1.2.3", "100.100.100.200", "127.9.9.9", "169.254.169.254", "172.31.0.1"),
        *("192.168.0.1", "192.0.0.192", "168.63.129.16", "224.0.0.1", "255.255.255.255"),
        *("::", "::1", "::10.0.0.1", "::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1"),
        *("2002:a00:1::", "2001::1", "fd00:ec2::254", "fe80::1", "fec0::1", "ff02::1"),
    ],
)
def test_an_internal_address_is_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize(
    "address", ["11.0.0.1", "172.32.0.1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1", "2600::1"]
)
def test_an_ordinary_address_is_public(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize(
    ("host", "covered"),
    [
        ("a.example.com:443", True),
        ("a.b.example.com:443", True),
        ("example.com:443", False),
        ("badexample.com:443", False),
        ("a.example.com.bad:443", False),
        ("a.example.com:80", False),
    ],
)
def test_a_wildcard_covers_only_names_under_its_domain(host, covered):
    assert parse_host_pattern("*.example.com:443").covers(parse_host_port(host)) == covered


async def check(answers, hosts=(), networks=()):
    async def resolve(host):
        return [ip_address(answer) for answer in answers]

    granted = tuple(map(parse_host_pattern, ("db.test:5432", *hosts)))
    allowlist = Allowlist(granted, tuple(map(ip_network, networks)))
    return [str(address) for address in await checked_addresses(granted[0], allowlist, resolve)]


async def test_a_granted_name_leads_to_a_private_address_only_if_that_is_granted():
    assert await check(["10.0.0.5"], hosts=["10.0.0.5:5432"]) == ["10.0.0.5"]
    assert await check(["10.0.0.5"], networks=["10.0.0.0/24"]) == ["10.0.0.5"]
    assert await check(["10.0.0.5", "11.0.0.1"]) == ["11.0.0.1"]
    for grant in ({}, {"hosts": ["10.0.0.5:80"]}, {"networks": ["10.0.1.0/24"]}):
        with pytest.raises(EgressError, match="private"):
            await check(["10.0.0.5", "::ffff:10.0.0.5"], **grant)
