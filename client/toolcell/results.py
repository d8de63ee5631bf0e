"""What the runtime answers, as plain Python values."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from typing_extensions import Self

from toolcell.v1 import call_pb2, runtime_pb2, tool_pb2


class StrEnum(str, enum.Enum):
    """Stands in for enum.StrEnum, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)


class Outcome(StrEnum):
    """How a call ended. proto/toolcell/v1/call.proto describes each."""

    OK = "OK"
    TOOL_ERROR = "TOOL_ERROR"
    INVALID_ARGUMENTS = "INVALID_ARGUMENTS"
    INVALID_RESULT = "INVALID_RESULT"
    UNKNOWN_TOOL = "UNKNOWN_TOOL"
    DENIED = "DENIED"
    PENDING_APPROVAL = "PENDING_APPROVAL"
    TIMEOUT = "TIMEOUT"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    OUTPUT_LIMIT = "OUTPUT_LIMIT"
    CANCELLED = "CANCELLED"
    UNKNOWN = "UNKNOWN"
    OVERLOADED = "OVERLOADED"
    REJECTED = "REJECTED"
    RUNNING = "RUNNING"
    """Not ended yet. Only get_call, wait_call and cancel_call can return it."""

    @classmethod
    def from_proto(cls, value: int) -> "Outcome":
        # A newer runtime may know outcomes that this client does not.
        return _OUTCOMES.get(value, cls.UNKNOWN)


_OUTCOMES: dict[int, Outcome] = {
    number: Outcome(name.removeprefix("OUTCOME_")) if number else Outcome.RUNNING
    for name, number in call_pb2.Outcome.items()
}


class Dialect(StrEnum):
    """The flavour of JSON Schema that tools are described in and arguments are written to."""

    PLAIN = "plain"
    OPENAI = "openai"
    OPENAI_STRICT = "openai-strict"
    ANTHROPIC = "anthropic"
    ANTHROPIC_STRICT = "anthropic-strict"
    MCP = "mcp"

    def to_proto(self) -> "runtime_pb2.Dialect.ValueType":
        name = "UNSPECIFIED" if self is Dialect.PLAIN else self.name
        return runtime_pb2.Dialect.Value(f"DIALECT_{name}")


@dataclass(frozen=True)
class Tool:
    """A tool that the caller may call. proto/toolcell/v1/runtime.proto describes each field."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    version: str
    method: str
    category: str
    read_only: bool
    open_world: bool
    limits: tool_pb2.Limits
    server: str = ""
    workspace_key: str = ""
    may_need_approval: bool = False
    workspace_tools: Sequence[str] = ()

    def definition(self, dialect: Dialect | str) -> dict[str, Any]:
        """The tool's definition in the form that the API takes (for OpenAI, Chat Completions).

        Pass the dialect that was given to `list_tools`.
        """
        named: dict[str, Any] = {"name": self.name, "description": self.description}
        match Dialect(dialect):
            case Dialect.OPENAI | Dialect.OPENAI_STRICT:
                strict = dialect == Dialect.OPENAI_STRICT
                function = named | {"parameters": self.input_schema, "strict": strict}
                return {"type": "function", "function": function}
            case Dialect.ANTHROPIC:
                return named | {"input_schema": self.input_schema}
            case Dialect.ANTHROPIC_STRICT:
                return named | {"input_schema": self.input_schema, "strict": True}
            case Dialect.MCP:
                return named | {
                    "inputSchema": self.input_schema,
                    "outputSchema": self.output_schema,
                    "annotations": {
                        "readOnlyHint": self.read_only,
                        "openWorldHint": self.open_world,
                    },
                }
            case Dialect.PLAIN:
                return named | {
                    "input_schema": self.input_schema,
                    "output_schema": self.output_schema,
                    "method": self.method,
                    "version": self.version,
                }

    @classmethod
    def from_proto(cls, tool: runtime_pb2.Tool) -> Self:
        return cls(
            tool.name,
            tool.description,
            json.loads(tool.input_schema_json),
            json.loads(tool.output_schema_json),
            tool.version,
            tool.method,
            tool.category,
            tool.read_only,
            tool.open_world,
            tool.limits,
            tool.server,
            tool.workspace_key,
            may_need_approval=tool.may_need_approval,
            workspace_tools=tuple(tool.workspace_tools),
        )


@dataclass(frozen=True)
class Call:
    """One call and how it ended. proto/toolcell/v1/call.proto describes each field."""

    call_id: str
    tool: str
    outcome: Outcome
    result_json: str
    error: str | None
    violations: Sequence[call_pb2.Violation]
    limit: str | None
    stdout: bytes
    stderr: bytes
    exit_code: int | None
    files: dict[str, bytes]
    usage: call_pb2.Usage
    trace_id: str
    sandbox_id: str
    connections: Sequence[call_pb2.Connection]
    attempts: int
    fallback_for: str | None
    workspace_ended: bool
    executable: frozenset[str] = frozenset()
    """The paths of the returned files that may be executed."""
    links: dict[str, str] = field(default_factory=dict)
    """Each link's target, by its path."""
    removed_paths: Sequence[str] = ()
    notes: Sequence[str] = ()
    state_reset: bool = False
    output_truncated: bool = False
    inner_calls: Sequence[call_pb2.InnerCall] = ()

    @property
    def waiting_for(self) -> list[str]:
        """The ids of the calls that a person must decide. For a script, its inner calls."""
        if self.outcome is not Outcome.PENDING_APPROVAL:
            return []
        waits = call_pb2.OUTCOME_PENDING_APPROVAL
        inner = [each.call_id for each in self.inner_calls if each.outcome == waits]
        return inner or [self.call_id]

    @cached_property
    def result(self) -> Any:
        """The result as a dict, or None unless the outcome is OK."""
        return json.loads(self.result_json) if self.result_json else None

    @classmethod
    def from_proto(cls, call: call_pb2.Call) -> Self:
        return cls(
            call.call_id,
            call.tool,
            Outcome.from_proto(call.outcome),
            call.result_json,
            call.error or None,
            call.violations,
            call.limit or None,
            call.stdout,
            call.stderr,
            call.exit_code if call.HasField("exit_code") else None,
            # A file whose bytes were streamed is left out, so that it does not look empty.
            {file.path: file.content for file in call.files if file.content or not file.size},
            call.usage,
            call.trace_id,
            call.sandbox_id,
            call.connections,
            call.attempts,
            call.fallback_for or None,
            call.workspace_ended,
            frozenset(file.path for file in call.files if file.executable),
            {link.path: link.target for link in call.links},
            list(call.removed_paths),
            list(call.notes),
            call.state_reset,
            call.output_truncated,
            call.inner_calls,
        )


@dataclass(frozen=True)
class Started:
    call_id: str


@dataclass(frozen=True)
class Output:
    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class FileChunk:
    path: str
    data: bytes
    executable: bool = False


Event = Started | Output | FileChunk | Call
"""What a streamed call yields, in this order. The Call is last, and repeats no streamed bytes."""


def event_from_proto(reply: runtime_pb2.ExecuteStreamResponse) -> Event:
    match reply.WhichOneof("part"):
        case "call_id":
            return Started(reply.call_id)
        case "stdout":
            return Output("stdout", reply.stdout)
        case "stderr":
            return Output("stderr", reply.stderr)
        case "file":
            return FileChunk(reply.file.path, reply.file.data, reply.file.executable)
        case _:
            return Call.from_proto(reply.call)
