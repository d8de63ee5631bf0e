"""Serves the HTTP that a tool speaks on one connection, to the proxy or to an upstream's port.

Nothing is resolved or dialled until a request has been checked. Redirects are handed to the tool
and never followed. A failure before the response's head is answered with its reason; a later one
closes the connection, which the tool's client reports as an incomplete response.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import h11

from toolcell.v1.record_pb2 import HttpRequest
from toolcell_runtime.egress.addresses import HostPort, parse_host_port
from toolcell_runtime.egress.connections import Connection, Stream, relay
from toolcell_runtime.egress.masks import Masks
from toolcell_runtime.egress.messages import (
    HOP_BY_HOP,
    HttpPeer,
    end_to_end,
    framing,
    header_values,
)
from toolcell_runtime.egress.oauth import Token
from toolcell_runtime.egress.outbound_proxy import Traffic
from toolcell_runtime.egress.request_log import RequestLog
from toolcell_runtime.egress.responses import ResponseMasker
from toolcell_runtime.egress.routes import Routes
from toolcell_runtime.egress.tracing import RequestTracer
from toolcell_runtime.egress.upstream import Upstream
from toolcell_runtime.egress.usage import EgressError, EgressUsage

_ABSOLUTE = re.compile(r"http://([^/?#@]+)([/?].*)?", re.IGNORECASE)
_UNKNOWN_ENDPOINT = HostPort("", 0)
_SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS")  # An upstream takes no body with these.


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
        log: Callable[[], RequestLog],
        tunnel: Stream,
        upstream: Upstream | None,
    ) -> None:
        self._routes = routes
        self._usage = usage
        self._tracer = tracer
        self._log = log
        self._record = HttpRequest()
        """Of the request that is being served."""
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
        return request

    async def _serve(self, request: h11.Request) -> None:
        endpoint, upstream, target = self._destination(request)
        if request.method == b"CONNECT" and upstream is None:
            self._check(request, endpoint)
            return await self._tunnel(endpoint)  # What passes through it cannot be read.
        method, name = request.method.decode(), upstream.name if upstream else ""
        with self._log().recording(method, endpoint, name, target) as self._record:
            self._check(request, endpoint)
            if upstream is not None:
                return await self._call_upstream(upstream, request, target)
            host = [(b"Host", str(endpoint).removesuffix(":80").encode())]
            headers = host + end_to_end(request, HOP_BY_HOP) + framing(request)
            outgoing = h11.Request(method=request.method, target=target, headers=headers)
            return await self._exchange(outgoing, endpoint, None)

    def _destination(self, request: h11.Request) -> tuple[HostPort, Upstream | None, str]:
        """Where the request is meant to go, and its path there."""
        endpoint, upstream, target = _UNKNOWN_ENDPOINT, self._upstream, request.target.decode()
        if upstream is None:
            with contextlib.suppress(ValueError):
                if request.method == b"CONNECT":
                    endpoint, target = parse_host_port(target), ""
                elif url := _ABSOLUTE.fullmatch(target):
                    endpoint = parse_host_port(url[1], 80)
                    target = "/" + (url[2] or "").removeprefix("/")
            # Clients send an upstream's loopback URL to the proxy if no_proxy does not list it.
            upstream = self._routes.upstream_at(endpoint)
        return upstream.endpoint if upstream else endpoint, upstream, target

    def _check(self, request: h11.Request, endpoint: HostPort) -> None:
        if all(header_values(request, name) for name in (b"transfer-encoding", b"content-length")):
            raise self._refusal("The request has both Content-Length and Transfer-Encoding.")
        if endpoint == _UNKNOWN_ENDPOINT:
            raise self._refusal(
                "The proxy takes an http:// URL, or CONNECT with a host and a port."
            )

    async def _call_upstream(self, upstream: Upstream, request: h11.Request, target: str) -> None:
        span_id, trace_headers = self._tracer.new_span()
        try:
            outgoing, template = upstream.prepare(request, target, trace_headers)
        except ValueError as error:
            reason = f"The request to the upstream {upstream.name} was refused: {error}."
            raise self._usage.refuse(reason, upstream.endpoint, upstream.name) from None
        endpoint, method = upstream.endpoint, request.method.decode()
        with self._tracer.timing(span_id, upstream.name, endpoint, method, template) as traced:
            try:
                await self._exchange(outgoing, endpoint, upstream)
            finally:
                traced.status = self._record.status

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
        is_repeat: bool = False,
    ) -> None:
        source = upstream.tokens if upstream else None
        token = (
            await self._routes.token(self._usage, upstream, source) if upstream and source else None
        )
        if self._server and self._server.serves(endpoint, upstream):
            server = self._server.peer
        else:
            traffic: Traffic = "https" if upstream and upstream.tls else "http"
            server = (await self._dial(endpoint, traffic, upstream)).peer
        # A server may answer and close before it has the whole request.
        with contextlib.suppress(OSError):
            await self._pass_request(_with_token(request, token), server)
        # A stream of events may be silent for long, and MCP cancels a request by hanging up.
        wants_events = b"text/event-stream" in header_values(request, b"accept")
        watcher = asyncio.create_task(self._pass_on_hang_up()) if wants_events else None
        try:
            response = await server.final_response()
            self._record.status = response.status_code
            is_stale = response.status_code == 401 and source and token and source.reject(token)
            # Any other request may have had effects, so the tool gets the 401 and decides.
            if not (repeat := is_stale and request.method in _SAFE_METHODS and not is_repeat):
                masks = self._routes.response_masks(token) if upstream else None
                await self._pass_response(request.method, response, server, masks)
        except (OSError, h11.ProtocolError):
            reason = f"{endpoint} closed the connection early, or its response is not valid HTTP."
            raise EgressError(reason, 502) from None
        finally:
            if watcher:
                watcher.cancel()
        if not server.start_next() or server.http.trailing_data[0]:
            self._close_server()
        if repeat:
            await self._exchange(request, endpoint, upstream, is_repeat=True)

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
        while self._tool.http.their_state is h11.SEND_BODY:  # It is not, if this is a repeat.
            if isinstance(event := await self._from_tool(), h11.Data):
                server.send_data(event.data)
                await server.flush()
                self._record.bytes_sent += len(event.data)
        server.send(h11.EndOfMessage())  # without trailers, which were not checked
        await server.flush()

    async def _pass_response(
        self, method: bytes, response: h11.Response, server: HttpPeer, masks: Masks | None
    ) -> None:
        masker = ResponseMasker(method, response, masks, self._usage) if masks else None
        if masker:
            self._tool.send(masker.head)
        else:
            headers = end_to_end(response, HOP_BY_HOP) + framing(response)
            status, reason = response.status_code, response.reason
            self._tool.send(h11.Response(status_code=status, reason=reason, headers=headers))
        while isinstance(event := await server.receive(self._flush_to_tool), h11.Data):
            data = bytes(event.data)
            self._record.bytes_received += len(data)
            for count, piece in enumerate(masker.feed(data) if masker else (data,)):
                if count:  # a small body can inflate for a long time, and other calls must run
                    await self._flush_to_tool()
                    await asyncio.sleep(0)
                self._tool.send_data(piece)
        if masker:
            self._tool.send_data(masker.finish())
        self._tool.send(h11.EndOfMessage())
        self._record.end_unix_nano = time.time_ns()  # First, since the call may end at once.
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


def _with_token(request: h11.Request, token: Token | None) -> h11.Request:
    if token is None:
        return request
    headers = [*request.headers.raw_items(), (b"Authorization", f"Bearer {token.value}".encode())]
    return h11.Request(method=request.method, target=request.target, headers=headers)
