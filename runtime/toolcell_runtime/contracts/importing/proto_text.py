"""Writes services and messages as .proto text. No author's text can leave its comment or string."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from google.protobuf import text_format

from toolcell.v1 import tool_pb2
from toolcell_runtime.contracts.importing.messages import ProtoField, ProtoMessage
from toolcell_runtime.contracts.subschemas import Schema
from toolcell_runtime.core.invisible import is_visible

_WIDTH = 100
_JSON_PIECE = re.compile(r".{1,80}(?:, |$)|.{1,80} |.{1,80}")


class Rpc(NamedTuple):
    name: str
    description: str
    options: tool_pb2.ToolOptions
    request: ProtoMessage
    response: ProtoMessage


def proto_text(
    package: str,
    service: str,
    rpcs: Sequence[Rpc],
    messages: Sequence[ProtoMessage],
    definitions: Mapping[str, Schema],
) -> str:
    uses_struct = any(f.type.startswith("google.") for each in messages for f in each.fields)
    imports = ["google/protobuf/struct.proto"] * uses_struct + ["toolcell/v1/tool.proto"]
    blocks = [
        "// Written by `toolcell add`. Comments are the descriptions that a model reads.",
        'syntax = "proto3";',
        f"package {package};",
        "\n".join(f'import "{name}";' for name in imports),
        f"service {service} {{\n" + "\n\n".join("\n".join(_rpc(rpc)) for rpc in rpcs) + "\n}",
        *("\n".join(_message(each, package)) for each in messages),
        *(
            f'option (toolcell.v1.json_definition) = {{\n  name: "{name}"\n'
            f"  schema: {_json(schema, '    ')}\n}};"
            for name, schema in sorted(definitions.items())
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _rpc(rpc: Rpc) -> Iterator[str]:
    yield from _comment(rpc.description, "  ")
    yield f"  rpc {rpc.name}({rpc.request.name}) returns ({rpc.response.name}) {{"
    yield "    option (toolcell.v1.tool) = {"
    yield text_format.MessageToString(
        rpc.options, indent=6, as_utf8=False, use_short_repeated_primitives=True
    ).rstrip()
    yield "    };\n  }"


def _message(message: ProtoMessage, package: str) -> Iterator[str]:
    yield from _comment(message.description, "")
    yield f"message {message.name} {{"
    if message.schema:
        yield f"  option (toolcell.v1.json_schema) = {_json(message.schema, '    ')};"
    if message.reserved:
        yield f"  reserved {', '.join(map(str, message.reserved))};"
    for field in message.fields:
        yield from _comment(field.description, "  ")
        yield _field(field, package)
    yield "}"


def _field(field: ProtoField, package: str) -> str:
    # The entry type that protoc makes for a map would hide a message with the same name.
    name = f".{package}.{field.type}" if field.type.endswith("Entry") else field.type
    scalar = f"optional {name}" if name[0].islower() and "." not in name else name
    declared = {"map": f"map<string, {name}>", "repeated": f"repeated {name}", "": scalar}
    start = f"  {declared[field.label]} {field.name} = {field.number}"
    parts = [f"{flag}: true" for flag in ("required", "nullable", "others") if getattr(field, flag)]
    if not field.others and field.json_name != field.name:
        parts.insert(0, f"name: {_literal(field.json_name)}")
    if field.schema:
        parts.append(f"schema: {_json(field.schema, '      ')}")
    options = ["(toolcell.v1.sensitive) = true"] * field.sensitive
    if parts:
        short = f"(toolcell.v1.json) = {{{', '.join(parts)}}}"
        fits = len(start) + len(", ".join([*options, short])) + 4 <= _WIDTH
        lines = "".join(f"\n    {part}" for part in parts)
        options.append(short if fits else f"(toolcell.v1.json) = {{{lines}\n  }}")
    return f"{start} [{', '.join(options)}];" if options else f"{start};"


def _comment(text: str, indent: str) -> Iterator[str]:
    for line in text.strip().expandtabs(4).splitlines():
        # A reviewer must be able to see all that the model will read.
        shown = _escaped(re.sub(r"[^\S ]", " ", line))
        width = _WIDTH - len(indent) - 3
        parts = textwrap.wrap(shown, width, break_long_words=False, break_on_hyphens=False)
        yield from (f"{indent}// {part}".rstrip() for part in parts or [""])


def _json(schema: Schema, indent: str) -> str:
    """The schema as string literals, one to a line, which protoc joins."""
    text = _escaped(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    return f"\n{indent}".join(_literal(piece) for piece in _JSON_PIECE.findall(text))


def _escaped(text: str) -> str:
    """Writes each character that cannot be seen as its JSON escape."""
    if is_visible(text):
        return text
    return "".join(char if is_visible(char) else json.dumps(char)[1:-1] for char in text)


def _literal(text: str) -> str:
    quote = "'" if '"' in text else '"'
    text = text.replace("\\", "\\\\").replace(quote, f"\\{quote}")
    if not is_visible(text):
        text = "".join(
            char if is_visible(char) else "".join(f"\\{byte:03o}" for byte in char.encode())
            for char in text
        )
    return f"{quote}{text}{quote}"
