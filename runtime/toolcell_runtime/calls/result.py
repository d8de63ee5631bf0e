"""How a call ended."""

from copy import deepcopy
from dataclasses import dataclass

from toolcell.v1 import call_pb2
from toolcell_runtime.contracts import Values
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES


@dataclass(frozen=True, slots=True)
class CallResult:
    """A call's outcome. Only `call` and `files` are set unless this very request ran the tool."""

    call: call_pb2.Call
    values: Values | None = None
    """The validated result, if the outcome is OK."""
    files: Files | None = None
    """The contents of the files that `call` lists."""
    transient: bool = False
    """Whether the tool failed with an error that another try might not meet."""
    fallback: "CallResult | None" = None
    """The call that answers in this one's place."""

    @property
    def final(self) -> "CallResult":
        """The result that the caller gets."""
        return self.fallback or self

    @property
    def answer(self) -> call_pb2.Call:
        """The final result as one message, with the contents of its files if they fit."""
        call, files = self.final.call, self.final.files
        if not files or files.size > MAX_INLINE_FILE_BYTES:
            return call
        answer = deepcopy(call)
        del answer.files[:]
        answer.files.extend(files.describe(content=True))
        return answer
