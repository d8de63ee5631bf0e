"""Reads and checks the addresses and URLs that an operator configures."""

import ipaddress
import re
from urllib.parse import urlsplit


def split_address(address: str) -> tuple[str, int]:
    parts = urlsplit(f"//{address}")
    # gRPC would read "unix:1" as a socket path, whose peers pass for local ones.
    if parts.hostname in (None, "unix", "unix-abstract", "vsock") or parts.port is None:
        raise ValueError('give a host and a port, such as "127.0.0.1:7443" or "[::]:7443"')
    return str(parts.hostname), parts.port


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_secure_url(url: str) -> str:
    parts = urlsplit(url)
    is_secure = parts.scheme == "https" or (
        parts.scheme == "http" and is_loopback(parts.hostname or "")
    )
    if not (is_secure and parts.hostname and parts.port != 0):
        raise ValueError("give an https:// URL. Only a loopback host may use http://")
    if parts.username or parts.fragment or not re.fullmatch(r"[!#-\[\]-~]+", url):
        raise ValueError("the URL must be ASCII, with no space, quote, user name or fragment")
    return url
