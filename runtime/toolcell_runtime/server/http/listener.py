"""Accepts HTTP connections, and bounds how many there are and how long each may stay."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

from aiohttp import web

from toolcell_runtime.core.addresses import join_address, split_address
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import SetupError, malformed, overloaded
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.server.http.dispatch import HttpDispatcher
from toolcell_runtime.server.http.problems import problem_response
from toolcell_runtime.server.http.responses import Responder

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
ANONYMOUS_SECONDS = 10
"""How long a connection may stay open without having shown a good credential."""
IDLE_SECONDS = 620
"""Longer than load balancers keep an idle connection, so that none reuses one as it closes."""
MAX_AGE_SECONDS = 300
"""Past this, a connection closes after its next answer, so that clients find new replicas."""

_STOP_SECONDS = 1
_MAX_HEADER_BYTES = 16 * 1024


class _Connection(web.RequestHandler):
    """One client's connection, which the listener closes when `deadline` passes."""

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=IDLE_SECONDS,
            max_field_size=_MAX_HEADER_BYTES,
            max_headers=100,
        )
        self.opened = time.monotonic()
        self.deadline = asyncio.timeout(ANONYMOUS_SECONDS)
        self.closed = asyncio.Event()

    def allow(self, seconds: float | None) -> None:
        """Moves the deadline to this long from now. None lifts it."""
        if not (self.closed.is_set() or self.deadline.expired()):
            now = asyncio.get_running_loop().time()
            self.deadline.reschedule(None if seconds is None else now + seconds)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.closed.set()
        super().connection_lost(exc)

    def handle_error(self, request: web.BaseRequest, *_: Any, **__: Any) -> web.StreamResponse:
        """For what cannot be parsed. aiohttp would log and echo the line, which may be a token."""
        if request.writer.output_size:
            raise ConnectionAbortedError
        message = (
            "The request is not HTTP/1.1, or has over 100 headers, a header over "
            f"{_MAX_HEADER_BYTES // 1024} KiB or a URL over 8 KiB."
        )
        response = problem_response(malformed(message))
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kwargs: Any) -> None:
        """Only a client's broken framing comes here, and strangers must not fill the log."""
        log.debug(*args, **kwargs)


class HttpListener:
    """Owns the HTTP port and its connections.

    Each connection takes the TLS settings that are in force when it opens. When there are too
    many, the oldest one that has shown no credential makes room, so strangers cannot keep callers
    out by holding connections open. One caller can take three quarters of them.
    """

    def __init__(
        self,
        dispatcher: HttpDispatcher,
        tls: Callable[[], ssl.SSLContext | None],
        draining: Callable[[], bool],
    ) -> None:
        self._dispatcher = dispatcher
        self._tls = tls
        self._draining = draining
        self._server = web.Server(self._answer, handler_cancellation=True)
        self._tasks = TaskSet()
        self._anonymous: dict[_Connection, None] = {}
        """In order of age."""
        self._known: dict[_Connection, str] = {}
        """With the name of the caller that first used each."""
        self._by_caller: Counter[str] = Counter()
        # The other half of the file descriptors is for sandboxes and the store.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(MAX_CONNECTIONS, descriptors // 2) if descriptors > 0 else MAX_CONNECTIONS

    @contextlib.asynccontextmanager
    async def serving(self, address: str) -> AsyncIterator[str]:
        """Gives the base URL. On leaving, answers that are under way get a moment to finish."""
        accepting = TaskSet()
        with _listening_socket(address) as listening:
            accepting.start(self._accept_forever(listening))
            bound = join_address(split_address(address)[0], listening.getsockname()[1])
            try:
                yield f"{'https' if self._tls() else 'http'}://{bound}"
            finally:
                await accepting.cancel()
                listening.close()
                self._server.pre_shutdown()
                await self._server.shutdown(_STOP_SECONDS)
                await self._flush()
                await self._tasks.cancel()

    async def _flush(self) -> None:
        """A connection that is closing still has to send the end of its last answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                for connection in list(self._known):
                    await connection.closed.wait()

    async def _accept_forever(self, listening: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError as error:
                if not isinstance(error, ConnectionError):
                    log.warning("Cannot accept an HTTP connection: %s", error.strerror)
                    await asyncio.sleep(1)
                continue
            if len(self._known) >= self._most:
                accepted.close()
            else:
                self._tasks.start(self._hold(accepted))
            await asyncio.sleep(0)  # Lets it be counted, and lets calls run during a flood.

    async def _hold(self, accepted: socket.socket) -> None:
        """Lasts as long as the connection, from before its TLS handshake."""
        if self._anonymous and len(self._anonymous) + len(self._known) >= self._most:
            oldest = next(iter(self._anonymous))
            del self._anonymous[oldest]
            oldest.allow(0)
        connection, transport = _Connection(self._server), None
        self._anonymous[connection] = None
        try:
            with contextlib.suppress(OSError):  # Which includes timeouts and failed handshakes.
                async with connection.deadline:
                    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                        lambda: connection, accepted, ssl=self._tls()
                    )
                    await connection.closed.wait()
        finally:
            self._anonymous.pop(connection, None)
            if caller := self._known.pop(connection, None):
                self._by_caller[caller] -= 1
            if transport and not connection.closed.is_set():
                transport.abort()
            connection.closed.set()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, responder = cast(_Connection, request.protocol), Responder(request)
        admitted = False

        def admit(caller: Caller) -> None:
            nonlocal admitted
            if not admitted and not connection.closed.is_set():
                self._assign(connection, caller.name)
                connection.allow(None)
                admitted = True

        def close_if_due(response: web.StreamResponse) -> None:
            if self._draining() or time.monotonic() - connection.opened > MAX_AGE_SECONDS:
                response.force_close()

        close_if_due(responder.response)
        try:
            response = await self._dispatcher.answer(request, responder, admit)
        finally:
            if admitted:
                connection.allow(IDLE_SECONDS)
        close_if_due(response)
        # After an error, a client that awaited "100 Continue" may or may not send its body.
        if not admitted or not request.content.is_eof():
            response.force_close()
        return response

    def _assign(self, connection: _Connection, caller: str) -> None:
        if connection in self._known:
            return
        most = self._most * 3 // 4
        if self._by_caller[caller] >= most:
            message = f"A caller may have {most:,} connections open, so nothing ran. Reuse one."
            raise overloaded("TOO_MANY_CONNECTIONS", message)
        self._anonymous.pop(connection, None)
        self._known[connection] = caller
        self._by_caller[caller] += 1


def _listening_socket(address: str) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listening = socket.create_server(
            (host, port), family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError):
        raise SetupError(
            f"[server]: cannot serve HTTP on {address}. The port is in use, or the address is not "
            "one of this host's."
        ) from None
    listening.setblocking(False)
    return listening
