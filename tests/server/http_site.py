"""Runtimes that serve HTTP, and clients for them."""

import json
import socket
from contextlib import contextmanager

import httpx2

from tests.actions import token_for
from tests.harness import free_port, serving

CONFIG = """
sandbox.warm = 1
roles.code.tools = ["calculate", "run_python", "run_shell"]
roles.sums.tools = ["calculate"]
callers.app.role = "code"
callers.other.role = "sums"
"""
EVENTS = {"Accept": "text/event-stream"}


@contextmanager
def serving_http(folder, config=CONFIG):
    """The runtime has `url`, `port`, and `token` for the caller "app"."""
    port = free_port()
    with serving(folder, f'server.http = "127.0.0.1:{port}"\n{config}') as rt:
        rt.port, rt.url, rt.token = port, f"http://127.0.0.1:{port}", token_for(rt, "app")
        yield rt


def http_client(url, token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=120, **options)


def problem(response):
    """The status and reason of a response, which must be problem details."""
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["reason"]


def events(response):
    """The name and data of each server-sent event."""
    assert response.headers["Content-Type"] == "text/event-stream", response.read()
    for line in response.iter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


def send_raw(rt, head, body=b""):
    """Opens a connection and sends an authorised request as written. The caller closes it."""
    connection = socket.create_connection(("127.0.0.1", rt.port), timeout=60)
    lines = [*head, "Host: localhost", f"Authorization: Bearer {rt.token}", "", ""]
    connection.sendall("\r\n".join(lines).encode("latin-1") + body)
    return connection
