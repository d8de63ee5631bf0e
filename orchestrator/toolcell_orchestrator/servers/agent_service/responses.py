"""Converts a run's events to RunResponse messages, and its exceptions to gRPC errors."""

import hashlib
import logging
from collections.abc import Iterator
from typing import Any

import grpc
import msgspec

from toolcell import ConfigError, RpcError
from toolcell.requests import CHUNK_BYTES, Executable
from toolcell.statuses import fail
from toolcell.v1.agent_pb2 import RunResponse, RunResult
from toolcell.v1.call_pb2 import FileChunk
from toolcell_orchestrator.core import events
from toolcell_orchestrator.core.errors import ConversationError, ModelError
from toolcell_orchestrator.core.messages import fix_surrogates
from toolcell_orchestrator.servers.auth import AUTH_ERRORS

log = logging.getLogger(__name__)


def to_responses(event: events.Event, agent: str) -> Iterator[RunResponse]:
    """One response for each event. A result's files come before it, in chunks."""
    for path, data in event.files.items() if isinstance(event, events.RunResult) else ():
        executable = isinstance(data, Executable)
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            part = data[start : start + CHUNK_BYTES]
            yield RunResponse(
                agent=agent, file=FileChunk(path=path, data=part, executable=executable)
            )
    yield _to_response(event, agent)


def _to_response(event: events.Event, agent: str) -> RunResponse:
    fields: Any
    match event:
        case events.TextDelta():
            kind, fields = "text", event.text
        case events.ToolStarted():
            kind = "tool_started"
            fields = {"id": event.id, "tool": event.tool, "arguments_json": event.arguments}
        case events.ToolFinished():
            kind = "tool_finished"
            fields = {name: getattr(event, name) for name in ("id", "tool", "outcome", "text")}
            fields["call_id"] = event.call.call_id if event.call else ""
        case events.Retrying():
            log.warning("Asking %s again: %s", event.model, event.reason)
            kind, fields = "retrying", {"model": event.model, "delay_seconds": event.delay_seconds}
        case events.Compacted():
            kind, fields = "compacted", {"summary": event.summary}
        case events.RunResult():
            kind, fields = "result", _result(event)
    # A model can write half of a surrogate pair, which no protobuf string holds.
    return RunResponse(agent=getattr(event, "agent", agent), **{kind: fix_surrogates(fields)})


def _result(result: events.RunResult[Any]) -> dict[str, Any]:
    return {
        "stop_reason": RunResult.StopReason.Value(f"STOP_REASON_{result.stop_reason}"),
        "detail": result.detail,
        "text": result.text,
        "usage": msgspec.structs.asdict(result.usage),
        "turns": result.turns,
        "conversation_id": result.conversation_id,
        "trace_id": result.trace_id,
        "pending": [
            {
                "call_id": p.call_id,
                "tool": p.tool,
                "arguments_json": p.arguments,
                "reason": p.reason,
            }
            for p in result.pending
        ],
        "files": [
            {
                "path": path,
                "size": len(data),
                "sha256": hashlib.sha256(data).hexdigest(),
                "executable": isinstance(data, Executable),
            }
            for path, data in result.files.items()
        ],
        "omitted_files": result.omitted_files,
    }


def to_rpc_error(error: Exception) -> Exception:
    """The error for a run that has started. Its code never implies that no tool ran."""
    codes = grpc.StatusCode
    match error:
        case ModelError():
            # A provider's words can quote the service's key, its account or its address.
            log.warning("A model failed: %s", error)
            status = f" with HTTP {error.status}" if error.status else ""
            message = f"The model failed{status}. The service's log has the cause."
            return RpcError(codes.ABORTED, message, "MODEL_FAILED", error.retry_after)
        case ConversationError():
            return RpcError(codes.FAILED_PRECONDITION, str(error), "CONVERSATION")
        case ConfigError():
            return RpcError(codes.FAILED_PRECONDITION, str(error), "AGENT_SETUP")
        case TimeoutError():
            message = "The replies were not read within the agent's time budget."
            return RpcError(codes.DEADLINE_EXCEEDED, message, "NOT_READ")
        case RpcError() if error.code not in (*AUTH_ERRORS, codes.INVALID_ARGUMENT):
            return RpcError(codes.ABORTED, str(error), error.reason, error.retry_after)
    return error


async def abort(context: Any, error: Exception) -> None:
    if not isinstance(error, RpcError):
        log.error("Internal error in the Agent service", exc_info=error)
        message = "The Agent service had an internal error. Its log has the cause."
        error = RpcError(grpc.StatusCode.INTERNAL, message, "SERVICE_FAULT")
    await fail(context, error)
