"""Groups of outcomes: those of a call that has not ended, and of one that did not end OK."""

from toolcell.v1 import call_pb2

OPEN = (call_pb2.OUTCOME_UNSPECIFIED, call_pb2.OUTCOME_PENDING_APPROVAL)
"""The call is running, or waits for approval."""

FAILED = (
    call_pb2.OUTCOME_TOOL_ERROR,
    call_pb2.OUTCOME_INVALID_RESULT,
    call_pb2.OUTCOME_TIMEOUT,
    call_pb2.OUTCOME_OUT_OF_MEMORY,
    call_pb2.OUTCOME_OUTPUT_LIMIT,
    call_pb2.OUTCOME_UNKNOWN,
    call_pb2.OUTCOME_OVERLOADED,
)
"""The tool or the runtime could not do what was asked."""

REFUSED = (
    call_pb2.OUTCOME_INVALID_ARGUMENTS,
    call_pb2.OUTCOME_UNKNOWN_TOOL,
    call_pb2.OUTCOME_DENIED,
    call_pb2.OUTCOME_CANCELLED,
    call_pb2.OUTCOME_REJECTED,
)
"""The request was wrong or not allowed, or someone withdrew it."""
