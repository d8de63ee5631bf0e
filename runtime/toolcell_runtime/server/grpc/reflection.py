"""Standard gRPC reflection, showing each caller the fixed services and its own tools."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from grpc_reflection.v1alpha import reflection_pb2

from toolcell.v1 import access_pb2
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.contracts import Contract
from toolcell_runtime.contracts.protos.standard import generated_file
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.server.grpc.dispatch import RpcDispatcher

_SERVICE = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
# The two versions are the same on the wire. The library describes only the older one.
_NAMES = ("grpc.reflection.v1.ServerReflection", _SERVICE.full_name)
_ANY_RIGHT = tuple(filter(None, access_pb2.Right.values()))


def mount_reflection(
    server: grpc.aio.Server,
    dispatcher: RpcDispatcher,
    live: LiveSnapshot,
    fixed_services: list[str],
) -> None:
    async def answer(requests: AsyncIterator[Any], caller: Caller) -> AsyncIterator[Any]:
        tools = live.current.catalog.tools.values()
        contracts = [tool.contract for tool in tools if caller.may_call(tool.name)]
        view = _View([*fixed_services, _SERVICE.full_name], contracts)
        async for request in requests:
            reply = reflection_pb2.ServerReflectionResponse(original_request=request)
            try:
                view.answer(request, reply)
            except KeyError:
                reply.error_response.error_code = grpc.StatusCode.NOT_FOUND.value[0]
                reply.error_response.error_message = "not found"
            yield reply

    method: Any = _SERVICE.methods[0]
    handlers = {method.name: dispatcher.handler(method, answer, _ANY_RIGHT)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, handlers) for name in _NAMES]
    )


class _View:
    """Answers for one caller. The library's own servicer would show every caller's tools."""

    def __init__(self, fixed_services: list[str], contracts: list[Contract]) -> None:
        services = {contract.method.containing_service for contract in contracts}
        self._services = sorted([*fixed_services, *(service.full_name for service in services)])
        self._pools = [descriptor_pool.Default(), *{service.file.pool for service in services}]
        self._files = {file.name: file for contract in contracts for file in contract.files}
        for name in fixed_services:
            self._add(self._pools[0].FindServiceByName(name).file)

    def answer(self, request: Any, reply: Any) -> None:
        match request.WhichOneof("message_request"):
            case "list_services":
                for name in self._services:
                    reply.list_services_response.service.add(name=name)
            case "file_by_filename":
                self._send(request.file_by_filename, reply)
            case "file_containing_symbol":
                self._send(self._file_containing(request.file_containing_symbol), reply)
            case "file_containing_extension":
                wanted = request.file_containing_extension
                files = self._extensions(wanted.containing_type)
                self._send(files[wanted.extension_number], reply)
            case _:
                name = request.all_extension_numbers_of_type
                self._file_containing(name)
                reply.all_extension_numbers_response.base_type_name = name
                reply.all_extension_numbers_response.extension_number.extend(self._extensions(name))

    def _add(self, file: FileDescriptor) -> None:
        if file.name not in self._files:
            self._files[file.name] = generated_file(file)
            for dependency in file.dependencies:
                self._add(dependency)

    def _file_containing(self, symbol: str) -> str:
        for pool in self._pools:
            # A pool does not know a method as a symbol.
            for find in (pool.FindFileContainingSymbol, pool.FindMethodByName):
                try:
                    found: Any = find(symbol)
                except KeyError:
                    continue
                file = found.containing_service.file if hasattr(found, "input_type") else found
                if file.name in self._files:
                    return str(file.name)
        raise KeyError(symbol)

    def _extensions(self, message: str) -> dict[int, str]:
        return {
            extension.number: file.name
            for file in self._files.values()
            for extension in file.extension
            if extension.extendee == f".{message}"
        }

    def _send(self, name: str, reply: Any) -> None:
        names = [name]
        for each in names:
            file = self._files[each]
            reply.file_descriptor_response.file_descriptor_proto.append(file.SerializeToString())
            names += [needed for needed in file.dependency if needed not in names]
