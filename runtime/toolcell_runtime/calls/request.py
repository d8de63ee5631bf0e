"""What a caller asks for, as a frozen value that each check refines."""

import hashlib
import random
import sys
import time
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import msgspec
from google.protobuf.message import Message

from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.contracts import Contract, Values
from toolcell_runtime.contracts.validation.json_parser import sorted_json
from toolcell_runtime.core import offload
from toolcell_runtime.core.caller import SCRIPT_TOOL, WORKSPACE_FILE_TOOLS, Caller, ToolSet
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MAX_ARGUMENT_BYTES, MIB, is_too_large
from toolcell_runtime.telemetry import Timeline

EVERYTHING = ("",)
"""As the sensitive paths: the JSON pointer to all of the arguments."""

_MAX_TEXT_BYTES = {
    "tool": 256,
    "request_id": 128,
    "workspace_id": 128,
    "conversation_id": 256,
    "model_call_id": 256,
}
_MAX_SCRIPT_TOOLS = 10_000
_MAX_SCRIPT_PATTERNS = 100
_DIALECTS = frozenset(runtime_pb2.Dialect.values())


def check_envelope(envelope: runtime_pb2.ExecuteRequest) -> None:
    """Refuses what is too large or malformed to be recorded as a call."""
    for name, most in _MAX_TEXT_BYTES.items():
        if len(getattr(envelope, name).encode()) > most:
            raise malformed(f"{name} is longer than {most} bytes.")
    text = envelope.arguments_json
    if len(text) > MAX_ARGUMENT_BYTES // 4 and is_too_large(text.encode(), MAX_ARGUMENT_BYTES):
        raise malformed(f"arguments_json is larger than {MAX_ARGUMENT_BYTES // MIB} MiB.")
    if not envelope.timeout_seconds >= 0:
        raise malformed("timeout_seconds must be above zero, or left out.")
    check_dialect(envelope.dialect)
    if names := envelope.script_tools:
        too_long = max(map(len, names)) > _MAX_TEXT_BYTES["tool"]
        patterns = sum("*" in name for name in names)
        if too_long or len(names) > _MAX_SCRIPT_TOOLS or patterns > _MAX_SCRIPT_PATTERNS:
            raise malformed(
                f"script_tools takes at most {_MAX_SCRIPT_TOOLS:,} tools' names, of which "
                f"{_MAX_SCRIPT_PATTERNS} can be patterns."
            )


def check_dialect(dialect: int) -> None:
    if dialect not in _DIALECTS:
        raise malformed(f"{dialect} is not a dialect that this runtime knows.")


@dataclass(frozen=True, slots=True)
class Arguments:
    """A call's arguments: JSON text in some dialect, or the message of a typed method."""

    text: str = ""
    dialect: runtime_pb2.Dialect.ValueType = runtime_pb2.DIALECT_UNSPECIFIED
    message: Message | None = None

    @property
    def size(self) -> int:
        """About how many bytes of memory they take."""
        return sys.getsizeof(self.text) if self.message is None else self.message.ByteSize()

    async def validate(self, contract: Contract) -> Values:
        """Raises Invalid."""
        if (message := self.message) is not None:
            return await contract.checked(message.ByteSize(), contract.arguments_from, message)
        text = self.text
        return await contract.checked(len(text), contract.decode_arguments, text, self.dialect)

    async def fingerprint(
        self, tool: str, workspace_id: str, files: Iterable[call_pb2.File]
    ) -> bytes:
        """Equal for two requests that differ only in the spacing and order of their JSON.

        The ledger stores the result, so the recipe must never change.
        """
        if self.message is not None:
            data = self.message.SerializePartialToString(deterministic=True)
        else:
            data = await offload.run_on_json(sorted_json, self.text)
        names = (f"{file.sha256}{'*' * file.executable} {file.path}" for file in files)
        parts = [tool, workspace_id, data, *sorted(names)]
        return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


@dataclass(frozen=True, slots=True)
class CallRequest:
    """One request to call a tool. It holds all that the ledger records before the call runs.

    The protobuf messages in it are never changed either. A check makes a copy with what it found.
    """

    intent: record_pb2.Intent
    caller: Caller
    envelope: runtime_pb2.ExecuteRequest
    """The request as it was sent, without its arguments and files."""
    arguments: Arguments
    files: Files | None = None
    fingerprint: bytes = b""
    """A hash of the request as it came. Empty unless it has a request id or a script made it."""
    sensitive: tuple[str, ...] = EVERYTHING
    """JSON pointers to the arguments that must be redacted."""
    inherited_sensitive: tuple[str, ...] = ()
    """Those that an earlier contract marked, which stay sensitive under any other."""
    approval: record_pb2.Approval | None = None
    """Set if the call has waited for approval, and so is in the ledger already."""
    paused: call_pb2.Call | None = None
    """For a script that goes on after a pause: its record at that pause."""
    script_tools: ToolSet | None = None
    """For a script and its calls: what the request narrowed the caller's tools to, if anything."""
    can_wait: bool = True
    """False for the call of a script in a workspace, which cannot pause for an approval."""

    @classmethod
    def new(
        cls,
        envelope: runtime_pb2.ExecuteRequest,
        caller: Caller,
        timeline: Timeline,
        files: Files | None = None,
        message: Message | None = None,
    ) -> Self:
        """Gives the call its id, and takes the arguments out of `envelope`."""
        now = time.time_ns()
        intent = caller.as_intent(
            call_id=new_call_id(now),
            tool=envelope.tool,
            time_unix_nano=now,
            trace_id=timeline.trace_id,
            span_id=timeline.span_id,
            request_id=envelope.request_id,
            conversation_id=envelope.conversation_id,
            model_call_id=envelope.model_call_id,
            workspace_id=envelope.workspace_id,
        )
        arguments = _take_arguments(envelope, message)
        # A copy, since a message keeps the memory of the fields that were taken out of it.
        request = cls(intent, caller, deepcopy(envelope), arguments, files)
        if envelope.script_tools:
            request = replace(request, script_tools=script_tools_in(envelope))
        return request

    @classmethod
    def stored(
        cls,
        intent: record_pb2.Intent,
        body: record_pb2.RequestBody,
        caller: Caller,
        approval: record_pb2.Approval,
        files: Files | None,
    ) -> Self:
        """The request of a call that has waited in the ledger, and is now approved."""
        del body.request.files[:]
        return cls(
            intent,
            caller,
            body.request,
            _take_arguments(body.request),
            files,
            body.fingerprint,
            inherited_sensitive=tuple(body.sensitive),
            approval=approval,
            script_tools=script_tools_in(body.request),
        )

    async def with_fingerprint(self) -> Self:
        tool, workspace_id = self.intent.tool, self.intent.workspace_id
        fingerprint = await self.arguments.fingerprint(tool, workspace_id, self.file_hashes())
        return replace(self, fingerprint=fingerprint)

    def made_by(self, source: "CallRequest", fingerprint: bytes) -> Self:
        """This request as a script's call. `source` is the script, or another of its calls."""
        intent = deepcopy(self.intent)
        intent.parent_call_id = source.intent.parent_call_id or source.intent.call_id
        return replace(
            self,
            intent=intent,
            caller=replace(self.caller, in_script=True),
            fingerprint=fingerprint,
            script_tools=source.script_tools,
            can_wait=source.can_wait and not source.intent.workspace_id,
        )

    def lets_script_call(self, tool: str) -> bool:
        narrowed_out = self.script_tools is not None and tool not in self.script_tools
        never = tool == SCRIPT_TOOL or tool in WORKSPACE_FILE_TOOLS
        return self.caller.may_call(tool) and not (narrowed_out or never)

    def may_call(self, tool: str) -> bool:
        if self.intent.parent_call_id:
            return self.lets_script_call(tool)
        return self.caller.may_call(tool)

    def file_hashes(self) -> list[call_pb2.File]:
        return self.files.describe(content=False) if self.files else []

    def sensitive_with(self, pointers: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*pointers, *self.inherited_sensitive)))


def new_call_id(unix_nano: int) -> str:
    """Time first, so that the ledger's index grows at its end. An id grants nothing."""
    return f"{unix_nano // 1_000_000:012x}{random.getrandbits(80):020x}"


def identify(call: call_pb2.Call, source: record_pb2.Intent | call_pb2.Call) -> call_pb2.Call:
    """Fills in the fields that say which call this is."""
    call.call_id, call.tool, call.trace_id = source.call_id, source.tool, source.trace_id
    call.fallback_for = source.fallback_for
    return call


def script_tools_in(envelope: runtime_pb2.ExecuteRequest) -> ToolSet | None:
    names = envelope.script_tools
    return ToolSet(names, code_by_name_only=True) if names else None


def _take_arguments(
    envelope: runtime_pb2.ExecuteRequest, message: Message | None = None
) -> Arguments:
    arguments = Arguments(envelope.arguments_json, envelope.dialect, message)
    envelope.arguments_json, envelope.dialect = "", runtime_pb2.DIALECT_UNSPECIFIED
    return arguments
