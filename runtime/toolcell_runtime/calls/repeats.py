"""Tells a repeat of a request from another request that has the same request id."""

from collections.abc import Callable

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.request import Arguments, CallRequest
from toolcell_runtime.catalog import Catalog
from toolcell_runtime.contracts import Contract, Invalid
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.store import StoredCall


async def require_repeat(
    request: CallRequest,
    first: CallRequest | StoredCall,
    catalog: Catalog,
    throttle: Callable[[Caller], None],
) -> None:
    """Raises RequestError unless `request` asks for just what `first` did.

    It may spell the arguments in another way: 70.0 for 70, a default given or left out, a typed
    message for JSON. To tell, both are validated, which counts against the caller's rate.
    """
    if isinstance(first, CallRequest):
        fingerprint, arguments, files = first.fingerprint, first.arguments, first.file_hashes()
    elif body := first.body:
        arguments = Arguments(body.request.arguments_json, body.request.dialect)
        fingerprint, files = body.fingerprint, list(body.request.files)
    else:
        raise _id_used(first.intent, "whose arguments are erased")
    if fingerprint == request.fingerprint:
        return
    tool = catalog.find(request.intent.tool)
    if tool and tool.name == first.intent.tool and request.caller.may_call(tool.name):
        throttle(request.caller)
        contract, hashes = tool.contract, request.file_hashes()
        ours = await _canonical(contract, request.intent, request.arguments, hashes)
        if ours and ours == await _canonical(contract, first.intent, arguments, files):
            return
    raise _id_used(first.intent, "which has another tool, arguments or files")


async def _canonical(
    contract: Contract, intent: record_pb2.Intent, arguments: Arguments, files: list[call_pb2.File]
) -> bytes | None:
    """The fingerprint of a request as its tool would get it, or None if it is not valid."""
    try:
        values = await arguments.validate(contract)
    except Invalid:
        return None
    canonical = Arguments(values.json.decode())
    return await canonical.fingerprint(intent.tool, intent.workspace_id, files)


def _id_used(first: record_pb2.Intent, how: str) -> RequestError:
    message = (
        f"request_id {first.request_id!r} belongs to call {first.call_id}, {how}. That call may "
        "have run, and GetCall gives its outcome. Use a new request_id only for a call that should "
        "run as well."
    )
    return RequestError(ErrorCode.ALREADY_EXISTS, "REQUEST_ID_USED", message, call_id=first.call_id)
