"""Parses and classifies hosts and addresses, without I/O. The value checked is the one dialled."""

import re
import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_AUTHORITY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[^\[\]:]+)(?::([0-9]{1,5}))?")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")

# The runtime's own machine, and clouds' metadata services. Granting a wider range excludes these.
_SENSITIVE = (
    ip_network("0.0.0.0/8"),
    ip_network("100.100.100.200/32"),
    ip_network("127.0.0.0/8"),
    ip_network("168.63.129.16/32"),  # Azure's host agent, in public address space
    ip_network("169.254.0.0/16"),
    ip_network("::/127"),
    ip_network("fd00:ec2::/32"),
    ip_network("fe80::/10"),
)
# Listed here because ipaddress.is_global differs between Python's patch releases.
_NOT_PUBLIC = (
    *_SENSITIVE,
    ip_network("10.0.0.0/8"),
    ip_network("100.64.0.0/10"),
    ip_network("172.16.0.0/12"),
    ip_network("192.0.0.0/24"),
    ip_network("192.0.2.0/24"),
    ip_network("192.88.99.0/24"),
    ip_network("192.168.0.0/16"),
    ip_network("198.18.0.0/15"),
    ip_network("198.51.100.0/24"),
    ip_network("203.0.113.0/24"),
    ip_network("224.0.0.0/3"),
    ip_network("2001::/23"),
    ip_network("2001:db8::/32"),
    ip_network("2002::/16"),
    ip_network("3fff::/20"),
)
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")


@dataclass(frozen=True, slots=True)
class HostPort:
    """A canonical host and a port. In a grant, the host may start with "*."."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def wildcard(self) -> bool:
        return self.host.startswith("*.")

    @property
    def address(self) -> Address | None:
        """The host, if it is an address and not a name."""
        if ":" in self.host or self.host.rpartition(".")[2].isdigit():
            return ip_address(self.host)
        return None

    @property
    def loopback(self) -> bool:
        address = self.address
        return address.is_loopback if address else self.host == "localhost"

    def covers(self, other: "HostPort") -> bool:
        if self.port != other.port:
            return False
        return other.host.endswith(self.host[1:]) if self.wildcard else self.host == other.host


def parse_host_port(text: str, default_port: int | None = None) -> HostPort:
    """Parses "host:port" into its canonical form. Raises ValueError."""
    match = _AUTHORITY.fullmatch(text) if len(text) <= 300 else None
    if match is None:
        raise ValueError(f'{text[:80]!r} is not "host:port"')
    port = int(match[2]) if match[2] else default_port
    if port is None or not 0 < port < 65536:
        raise ValueError(f'{text[:80]!r} needs a port from 1 to 65535, as in "example.com:443"')
    try:
        return HostPort(_canonical(match[1]), port)
    except (ValueError, OSError):
        raise ValueError(f"{match[1][:80]!r} is not a host name or an address") from None


def parse_host_pattern(text: str) -> HostPort:
    """As parse_host_port, and also "*.example.com:443" for every name under a domain."""
    if "://" in text:
        raise ValueError(f'{text[:80]!r} is a URL; write "host:port", as in "example.com:443"')
    endpoint = parse_host_port(text.removeprefix("*."))
    if not text.startswith("*."):
        return endpoint
    if endpoint.address is not None:
        raise ValueError(f'{text!r}: "*." goes before a domain, not an address')
    return HostPort(f"*.{endpoint.host}", endpoint.port)


def check_written_in_full(text: str, endpoint: HostPort) -> None:
    """Rejects a shortened address: "192.168.1" is a typo, and must not grant 192.168.0.1."""
    written = text.partition(":")[0].removesuffix(".")
    if endpoint.address and not text.startswith("[") and written != endpoint.host:
        raise ValueError(
            f"{written!r} would be read as {endpoint.host}: write an address as four plain numbers"
        )


def _canonical(host: str) -> str:
    if host.startswith("["):
        return str(unmapped(IPv6Address(host[1:-1])))
    if not host.isascii():
        import idna

        host = idna.encode(host, uts46=True).decode()
    host = host.lower().removesuffix(".")
    if len(host) > 253 or not _NAME.fullmatch(host):
        raise ValueError(host)
    # Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses, so they must not pass as names.
    if _NUMBER.fullmatch(host.rpartition(".")[2]):
        return str(IPv4Address(socket.inet_aton(host)))
    return host


def unmapped(address: Address) -> Address:
    """Converts ::ffff:a.b.c.d to a.b.c.d, which is how the kernel treats it."""
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def is_public(address: Address) -> bool:
    address = unmapped(address)
    if address in _NAT64:
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return not any(address in network for network in _NOT_PUBLIC)


@dataclass(frozen=True, slots=True)
class Allowlist:
    """The hosts that a tool may connect to, and the private networks that they may resolve to."""

    endpoints: tuple[HostPort, ...]
    networks: tuple[Network, ...]
    section: str = ""
    """The table of toolcell.toml that they come from."""

    def how_to_grant(self, endpoint: HostPort) -> str:
        """A sentence, after a space, with the line that would allow a host. It may be empty."""
        line = f'"{endpoint}" to hosts' if self.endpoints else f'hosts = ["{endpoint}"]'
        advice = f" An operator can add {line} under [{self.section}] in toolcell.toml."
        return advice if self.section else ""

    def allows_host(self, endpoint: HostPort) -> bool:
        return any(granted.covers(endpoint) for granted in self.endpoints)

    def allows_address(self, address: Address, port: int) -> bool:
        """Whether to connect to an address that a granted name resolved to."""
        address = unmapped(address)
        shortest_prefix = max((each.prefixlen for each in _SENSITIVE if address in each), default=0)
        return (
            HostPort(str(address), port) in self.endpoints
            or any(address in each and each.prefixlen >= shortest_prefix for each in self.networks)
            or is_public(address)
        )
