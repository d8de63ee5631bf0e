"""A client for the HTTP API, whose answers the rows can read as they do the gRPC client's."""

import http.client
import json
import tomllib
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp

from tests.actions import token_for
from tests.harness import free_port

MAX_RATIO = 1.5
"""The most that a small call may cost over HTTP, as a multiple of its cost over gRPC."""


def config():
    """Settings that serve HTTP on a free port, to a caller "web" that has every tool."""
    return (
        f'server.http = "127.0.0.1:{free_port()}"\n'
        'roles.web.tools = ["*", "run_python", "run_shell", "run_script"]\n'
        'callers.web.role = "web"\n'
    )


class Refused(Exception):
    """The runtime answered 429."""


class HttpClient:
    """Keeps one connection open. It uses the standard library, which adds the least time."""

    def __init__(self, runtime, caller="web", token=None):
        self._address = tomllib.loads(runtime.config.read_text())["server"]["http"]
        self._connection = http.client.HTTPConnection(self._address, timeout=300)
        authorization = f"Bearer {token or token_for(runtime, caller)}"
        self._headers = {"Authorization": authorization, "Content-Type": "application/json"}

    def get(self, path):
        return json.loads(self._send("GET", path))

    def list_tools(self):
        page = self.get("/v1/tools?page_size=1000")
        assert not page["next_page_token"]
        return page["tools"]

    def call(self, tool, arguments):
        return _as_call(json.loads(self._send("POST", f"/v1/tools/{tool}", arguments)))

    def stream(self, tool, arguments):
        """Gives only the last event, which is the call."""
        events = self._send("POST", f"/v1/tools/{tool}", arguments, Accept="text/event-stream")
        return [_as_call(json.loads(events.rpartition(b"\ndata: ")[2]))]

    @asynccontextmanager
    async def concurrent(self):
        """Gives an asynchronous client, which opens as many connections as it needs."""

        async def call(tool, arguments):
            async with session.post(f"/v1/tools/{tool}", json=arguments) as response:
                return _as_call(await response.json())

        async def list_tools():
            async with session.get("/v1/tools") as response:
                return await response.json()

        async with aiohttp.ClientSession(
            f"http://{self._address}",
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0),
            raise_for_status=True,
        ) as session:
            yield SimpleNamespace(call=call, list_tools=list_tools)

    def _send(self, verb, path, arguments=None, **headers):
        body = None if arguments is None else json.dumps(arguments).encode()
        self._connection.request(verb, path, body, self._headers | headers)
        response = self._connection.getresponse()
        data = response.read()
        if response.status == 429:
            raise Refused
        if response.status != 200:
            raise SystemExit(f"{verb} {path} failed: {data[:300]!r}")
        return data


def _as_call(answer):
    return SimpleNamespace(**answer | {"stdout": answer["stdout"].encode()})
