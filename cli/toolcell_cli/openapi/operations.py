"""Lists a document's operations, and reads each into a tool's schemas and its request's recipe."""

import difflib
import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

from toolcell_cli.openapi.document import Document, Node, Unsupported, server_urls
from toolcell_cli.openapi.parameters import Place, declared, read_parameters
from toolcell_cli.openapi.request_bodies import kind_of, read_body
from toolcell_cli.openapi.schemas import Schema, Schemas, shape_of
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.operations import METHODS, check_operation

MAX_OPERATIONS = 5000
MAX_DESCRIPTION = 1024
# Well within the limits on a tool's and a folder's schemas, which arguments count towards too.
MAX_RESULT_TYPES_BYTES = 64 * 1024
MAX_ALL_RESULT_TYPES_BYTES = 8 * 1024 * 1024

_VARIABLE = re.compile(r"\{([^{}/]+)\}")
_MAX_NAME = 64
_RESULT_FIELDS: Schema = {
    "status": {"type": "integer", "description": "The HTTP status."},
    "body": {"description": "A response that is JSON."},
    "text": {"type": "string", "description": "A response that is text, or does not fit `body`."},
    "file": {"type": "string", "description": "The returned file with a binary or large response."},
    "headers": {
        "type": "object",
        "additionalProperties": {"type": "string"},
        "description": "The response's documented and paging headers, by lower-case name.",
    },
}


class Listed(NamedTuple):
    """An operation as the document lists it."""

    tool: str
    method: str
    path: str
    path_item: Node
    node: Node

    @property
    def template(self) -> str:
        """Some documents tell operations on one path apart by a query or a fragment."""
        return quote(re.split("[?#]", self.path)[0], safe="/%{}!$&'()*+,;=:@[]")


class Operation(NamedTuple):
    tool: str
    description: str
    tag: str
    arguments: Schema
    result: Schema
    recipe: dict[str, Any]
    """What the handler needs to make the request and read the response."""

    @property
    def rule(self) -> str:
        """Its entry in the upstream's `operations`."""
        return f"{self.recipe['method']} {self.recipe['path']}"


@dataclass
class Api:
    operations: list[Operation] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each other operation cannot be imported."""
    definitions: dict[str, Schema] = field(default_factory=dict)
    results: list[str] = field(default_factory=list)
    """The names of the definitions that describe results."""
    scopes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The OAuth scopes that these operations need, by the name of the security scheme."""


def read_api(
    document: Document, name: str, only: Sequence[str] = (), supplied: Collection[Place] = ()
) -> Api:
    """`supplied` is the parameters that the upstream adds, which therefore are no arguments."""
    schemas = Schemas(document)
    api = Api(definitions=schemas.definitions)
    listed = _list(document, name, api.skipped)
    chosen = _choose(listed, name, only) if only else listed
    if len(chosen) > MAX_OPERATIONS:
        raise SetupError(f"There are over {MAX_OPERATIONS:,} operations. Choose some with --only.")
    alike = defaultdict(list)
    for each in listed:
        alike[each.method, each.template.count("/")].append(each.template)
    for each in chosen:
        try:
            operation = _read(each, document, schemas, supplied)
        except Unsupported as reason:
            api.skipped[each.tool] = f"{reason}."
            continue
        others = alike[each.method, each.template.count("/")]
        if rivals := [other for other in others if _takes_precedence(other, each.template)]:
            operation.recipe["other_paths"] = rivals
        api.operations.append(operation)
        own = each.node.at("security")
        choices = (document.root.at("security") if own.value is None else own).elements()
        # Any one choice is enough, so each scheme counts with the first that names it.
        needs = {name: node for choice in reversed(choices) for name, node in choice.entries()}
        for scheme, scopes in needs.items():
            api.scopes[scheme].update(filter(None, scopes.texts()))
    _limit_typed_results(api.operations, schemas)
    api.results = schemas.result_names()
    return api


def snake_case(text: str) -> str:
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))  # é becomes e
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b|s[A-Z])[a-z])", "_", text)
    return "_".join(re.findall("[a-z0-9]+", words.lower()))


def _limit_typed_results(operations: list[Operation], schemas: Schemas) -> None:
    """Makes the largest responses plain JSON, so that their size keeps no tool from loading."""
    sizes = [schemas.size(each.result, MAX_RESULT_TYPES_BYTES) for each in operations]
    total = 0
    for size, operation in sorted(zip(sizes, operations, strict=True), key=lambda pair: pair[0]):
        total += size
        if size > MAX_RESULT_TYPES_BYTES or total > MAX_ALL_RESULT_TYPES_BYTES:
            operation.result["properties"]["body"] = _RESULT_FIELDS["body"]
            operation.recipe["response"]["shape"] = None


def _list(document: Document, name: str, skipped: dict[str, str]) -> list[Listed]:
    found: dict[str, Listed] = {}
    for path, item in document.root.at("paths").entries():
        if path.startswith("x-"):
            continue
        try:
            item = document.follow(item)
        except Unsupported as reason:
            skipped[path] = f"{reason}."
            continue
        for key, node in item.entries():
            if (method := key.upper()) not in (*METHODS, "TRACE", "QUERY"):
                continue
            try:
                node = document.follow(node)
            except Unsupported as reason:
                skipped[f"{method} {path}"] = f"{reason}."
                continue
            by_path = snake_case(f"{method} {path}")
            tool = f"{name}_{snake_case(node.text('operationId')) or by_path}"
            if len(tool) > _MAX_NAME or tool in found:
                digest = hashlib.sha256(ascii((key, path)).encode()).hexdigest()[:6]
                tool = f"{tool[: _MAX_NAME - 7].rstrip('_')}_{digest}"
            found[tool] = Listed(tool, method, path, item, node)
    return list(found.values())


def _choose(listed: list[Listed], name: str, only: Sequence[str]) -> list[Listed]:
    """An operation can be named by its id, or by its tool's name with or without the API's."""
    spellings = {each.tool.removeprefix(f"{name}_"): each.tool for each in listed}
    spellings |= {each.tool: each.tool for each in listed}
    spellings |= {each.node.text("operationId"): each.tool for each in reversed(listed)}
    spellings.pop("", None)  # From an operation that has no id.
    tools = set()
    for wanted in only:
        if not (tool := spellings.get(wanted) or spellings.get(snake_case(wanted))):
            close = difflib.get_close_matches(wanted, spellings, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise SetupError(f"The document has no operation {wanted!r}.{hint}")
        tools.add(tool)
    return [each for each in listed if each.tool in tools]


def _read(
    listed: Listed, document: Document, schemas: Schemas, supplied: Collection[Place]
) -> Operation:
    _, method, path, item, node = listed
    _check_destination(listed, document)
    nodes = declared(document, supplied, item, node)
    variables = list(dict.fromkeys(_VARIABLE.findall(re.split("[?#]", path)[0])))
    parameters = read_parameters(
        nodes, variables, schemas, supplied, is_swagger=document.is_swagger
    )
    properties = {each.argument: each.schema for each in parameters}
    required = [each.argument for each in parameters if each.required]
    recipe: dict[str, Any] = {"method": method, "path": listed.template}
    if query := path.partition("#")[0].partition("?")[2]:
        if "{" in query:
            raise Unsupported("its path has a variable in a query")
        recipe["query"] = quote(query, safe="%&=")
    recipe["parameters"] = {each.argument: each.wire for each in parameters}
    if body := read_body(document, node, nodes, schemas):
        if method not in ("GET", "HEAD", "OPTIONS"):
            properties["body"], recipe["body"] = body.schema, body.wire
            required += ["body"] if body.required else []
        elif body.required:
            raise Unsupported(f"it needs a body, which the broker refuses in a {method} request")
    result, recipe["response"] = _read_responses(node, document, schemas)
    return Operation(
        tool=listed.tool,
        description=_describe(listed),
        tag=snake_case(next(iter(node.at("tags").texts()), "")),
        arguments={"type": "object", "properties": properties, "required": required},
        result=result,
        recipe=recipe,
    )


def _check_destination(listed: Listed, document: Document) -> None:
    if listed.method not in METHODS:
        raise Unsupported(f"the broker does not pass {listed.method} requests")
    try:
        check_operation(f"{listed.method} {listed.template}")
    except ValueError as error:
        raise Unsupported(f"the broker would refuse the path {listed.path!r}: {error}") from None
    own, usual = (
        server_urls(listed.node) or server_urls(listed.path_item),
        server_urls(document.root),
    )
    if own and usual and not set(own) & set(usual):
        raise Unsupported(f"it goes to another server, {own[0]!r}")


def _read_responses(
    operation: Node, document: Document, schemas: Schemas
) -> tuple[Schema, dict[str, Any]]:
    """The result's schema, and how the handler reads a successful response."""
    responses = dict(operation.at("responses").entries())
    successes = [status for status in responses if status.startswith("2")] or ["default"]
    produces = operation.at("produces").texts() or document.root.at("produces").texts()
    bodies: list[Node] = []
    headers: list[str] = []
    media_types: list[str] = []
    for status in filter(responses.__contains__, successes):
        try:
            response = document.follow(responses[status])
        except Unsupported:
            continue
        content = dict(response.at("content").entries())
        if response.at("schema").value:
            content = dict.fromkeys(produces or ["*/*"], response)
        headers += [name.lower() for name, _ in response.at("headers").entries()]
        media_types += content
        bodies += [each.at("schema") for name, each in content.items() if kind_of(name) == "json"]
    is_one_type = bodies and all(each == bodies[0] for each in bodies)
    body = schemas.result(bodies[0]) if is_one_type else {}
    fields = _RESULT_FIELDS | {"body": body | _RESULT_FIELDS["body"]}
    result = {"type": "object", "properties": fields, "additionalProperties": False}
    accept = "application/json, */*;q=0.5" if bodies or not media_types else "*/*"
    return result, {"accept": accept, "headers": sorted(set(headers)), "shape": shape_of(body)}


def _describe(listed: Listed) -> str:
    node = listed.node
    summary, details = node.text("summary"), node.text("description")
    parts = ["Deprecated." if node.at("deprecated").value is True else ""]
    parts += [details] if details.startswith(summary) else [summary, details]
    text, request = "\n\n".join(filter(None, parts)), f"Sends {listed.method} {listed.template}."
    if len(text) > (room := max(MAX_DESCRIPTION - len(request) - 4, 0)):
        text = text[:room].rpartition(" ")[0] + " …"
    return f"{text}\n\n{request}".strip()


def _takes_precedence(other: str, template: str) -> bool:
    """Whether arguments could make `template` into a path that a server routes to `other`."""
    verdict = None
    for theirs, ours in zip(other.split("/"), template.split("/"), strict=True):
        if "{" not in theirs and "{" not in ours and theirs != ours:
            return False
        fixed = len(_VARIABLE.sub("", theirs)) - len(_VARIABLE.sub("", ours))
        if verdict is None and fixed:
            verdict = fixed > 0 and "{" in ours
    return bool(verdict)
