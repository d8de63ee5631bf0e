"""Reads an operation's parameters: the argument that each becomes, and how it is written."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from toolcell_cli.openapi.document import Document, Node, Unsupported
from toolcell_cli.openapi.schemas import Schema, Schemas
from toolcell_runtime.egress.upstream import is_dropped_header

Place = tuple[str, str]
"""Where a parameter goes, such as "query", and its name in lower case."""
CREDENTIALS: Place = ("header", "authorization")
"""Counts as supplied by any upstream that has a secret, wherever it sends it."""

_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "tabDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
_COLLECTION_FORMATS = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}
_SET_BY_THE_HANDLER = ("accept", "content-type", "authorization")
_CREDENTIAL_NAME = re.compile(r"(access_?)?token|api[-_]?key", re.IGNORECASE)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_COMPARISONS = {"<": "_lt", ">": "_gt"}
_MAX_NAME = 56


class Parameter(NamedTuple):
    argument: str
    schema: Schema
    required: bool
    wire: dict[str, Any]
    """How the handler writes it: its `name`, `in`, `style` and `explode`."""


def declared(document: Document, supplied: Collection[Place], *owners: Node) -> list[Node]:
    """The parameters of a path and then of its operation, which override them."""
    found = {}
    for owner in owners:
        for node in map(document.follow, owner.at("parameters").elements()):
            # Some documents list the credential as a parameter too, though it is sent another way.
            if CREDENTIALS in supplied and _CREDENTIAL_NAME.fullmatch(node.text("name")):
                node = Node(node.value | {"required": False}, node.file)
            found[node.text("in"), node.text("name")] = node
    return list(found.values())


def read_parameters(
    nodes: list[Node],
    variables: list[str],
    schemas: Schemas,
    supplied: Collection[Place],
    *,
    is_swagger: bool,
) -> list[Parameter]:
    """`variables` are those in the path, and `supplied` is what the upstream adds by itself."""
    in_path = {node.text("name"): node for node in nodes if node.text("in") == "path"}
    undeclared = {"in": "path", "schema": {"type": "string"}}
    ordered = [in_path.get(name) or Node(undeclared | {"name": name}, "") for name in variables]
    ordered += [node for node in nodes if node.text("in") not in ("path", "body", "formData")]
    found: dict[str, Parameter] = {}
    for node in ordered:
        name, place = node.text("name"), node.text("in")
        if not name or place not in _STYLES:
            raise Unsupported(f"the parameter {name!r} has no name, or goes in {place!r}")
        required = place == "path" or node.at("required").value is True
        if (place, name.lower()) in supplied or (
            place == "header" and name.lower() in _SET_BY_THE_HANDLER
        ):
            continue
        if not _can_be_sent(place, name, supplied):
            if required and name.lower() not in ("content-length", "host"):
                raise Unsupported(f"it needs the {place} {name!r}, which a tool may not set")
            continue
        argument = _argument_name(name, place, taken={"body", *found})
        wire = {"name": name, "in": place} | style_of(node, place, is_swagger=is_swagger)
        found[argument] = Parameter(argument, schema_of(node, schemas), required, wire)
    return list(found.values())


def schema_of(node: Node, schemas: Schemas) -> Schema:
    """In Swagger 2.0 a parameter is its own schema."""
    holder = next((media for _, media in node.at("content").entries()), node)
    schema = schemas.argument(holder.at("schema") if holder.at("schema").value else node)
    default = f"The {node.text('name')} parameter of the request."
    return schema | {"description": node.text("description") or schema.get("description", default)}


def style_of(node: Node, place: str, *, is_swagger: bool) -> dict[str, Any]:
    if media_type := next((name for name, _ in node.at("content").entries()), ""):
        return {"style": _STYLES[place][0], "explode": False, "json": "json" in media_type}
    if is_swagger:
        written = node.text("collectionFormat")
        style = _COLLECTION_FORMATS.get(written, _STYLES[place][0])
        return {"style": style, "explode": written == "multi"}
    style = node.text("style") or _STYLES[place][0]
    if style not in _STYLES[place]:
        raise Unsupported(f"a {place} parameter cannot have the style {style!r}")
    if style == "matrix":
        raise Unsupported('its path has a matrix parameter, and the broker refuses ";" in a path')
    explode = node.at("explode").value
    return {"style": style, "explode": explode if isinstance(explode, bool) else style == "form"}


def _can_be_sent(place: str, name: str, supplied: Collection[Place]) -> bool:
    if place not in ("header", "cookie"):
        return True
    if place == "cookie" or name.lower() == "cookie":  # It could act as another account.
        return CREDENTIALS not in supplied and bool(_HEADER_NAME.fullmatch(name))
    return bool(_HEADER_NAME.fullmatch(name)) and not is_dropped_header(name.encode())


def _argument_name(name: str, place: str, taken: Collection[str]) -> str:
    """The parameter's own name, unless it is taken or a model's API would refuse it."""
    if not re.fullmatch(rf"[A-Za-z0-9_.-]{{1,{_MAX_NAME}}}", name):
        spelt = name.translate(str.maketrans(_COMPARISONS))
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", spelt).strip("_")[:_MAX_NAME] or place
    candidates = (name, f"{name}_{place}", *(f"{name}_{n}" for n in range(2, len(taken) + 2)))
    return next(each for each in candidates if each not in taken)
