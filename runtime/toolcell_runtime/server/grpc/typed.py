"""Serves each tool as a gRPC method of its own, on the same path as Execute."""

from typing import Any

import grpc
from google.rpc import error_details_pb2

from toolcell import Outcome
from toolcell.statuses import clip
from toolcell.v1 import access_pb2, call_pb2, runtime_pb2
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.request import CallRequest, check_envelope
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.contracts import Invalid
from toolcell_runtime.core import offload
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.server.grpc.dispatch import Context, Rpc, RpcDispatcher, abort, parse_message
from toolcell_runtime.telemetry import Telemetry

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

    def __init__(
        self,
        dispatcher: RpcDispatcher,
        runner: CallRunner,
        live: LiveSnapshot,
        telemetry: Telemetry,
    ) -> None:
        self._dispatcher = dispatcher
        self._runner = runner
        self._live = live
        self._telemetry = telemetry

    def service(self, handler_call_details: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        async def answer(_: object, context: Context) -> bytes:
            try:
                return await self._call(handler_call_details.method, context)
            except _Failed as failed:
                await abort(context, failed, *failed.details)
            except Exception as error:
                await abort(context, error)

        return grpc.stream_unary_rpc_method_handler(answer)

    async def _call(self, method: str, context: Context) -> bytes:
        rpc = Rpc(self._dispatcher, method[1:256], (access_pb2.RIGHT_CALL,), context)
        caller, data = await rpc.read_request(count_memory=False)
        metadata = rpc.credentials.headers
        if method not in self._live.current.catalog.by_method:
            await self._live.reload_if_changed()
            caller = await rpc.authorise()
        tool = self._live.current.catalog.by_method.get(method)
        if tool and not caller.may_call(tool.name):
            tool = None
        envelope = runtime_pb2.ExecuteRequest(
            tool=tool.name if tool else clip(method, 200),
            request_id=metadata.get("request_id") or metadata.get("request-id", ""),
        )
        check_envelope(envelope)
        message = parse_message(tool.contract.request_class, data) if tool else None
        del data  # It can be large, and the call long.
        # Made-up method names must not become metric labels.
        name = caller.origin.method if tool else "_OTHER"
        timeline = self._telemetry.timeline(name, caller.origin.trace)
        request = CallRequest.new(envelope, caller, timeline, message=message)
        result = await self._runner.execute(CallControl(request, timeline))
        call = result.answer
        if not tool or call.outcome != call_pb2.OUTCOME_OK:
            raise _Failed(call, call.outcome, call.error)
        try:
            # A repeat's or a fallback's result has not met this contract yet.
            values = result.values or await tool.contract.checked(
                len(call.result_json), tool.contract.check_result, call.result_json.encode()
            )
            response = await offload.run_if(values.has_many_values, values.serialized_message)
        except Invalid as invalid:
            raise _Failed(call, call_pb2.OUTCOME_INVALID_RESULT, str(invalid)) from None
        context.set_trailing_metadata((("call_id", call.call_id), ("trace_id", call.trace_id)))
        return response


class _Failed(RequestError):
    def __init__(
        self, call: call_pb2.Call, outcome: call_pb2.Outcome.ValueType, error: str
    ) -> None:
        reason = Outcome.from_proto(outcome).value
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
