"""Reads an operation's request body: the schema of the `body` argument, and how it is encoded."""

import re
from typing import Any, NamedTuple

from toolcell_cli.openapi.document import Document, Node, Unsupported
from toolcell_cli.openapi.parameters import schema_of, style_of
from toolcell_cli.openapi.schemas import Schema, Schemas

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"

_MEDIA_TYPE = re.compile(r"[\w.+*-]+/[\w.+*-]+(;[ -~]*)?", re.ASCII)
_KINDS = {
    "json": r"[/+]json$|^\*/\*$",
    "form": f"^{FORM}$",
    "multipart": f"^{MULTIPART}$",
    "text": r"^text/|[/+-](xml|yaml|ndjson|sdp|graphql|sql)$",
    "binary": "",
}
_MAX_DEPTH = 8
_FILE = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "The content, as text."},
        "base64": {"type": "string", "description": "The content, in base64."},
        "path": {"type": "string", "description": "A file that was sent with the call."},
        "filename": {"type": "string", "description": "The name to give the server."},
        "content_type": {"type": "string", "description": "Default: guessed from the name."},
    },
    "additionalProperties": False,
}
_FILE_OR_BASE64 = {"anyOf": [{"type": "string"}, _FILE]}
_HOW_TO_GIVE_A_FILE = "A file: an object with one of text, base64 and path, or a string of base64."


class Body(NamedTuple):
    schema: Schema
    required: bool
    wire: dict[str, Any]
    """How the handler encodes it: its `kind`, `media_type` and, for a form, its `fields`."""


def kind_of(media_type: str) -> str:
    essence = media_type.partition(";")[0].strip().lower()
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, essence))


def read_body(
    document: Document, operation: Node, parameters: list[Node], schemas: Schemas
) -> Body | None:
    if not document.is_swagger:
        return _from_request_body(document.follow(operation.at("requestBody")), schemas)
    consumes = operation.at("consumes").texts() or document.root.at("consumes").texts()
    if fields := [node for node in parameters if node.text("in") == "formData"]:
        return _from_form_parameters(fields, consumes, schemas)
    for node in parameters:
        if node.text("in") == "body":
            content = {each: {"schema": node.at("schema").value} for each in consumes or ["*/*"]}
            return _from_request_body(Node(node.value | {"content": content}, node.file), schemas)
    return None


def _from_request_body(node: Node, schemas: Schemas) -> Body | None:
    content = dict(node.at("content").entries())
    if not content:
        return None
    media_types = sorted(content, key=_preference)
    description, required = node.text("description"), node.at("required").value is True
    schema, wire = _encoded_as(media_types[0], content[media_types[0]], schemas)
    # Of a JSON body and a multipart form for the same request, only the form can carry files.
    for each in media_types[1:]:
        if kind_of(each) == "multipart" and wire["kind"] != "multipart":
            form, form_wire = _encoded_as(each, content[each], schemas)
            if any("file" in field for field in form_wire.get("fields", {}).values()):
                schema, wire = {"anyOf": [schema, form]}, form_wire | {"without_files": wire}
    description = description or schema.get("description") or "The request's body."
    if wire["kind"] == "binary":
        description += f" {_HOW_TO_GIVE_A_FILE}"
    return Body(schema | {"description": description}, required, wire)


def _preference(media_type: str) -> tuple[int, bool]:
    is_plain_json = media_type.partition(";")[0] == "application/json"
    return list(_KINDS).index(kind_of(media_type)), not is_plain_json


def _encoded_as(media_type: str, media: Node, schemas: Schemas) -> tuple[Schema, dict[str, Any]]:
    if not _MEDIA_TYPE.fullmatch(media_type):
        raise Unsupported(f"its body has the media type {media_type!r}, which is not valid")
    kind = kind_of(media_type)
    fields = {name: _field(encoding) for name, encoding in media.at("encoding").entries()}
    schema = schemas.argument(media.at("schema"))
    if "*" in media_type.partition(";")[0]:
        kind = "binary" if _is_binary(schemas.resolved(schema)) else kind
        media_type = {"json": "application/json", "text": "text/plain"}.get(kind, "")
    if kind == "binary":
        schema = _FILE_OR_BASE64
    elif kind == "text" and schemas.resolved(schema).get("type") != "string":
        schema = {"type": "string", "description": f"The request's body, as {media_type}."}
    elif kind == "multipart":
        schema = _with_files(schema, schemas, fields)
    return schema, {"kind": kind, "media_type": media_type} | ({"fields": fields} if fields else {})


def _field(encoding: Node) -> dict[str, Any]:
    """A form's field is written in a style only if it has one, and otherwise by its media type."""
    field = {"content_type": encoding.text("contentType").partition(",")[0].strip()}
    if any(key in ("style", "explode", "allowReserved") for key, _ in encoding.entries()):
        return field | style_of(encoding, "query", is_swagger=False)
    return field


def _from_form_parameters(nodes: list[Node], consumes: list[str], schemas: Schemas) -> Body:
    properties = {node.text("name"): schema_of(node, schemas) for node in nodes}
    fields = {node.text("name"): style_of(node, "query", is_swagger=True) for node in nodes}
    required = [node.text("name") for node in nodes if node.at("required").value is True]
    schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    schema |= {"description": "The form's fields."} | ({"required": required} if required else {})
    kinds = set(map(kind_of, consumes))
    if any(map(_is_binary, properties.values())) or kinds & {"form", "multipart"} == {"multipart"}:
        wire = {"kind": "multipart", "media_type": MULTIPART, "fields": fields}
        return Body(_with_files(schema, schemas, fields), bool(required), wire)
    return Body(schema, bool(required), {"kind": "form", "media_type": FORM, "fields": fields})


def _is_binary(schema: Schema) -> bool:
    return "binary" in (schema.get("format"), schema.get("contentEncoding"))


def _with_files(schema: Schema, schemas: Schemas, fields: dict[str, Any], depth: int = 0) -> Schema:
    """A form's schema, with each binary property replaced by a file and marked in `fields`."""
    form = dict(schemas.resolved(schema))
    for key in ("allOf", "anyOf"):
        if key in form and depth < 2:
            form[key] = [_with_files(each, schemas, fields, depth + 1) for each in form[key]]
    for name, original in form.get("properties", {}).items():
        leaves: list[Schema] = []
        replaced = _replace_binary(original, schemas, leaves)
        if not any(map(_is_binary, leaves)):
            continue
        # Where text is one of the choices, a string cannot also stand for a file's bytes.
        takes_text = any(leaf.get("type") == "string" and not _is_binary(leaf) for leaf in leaves)
        fields.setdefault(name, {})["file"] = "object" if takes_text else "object or base64"
        description = f"{replaced.get('description', '')} {_HOW_TO_GIVE_A_FILE}".strip()
        form["properties"] = form["properties"] | {name: replaced | {"description": description}}
    return form


def _replace_binary(
    schema: Schema, schemas: Schemas, leaves: list[Schema], depth: int = 0
) -> Schema:
    """Looks into lists and choices, and adds to `leaves` the other schemas that it finds."""
    found = schemas.resolved(schema)
    if depth < _MAX_DEPTH and len(leaves) < 100:
        if "items" in found:
            return found | {"items": _replace_binary(found["items"], schemas, leaves, depth + 1)}
        if "anyOf" in found:
            choices = [_replace_binary(each, schemas, leaves, depth + 1) for each in found["anyOf"]]
            return found | {"anyOf": choices}
    leaves.append(found)
    if _is_binary(found):
        return _FILE_OR_BASE64 | {"description": found.get("description", "")}
    return schema
