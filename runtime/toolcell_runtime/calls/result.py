"""How a call ended."""

from dataclasses import dataclass

from toolcell.v1 import call_pb2
from toolcell_runtime.contracts import Values
from toolcell_runtime.core.files import Files


@dataclass(frozen=True, slots=True)
class CallResult:
    """A call's outcome. Only `call` is set unless this very request ran the tool."""

    call: call_pb2.Call
    values: Values | None = None
    """The validated result, if the outcome is OK."""
    files: Files | None = None
    """What the tool wrote, which can be more than `call` holds."""
    transient: bool = False
    """Whether the tool failed with an error that another try might not meet."""
    fallback: call_pb2.Call | None = None
    """The call that answers in this one's place."""

    @property
    def answer(self) -> call_pb2.Call:
        """What the caller gets."""
        return self.fallback or self.call
