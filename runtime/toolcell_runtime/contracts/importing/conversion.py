"""Converts a list of tools to the text of one .proto file."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from toolcell.v1 import tool_pb2
from toolcell_runtime.contracts.importing.drafts import BadSchema, Definitions
from toolcell_runtime.contracts.importing.messages import MessageBuilder, ProtoMessage
from toolcell_runtime.contracts.importing.naming import Names, camel_case
from toolcell_runtime.contracts.importing.numbering import number_fields
from toolcell_runtime.contracts.importing.proto_text import Rpc, proto_text
from toolcell_runtime.contracts.names import TOOL_NAME, tool_name
from toolcell_runtime.contracts.subschemas import Schema, definitions_used

_TOOL: Any = tool_pb2.tool


@dataclass(frozen=True, eq=False)
class ImportedTool:
    """A tool as its importer found it."""

    name: str
    description: str
    arguments: Schema
    """The JSON Schema of an object."""
    result: Schema | None
    """The JSON Schema of an object, or None for any object."""
    options: tool_pb2.ToolOptions
    document: Schema | None = None
    """What `$ref`s point into, if not the schemas themselves. Tools that share it share types."""


@dataclass(frozen=True)
class Conversion:
    text: str
    skipped: dict[str, str]
    """Why each tool that is not in the text could not be converted."""


def to_proto(
    package: str, tools: Sequence[ImportedTool], previous: FileDescriptorProto | None = None
) -> Conversion:
    """`previous` is the file of an earlier import. Its field numbers and safeguards are kept."""
    previous = previous or FileDescriptorProto()
    names, definitions = Names(), Definitions()
    builder = MessageBuilder(definitions, names)
    service = names.take("Tools")
    earlier = {
        tool_name(method.name, options := method.options.Extensions[_TOOL]): options
        for each in previous.service
        for method in each.method
    }
    # An RPC would hide a message with the same name.
    rpc_names = [names.take(camel_case(tool.name, "Tool")) for tool in tools]
    rpcs: dict[str, Rpc] = {}
    skipped: dict[str, str] = {}
    messages: dict[ProtoMessage, None] = {}
    used: dict[str, Schema] = {}
    for tool, rpc_name in zip(tools, rpc_names, strict=True):
        shared = dict(builder.shared)
        try:
            if tool.name in rpcs:
                raise BadSchema("two tools have this name")
            if not TOOL_NAME.fullmatch(tool.name):
                raise BadSchema("a tool's name must be 1 to 64 of A-Z a-z 0-9 _ -")
            rpc = _rpc(tool, rpc_name, builder, definitions)
            new = _new_messages([rpc.request, rpc.response], messages)
            schemas = [each.schema for each in new] + [
                f.schema for each in new for f in each.fields
            ]
            used |= definitions_used(schemas, definitions)
        except (BadSchema, RecursionError) as error:
            skipped[tool.name] = str(error) if isinstance(error, BadSchema) else _TOO_DEEP
            builder.shared = shared  # Those added since may be half built.
            continue
        if tool.name in earlier and earlier[tool.name].requires_approval:
            rpc.options.requires_approval = True
        rpcs[tool.name] = rpc
        messages |= new
    before = {each.name: each for each in previous.message_type}
    for message in messages:
        number_fields(message, before.get(message.name))
    return Conversion(proto_text(package, service, [*rpcs.values()], [*messages], used), skipped)


_TOO_DEEP = "its schema is nested too deeply"


def _rpc(tool: ImportedTool, name: str, builder: MessageBuilder, definitions: Definitions) -> Rpc:
    def root(schema: Schema, suffix: str) -> ProtoMessage:
        rewritten = definitions.rewrite(schema, tool.document or schema, name)
        return builder.root(rewritten, name + suffix, is_closed=suffix == "Request")

    options = copy.deepcopy(tool.options)
    options.name, options.verbatim = tool.name, True
    request, response = root(tool.arguments, "Request"), root(tool.result or {}, "Response")
    return Rpc(name, tool.description, options, request, response)


def _new_messages(
    roots: Iterable[ProtoMessage], known: dict[ProtoMessage, None]
) -> dict[ProtoMessage, None]:
    """The roots and the messages that they hold, in reading order, except those already known."""
    found: dict[ProtoMessage, None] = {}
    pending = [*roots][::-1]
    while pending:
        if (message := pending.pop()) not in found and message not in known:
            found[message] = None
            pending += [field.message for field in reversed(message.fields) if field.message]
    return found
