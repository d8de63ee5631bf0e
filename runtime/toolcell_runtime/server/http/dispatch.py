"""Answers HTTP requests: finds the route, authorises the caller, and calls the service."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.server.authorization import Authorizer, name_of, rights_of
from toolcell_runtime.server.faults import for_caller
from toolcell_runtime.server.http import mapping, openapi
from toolcell_runtime.server.http.credentials import credentials_of, peer_of, refuse_web_pages
from toolcell_runtime.server.http.problems import problem_response
from toolcell_runtime.server.http.requests import read_request
from toolcell_runtime.server.http.responses import Responder
from toolcell_runtime.server.http.routes import (
    HEALTH_PATH,
    OPENAPI_PATH,
    find_route,
    require_verb,
)
from toolcell_runtime.server.tool_runtime import ToolRuntime


@dataclass(frozen=True)
class HttpDispatcher:
    """Serves `service` over HTTP. No body is read until its sender has been authorised."""

    service: ToolRuntime
    authorizer: Authorizer
    is_well: Callable[[], bool | None]

    async def answer(
        self, request: web.BaseRequest, responder: Responder, admit: Callable[[Caller], None]
    ) -> web.StreamResponse:
        """Calls `admit`, which may refuse, once the request has shown a good credential."""
        try:
            await self._serve(request, responder, admit)
        except Exception as error:
            if isinstance(error, ConnectionError) and _is_closed(request):
                raise
            if not responder.response.prepared:
                return problem_response(for_caller(error))
            await responder.break_off(for_caller(error))
        return responder.response

    async def _serve(
        self, request: web.BaseRequest, responder: Responder, admit: Callable[[Caller], None]
    ) -> None:
        try:
            refuse_web_pages(request)
        except RequestError as error:
            self.authorizer.failures.record(error, "HTTP", peer_of(request))
            raise
        path, credentials = request.rel_url.raw_path, credentials_of(request)

        async def authorise(method: MethodDescriptor) -> Caller:
            caller = await self.authorizer.authorise(
                name_of(method), rights_of(method), credentials
            )
            admit(caller)
            return caller

        if path == HEALTH_PATH:
            require_verb(request.method, "GET")
            if not self.is_well():
                raise unavailable("NOT_SERVING", "This replica cannot run calls now.")
            return await responder.send_json({"status": "SERVING"})
        if path == OPENAPI_PATH:
            require_verb(request.method, "GET")
            caller = await authorise(self.service.descriptor.methods_by_name["ListTools"])
            return await responder.send_json(await openapi.document_for(self.service, caller))

        route, in_path = find_route(request.method, path, request.headers.get("Accept", ""))
        memory, name = self.service.memory, (await authorise(route.method)).name
        with memory.holding(name) as take:
            end_turn = await memory.turn_to_receive(name)
            try:
                sent = await read_request(request, route, in_path, credentials.headers, take)
            finally:
                end_turn()
            caller = await authorise(route.method)  # A slow body can outlast its credential.
            if not isinstance(sent, Message):
                sent = _checking_each(sent, partial(authorise, route.method))
            handle = getattr(self.service, route.rpc)
            if route.method.server_streaming:
                async with aclosing(handle(sent, caller)) as replies:
                    return await responder.send_events(replies)
        with self.authorizer.counting_refusals(caller, credentials.peer):
            answering = handle(sent, caller)
            del sent  # It can be large. From here on, the call counts what it keeps of it.
            reply = await answering
        answer = getattr(reply, route.reply) if route.reply else reply
        return await responder.send_json(mapping.to_json(answer))


async def _checking_each(
    parts: AsyncIterator[Message], check: Callable[[], Awaitable[object]]
) -> AsyncIterator[Message]:
    async for part in parts:
        await check()
        yield part


def _is_closed(request: web.BaseRequest) -> bool:
    return request.transport is None or request.transport.is_closing()
