"""Each tool as its own gRPC method, through the same pipeline as Execute."""

from typing import Any

import grpc
from google.rpc import error_details_pb2

from toolcell.statuses import clip
from toolcell.v1 import access_pb2, call_pb2, runtime_pb2
from toolcell_runtime.calls import CallRunner
from toolcell_runtime.calls.flight import Flight, check_envelope
from toolcell_runtime.contracts import Invalid
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.server.grpc.dispatch import (
    Context,
    RpcDispatcher,
    abort,
    current_rpc,
    parse_message,
)

_CODES = {
    call_pb2.OUTCOME_TOOL_ERROR: ErrorCode.UNKNOWN,
    call_pb2.OUTCOME_INVALID_ARGUMENTS: ErrorCode.INVALID_ARGUMENT,
    call_pb2.OUTCOME_INVALID_RESULT: ErrorCode.INTERNAL,
    call_pb2.OUTCOME_UNKNOWN_TOOL: ErrorCode.UNIMPLEMENTED,
    call_pb2.OUTCOME_DENIED: ErrorCode.PERMISSION_DENIED,
    call_pb2.OUTCOME_PENDING_APPROVAL: ErrorCode.FAILED_PRECONDITION,
    call_pb2.OUTCOME_TIMEOUT: ErrorCode.DEADLINE_EXCEEDED,
    # Not RESOURCE_EXHAUSTED, which clients retry because it means that nothing ran.
    call_pb2.OUTCOME_OUT_OF_MEMORY: ErrorCode.OUT_OF_RANGE,
    call_pb2.OUTCOME_OUTPUT_LIMIT: ErrorCode.OUT_OF_RANGE,
    call_pb2.OUTCOME_CANCELLED: ErrorCode.CANCELLED,
    call_pb2.OUTCOME_UNKNOWN: ErrorCode.UNKNOWN,
    # A repeat can meet these. Its request_id is used up, so no status that invites a retry fits.
    call_pb2.OUTCOME_OVERLOADED: ErrorCode.FAILED_PRECONDITION,
    call_pb2.OUTCOME_REJECTED: ErrorCode.FAILED_PRECONDITION,
}
_MAX_VIOLATIONS = 10


class TypedMethods(grpc.GenericRpcHandler):
    """Mounted last, it takes every other method, so a stranger cannot tell which tools exist."""

    def __init__(self, door: RpcDispatcher, pipeline: CallRunner) -> None:
        self._door = door
        self._pipeline = pipeline

    def service(self, handler_call_details: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        async def answer(data: bytes, context: Context) -> bytes:
            try:
                return await self._call(handler_call_details.method, data, context)
            except _Failed as failed:
                await abort(context, failed, *failed.details)
            except Exception as error:
                await abort(context, error)

        return grpc.unary_unary_rpc_method_handler(answer)

    async def _call(self, method: str, data: bytes, context: Context) -> bytes:
        caller = self._door.admit(method[1:256], context, (access_pb2.RIGHT_CALL,))
        catalog, rpc = self._pipeline.catalog, current_rpc.get()
        if method not in catalog.by_method:
            await catalog.refresh()
            caller = self._door.admit(rpc.method, context, (access_pb2.RIGHT_CALL,))
        if not (tool := catalog.by_method.get(method)) or not caller.may_call(tool.name):
            tool = None
        request = runtime_pb2.ExecuteRequest(
            tool=tool.name if tool else clip(method, 200),
            request_id=rpc.metadata.get("request_id") or rpc.metadata.get("request-id", ""),
        )
        check_envelope(request)
        message = parse_message(tool.contract.request_class, data) if tool else None
        # Made-up method names must not become metric labels.
        name = rpc.method if tool else "_OTHER"
        flight = Flight(request, caller, self._pipeline.telemetry.timeline(name, rpc.metadata))
        flight.message = message
        call = await self._pipeline.execute(flight)
        if not tool or call.outcome != call_pb2.OUTCOME_OK:
            raise _Failed(call, call.outcome, call.error)
        try:
            # A repeat's or a fallback's result has not met this contract yet.
            result = flight.result or await tool.contract.checked(
                len(call.result_json), tool.contract.check_result, call.result_json.encode()
            )
        except Invalid as invalid:
            raise _Failed(call, call_pb2.OUTCOME_INVALID_RESULT, str(invalid)) from None
        context.set_trailing_metadata((("call_id", call.call_id), ("trace_id", call.trace_id)))
        return result.message.SerializeToString()


class _Failed(RequestError):
    def __init__(
        self, call: call_pb2.Call, outcome: call_pb2.Outcome.ValueType, error: str
    ) -> None:
        reason = call_pb2.Outcome.Name(outcome).removeprefix("OUTCOME_")
        super().__init__(_CODES[outcome], reason, error)
        facts = {"call_id": call.call_id, "trace_id": call.trace_id, "limit": call.limit}
        self.metadata = {key: value for key, value in facts.items() if value}
        self.details = []
        if outcome == call_pb2.OUTCOME_INVALID_ARGUMENTS:
            self.details.append(bad := error_details_pb2.BadRequest())
            for each in call.violations[:_MAX_VIOLATIONS]:
                bad.field_violations.add(
                    field=clip(each.path, 80), description=clip(each.message, 160)
                )
