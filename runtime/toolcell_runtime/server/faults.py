"""What a caller is told when serving its request raises an exception."""

import logging

from toolcell_runtime.core.errors import ErrorCode, RequestError

log = logging.getLogger(__name__)


def for_caller(error: Exception) -> RequestError:
    """A fault of the runtime's own is logged, and the caller is told no more than that."""
    if isinstance(error, RequestError):
        return error
    log.error("An RPC met a fault in the runtime", exc_info=error)
    message = "The runtime met a fault of its own. Its log has the cause."
    return RequestError(ErrorCode.INTERNAL, "RUNTIME_FAULT", message)
