"""Serves the HTTP that a tool speaks on one connection, to the proxy or to an upstream's port.

Nothing is resolved or dialled until a request has been checked. Redirects are handed to the tool
and never followed. A failure before the response's head is answered with its reason; a later one
closes the connection, which the tool's client reports as an incomplete response.
"""

import asyncio
import contextlib
import re
from typing import NamedTuple

import h11

from toolcell_runtime.egress.addresses import HostPort, parse_host_port
from toolcell_runtime.egress.connections import Connection, Stream, relay
from toolcell_runtime.egress.messages import (
    HOP_BY_HOP,
    HttpPeer,
    end_to_end,
    framing,
    header_values,
)
from toolcell_runtime.egress.outbound_proxy import Traffic
from toolcell_runtime.egress.responses import ResponseMasker
from toolcell_runtime.egress.routes import Routes
from toolcell_runtime.egress.tracing import RequestTracer, UpstreamRequest
from toolcell_runtime.egress.upstream import Upstream
from toolcell_runtime.egress.usage import EgressError, EgressUsage

_ABSOLUTE = re.compile(r"http://([^/?#@]+)([/?].*)?", re.IGNORECASE)
_UNKNOWN_ENDPOINT = HostPort("", 0)


class _ToolDisconnected(Exception):
    """The tool closed its connection, which must not be reported as the server's failure."""


class _Server(NamedTuple):
    """An open connection, and what it was checked and authenticated for."""

    endpoint: HostPort
    upstream: Upstream | None
    connection: Connection
    peer: HttpPeer

    def serves(self, endpoint: HostPort, upstream: Upstream | None) -> bool:
        # Comparing only endpoints would let a request reuse another upstream's TLS session.
        return self.endpoint == endpoint and self.upstream is upstream and self.connection.alive


class HttpSession:
    """One HTTP connection from a tool. Keeps at most one server connection open, for reuse."""

    def __init__(
        self,
        routes: Routes,
        usage: EgressUsage,
        tracer: RequestTracer,
        tunnel: Stream,
        upstream: Upstream | None,
    ) -> None:
        self._routes = routes
        self._usage = usage
        self._tracer = tracer
        self._upstream = upstream
        self._tool = HttpPeer(h11.SERVER, tunnel)
        self._method = b""
        self._server: _Server | None = None

    async def run(self) -> None:
        try:
            while (request := await self._next_request()) is not None:
                await self._serve(request)
                if not self._tool.start_next():
                    break
        except EgressError as error:
            self._close_server(str(error))
            await self._send_error(error)
        except _ToolDisconnected:
            pass
        finally:
            self._close_server()

    async def _next_request(self) -> h11.Request | None:
        try:
            request = await self._tool.receive()
        except h11.RemoteProtocolError:
            raise self._refusal("The request is not valid HTTP/1.1, or is too long.") from None
        if not isinstance(request, h11.Request):
            return None
        self._method = request.method
        if header_values(request, b"transfer-encoding") and header_values(
            request, b"content-length"
        ):
            raise self._refusal("The request has both Content-Length and Transfer-Encoding.")
        return request

    async def _serve(self, request: h11.Request) -> None:
        target, upstream = request.target.decode(), self._upstream
        if upstream is None:
            endpoint, target = self._destination(request.method, target)
            # Clients send an upstream's loopback URL to the proxy if no_proxy does not list it.
            upstream = self._routes.upstream_at(endpoint)
        if upstream is not None:
            await self._call_upstream(upstream, request, target)
        elif request.method == b"CONNECT":
            await self._tunnel(endpoint)
        else:
            host = [(b"Host", str(endpoint).removesuffix(":80").encode())]
            headers = host + end_to_end(request, HOP_BY_HOP) + framing(request)
            outgoing = h11.Request(method=request.method, target=target, headers=headers)
            await self._exchange(outgoing, endpoint, None)

    async def _call_upstream(self, upstream: Upstream, request: h11.Request, target: str) -> None:
        span_id, trace_headers = self._tracer.new_span()
        try:
            outgoing, template = upstream.prepare(request, target, trace_headers)
        except ValueError as error:
            reason = f"The request to the upstream {upstream.name} was refused: {error}."
            raise self._usage.refuse(reason, upstream.endpoint, upstream.name) from None
        endpoint, method = upstream.endpoint, request.method.decode()
        with self._tracer.timing(span_id, upstream.name, endpoint, method, template) as traced:
            await self._exchange(outgoing, endpoint, upstream, traced)

    def _destination(self, method: bytes, target: str) -> tuple[HostPort, str]:
        with contextlib.suppress(ValueError):
            if method == b"CONNECT":
                return parse_host_port(target), ""
            if url := _ABSOLUTE.fullmatch(target):
                return parse_host_port(url[1], 80), "/" + (url[2] or "").removeprefix("/")
        raise self._refusal("The proxy takes an http:// URL, or CONNECT with a host and a port.")

    async def _tunnel(self, endpoint: HostPort) -> None:
        if not isinstance(await self._from_tool(), h11.EndOfMessage):
            raise self._usage.refuse("A CONNECT request may not have a body.", endpoint)
        connection = (await self._dial(endpoint, "https", None)).connection
        self._tool.send(h11.Response(status_code=200, reason=b"Connected", headers=[]))
        await self._flush_to_tool()
        await relay(self._tool.stream, connection, self._tool.http.trailing_data[0])

    async def _exchange(
        self,
        request: h11.Request,
        endpoint: HostPort,
        upstream: Upstream | None,
        traced: UpstreamRequest | None = None,
    ) -> None:
        if self._server and self._server.serves(endpoint, upstream):
            server = self._server.peer
        else:
            traffic: Traffic = "https" if upstream and upstream.tls else "http"
            server = (await self._dial(endpoint, traffic, upstream)).peer
        # A server may answer and close before it has the whole request.
        with contextlib.suppress(OSError):
            await self._pass_request(request, server)
        # A stream of events may be silent for long, and MCP cancels a request by hanging up.
        wants_events = b"text/event-stream" in header_values(request, b"accept")
        watcher = asyncio.create_task(self._pass_on_hang_up()) if wants_events else None
        try:
            response = await _final_response(server)
            if traced:
                traced.status = response.status_code
            await self._pass_response(request.method, response, server, masked=upstream is not None)
        except (OSError, h11.ProtocolError):
            reason = f"{endpoint} closed the connection early, or its response is not valid HTTP."
            raise EgressError(reason, 502) from None
        finally:
            if watcher:
                watcher.cancel()
        if not server.start_next() or server.http.trailing_data[0]:
            self._close_server()

    async def _pass_on_hang_up(self) -> None:
        """Closes the connection to the server if the tool closes its own during a response."""
        data = await self._tool.stream.read()
        self._tool.http.receive_data(data)
        if not data:
            self._close_server()

    async def _dial(
        self, endpoint: HostPort, traffic: Traffic, upstream: Upstream | None
    ) -> _Server:
        self._close_server()
        connection = await self._routes.dial(self._usage, endpoint, traffic, upstream)
        self._server = _Server(endpoint, upstream, connection, HttpPeer(h11.CLIENT, connection))
        return self._server

    async def _pass_request(self, request: h11.Request, server: HttpPeer) -> None:
        server.send(request)
        if self._tool.http.they_are_waiting_for_100_continue:
            self._tool.send(h11.InformationalResponse(status_code=100, headers=[]))
            await self._flush_to_tool()
        while isinstance(event := await self._from_tool(), h11.Data):
            server.send_data(event.data)
            await server.flush()
        server.send(h11.EndOfMessage())  # without trailers, which were not checked
        await server.flush()

    async def _pass_response(
        self, method: bytes, response: h11.Response, server: HttpPeer, *, masked: bool
    ) -> None:
        if masked:
            masker = ResponseMasker(method, response, self._routes.response_masks, self._usage)
            self._tool.send(masker.head)
        else:
            headers = end_to_end(response, HOP_BY_HOP) + framing(response)
            status, reason = response.status_code, response.reason
            self._tool.send(h11.Response(status_code=status, reason=reason, headers=headers))
        while isinstance(event := await server.receive(self._flush_to_tool), h11.Data):
            data = bytes(event.data)
            for count, piece in enumerate(masker.feed(data) if masked else (data,)):
                if count:  # a small body can inflate for a long time, and other calls must run
                    await self._flush_to_tool()
                    await asyncio.sleep(0)
                self._tool.send_data(piece)
        if masked:
            self._tool.send_data(masker.finish())
        self._tool.send(h11.EndOfMessage())
        await self._flush_to_tool()

    async def _from_tool(self) -> object:
        try:
            return await self._tool.receive()
        except h11.RemoteProtocolError:
            raise EgressError("The request's body is malformed or ended early.", 400) from None

    async def _flush_to_tool(self) -> None:
        try:
            await self._tool.flush()
        except OSError:
            raise _ToolDisconnected from None

    async def _send_error(self, error: EgressError) -> None:
        if self._tool.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            # In the status line too, because that is all that clients show of a failed CONNECT.
            reason = re.sub(r"[^ -~]", "?", str(error)).encode()
            headers = [(b"Connection", b"close"), (b"Toolcell-Refusal", reason)]
            headers.append((b"Content-Length", b"%d" % len(reason)))
            self._tool.send(h11.Response(status_code=error.status, reason=reason, headers=headers))
            if self._method != b"HEAD":
                self._tool.send_data(reason)
        with contextlib.suppress(OSError):
            await self._tool.flush()

    def _refusal(self, reason: str) -> EgressError:
        if self._upstream is None:
            return self._usage.refuse(reason, _UNKNOWN_ENDPOINT)
        return self._usage.refuse(reason, self._upstream.endpoint, self._upstream.name)

    def _close_server(self, reason: str = "") -> None:
        if self._server is not None:
            self._server.connection.close(reason)
            self._server = None


async def _final_response(server: HttpPeer) -> h11.Response:
    while not isinstance(response := await server.receive(), h11.Response):
        if not isinstance(response, h11.InformationalResponse):
            raise ConnectionResetError
    return response
