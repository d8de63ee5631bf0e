"""How a call ended."""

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
        if not self.final.files:
            return self.final.call
        return self.answer_in(call_pb2.Call())

    @property
    def answer_bytes(self) -> int:
        """About how large `answer` is."""
        call, files = self.final.call, self.final.files
        fits = files and files.size <= MAX_INLINE_FILE_BYTES
        return call.ByteSize() + (files.size if files and fits else 0)

    def answer_in(self, answer: call_pb2.Call) -> call_pb2.Call:
        """Writes `answer` into this message, which spares a reply one copy of the files."""
        call, files = self.final.call, self.final.files
        answer.CopyFrom(call)
        if files and files.size <= MAX_INLINE_FILE_BYTES:
            files.describe_in(answer, content=True)
        return answer
