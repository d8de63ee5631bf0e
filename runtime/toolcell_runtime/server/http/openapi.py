"""The OpenAPI 3.1 document for one caller: every route, and an operation for each of its tools."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from toolcell.v1 import runtime_pb2
from toolcell_runtime.core.caller import WORKSPACE_FILE_TOOLS, Caller
from toolcell_runtime.server.http import mapping
from toolcell_runtime.server.http.comments import api_comments
from toolcell_runtime.server.http.problems import PROBLEM_JSON, Problem
from toolcell_runtime.server.http.routes import EVENTS, JSON, MULTIPART, ROUTES, Body, Route
from toolcell_runtime.server.tool_runtime import ToolRuntime

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_TOOL_PATH = "/v1/tools/{tool}"
_HEADERS = {
    "Idempotency-Key": "Makes a call safe to repeat: it runs at most once. At most 128 bytes.",
    "Toolcell-End-User": "The end user that the caller acts for, percent-encoded.",
}
_FORM = {
    "type": "object",
    "properties": {
        "arguments": {"type": "string", "description": "As JSON. For events, it must come first."},
        "file": {
            "type": "array",
            "items": {"type": "string", "format": "binary"},
            "description": "Each is put in the work folder, under its filename.",
        },
    },
    "additionalProperties": False,
}


async def document_for(service: ToolRuntime, caller: Caller) -> Json:
    tools = service.workspace_file_tools()
    request = runtime_pb2.ListToolsRequest()
    while True:
        page = await service.ListTools(request, caller)
        tools += page.tools
        if not page.next_page_token:
            return await asyncio.to_thread(document, tools)
        request.page_token = page.next_page_token


def document(tools: list[runtime_pb2.Tool]) -> Json:
    paths, components = _fixed_part()
    paths, schemas = dict(paths), dict(components["schemas"])
    for tool in tools:
        operation = _tool_operation(tool, paths[_TOOL_PATH]["post"], schemas)
        paths[_TOOL_PATH.format(tool=tool.name)] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Toolcell",
            "version": "1",
            "description": "Runs each tool call in a fresh sandbox. A call that was recorded "
            "answers 200, whatever its outcome. Other errors are problem details (RFC 9457).",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": components | {"schemas": schemas},
    }


def _tool_operation(tool: runtime_pb2.Tool, general: Json, schemas: Json) -> Json:
    arguments = _add_schema(schemas, f"{tool.name}.Arguments", tool.input_schema_json)
    result = _add_schema(schemas, f"{tool.name}.Result", tool.output_schema_json)
    typed = {"type": "object", "properties": {"result": {"anyOf": [result, {"type": "null"}]}}}
    answer = general["responses"]["200"]
    call = {"schema": {"allOf": [answer["content"][JSON]["schema"], typed]}}
    bodies = {JSON: {"schema": arguments}}
    if tool.name == "workspace_put":
        bodies[MULTIPART] = {"schema": _FORM}
    return {
        "operationId": f"call_{tool.name}",
        "tags": ["workspace files" if tool.name in WORKSPACE_FILE_TOOLS else "tools"],
        "description": tool.description,
        # The schema of the arguments is in the plain dialect.
        "parameters": [
            each
            for each in general["parameters"]
            if not each["$ref"].endswith((".tool", ".dialect"))
        ],
        "requestBody": {"required": True, "content": bodies},
        "responses": general["responses"]
        | {"200": answer | {"content": answer["content"] | {JSON: call}}},
    }


def _add_schema(schemas: Json, name: str, text: str) -> Json:
    """Adds a tool's schema, whose definitions become components too. Returns a reference to it."""

    def rebased(node: Any) -> Any:
        if isinstance(node, list):
            return [rebased(each) for each in node]
        if not isinstance(node, dict):
            return node
        node = {key: rebased(value) for key, value in node.items()}
        if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
            inner = target.replace("#/$defs/", "#.", 1)[1:]
            node["$ref"] = f"{_SCHEMAS}{name}{inner}"
        return node

    schema = rebased(msgspec.json.decode(text))
    schemas |= {f"{name}.{key}": each for key, each in schema.pop("$defs", {}).items()}
    schemas[name] = schema
    return {"$ref": f"{_SCHEMAS}{name}"}


@cache
def _fixed_part() -> tuple[Json, Json]:
    """The paths and components that every caller gets. They are shared, so never changed."""
    builder = _Builder()
    for route in ROUTES:
        builder.add(route)
    problem = {PROBLEM_JSON: {"schema": builder.schema(Problem)}}
    return builder.paths, {
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        "responses": {"Problem": {"description": "The request failed.", "content": problem}},
        "parameters": builder.parameters,
        "schemas": builder.schemas,
    }


class _Builder:
    """Collects the operations of routes, and the parameters and schemas that they refer to."""

    def __init__(self) -> None:
        self.paths: Json = defaultdict(dict)
        self.parameters: Json = {}
        self.schemas: Json = {}
        self._comments = api_comments()
        self._operation_ids: set[str] = set()

    def add(self, route: Route) -> None:
        operations, verb = self.paths[route.path], route.verb.lower()
        if verb not in operations:
            operations[verb] = self._operation(route)
        operations[verb]["responses"]["200"]["content"][route.produces] = self._answer(route)

    def schema(self, kind: Any) -> Json:
        [schema], named = msgspec.json.schema_components([kind], ref_template=_SCHEMAS + "{name}")
        self.schemas = named | self.schemas
        return schema

    def _operation(self, route: Route) -> Json:
        fields = route.request_type.fields_by_name
        parameters = [self._parameter(fields[name], "path") for name in route.pattern.groupindex]
        parameters += [self._parameter(field, "query") for field in route.query_fields.values()]
        parameters.append(self._header("Toolcell-End-User"))
        if route.body is not Body.NOTHING and "request_id" in fields:
            parameters.append(self._header("Idempotency-Key"))
        name = route.rpc
        if name in self._operation_ids:
            name += f"_{route.path.split('/')[2]}"
        self._operation_ids.add(name)
        operation = {
            "operationId": name,
            "tags": ["runtime"],
            "description": self._comments[route.method.full_name].partition("\n\n")[0],
            "parameters": parameters,
            "responses": {
                "200": {"description": "The answer.", "content": {}},
                "default": {"$ref": "#/components/responses/Problem"},
            },
        }
        if route.body is Body.ARGUMENTS:
            content: Json = {JSON: {"schema": {"type": "object"}}}
            content |= {MULTIPART: {"schema": _FORM}} if route.takes_form else {}
            operation["requestBody"] = {"content": content}
        elif route.body is Body.FIELDS:
            schema = self.schema(route.body_type)
            self._describe(route.request_type, mapping.request_name)
            operation["requestBody"] = {"content": {JSON: {"schema": schema}}}
        return operation

    def _answer(self, route: Route) -> Json:
        reply = route.answer_type
        if route.produces == EVENTS:
            names = ", ".join(reply.fields_by_name)
            text = f"Events called {names} or error. The data of each is a JSON object."
            return {"schema": {"description": text}}
        schema = self.schema(mapping.response_type(reply))
        self._describe(reply, lambda message: message.name)
        return {"schema": schema}

    def _parameter(self, field: FieldDescriptor, place: str) -> Json:
        key = f"{place}.{field.full_name.removeprefix('toolcell.v1.')}"
        self.parameters[key] = {
            "name": field.name,
            "in": place,
            "required": place == "path",
            "description": self._comments[field.full_name],
            "schema": self.schema(mapping.field_type(field, mapping.request_type)),
        }
        return {"$ref": f"#/components/parameters/{key}"}

    def _header(self, name: str) -> Json:
        schema = {"type": "string"}
        described = {"name": name, "in": "header", "description": _HEADERS[name], "schema": schema}
        self.parameters[name] = described
        return {"$ref": f"#/components/parameters/{name}"}

    def _describe(self, message: Descriptor, name_of: Callable[[Descriptor], str]) -> None:
        """Gives the schemas of a message, and of those in it, their comments."""
        schema = self.schemas.get(name_of(message))
        if schema is None or "description" in schema:
            return
        schema["description"] = self._comments[message.full_name]
        for field in message.fields:
            if (described := schema["properties"].get(mapping.json_name(field))) is not None:
                described["description"] = self._comments[field.full_name]
            if field.message_type:
                self._describe(field.message_type, name_of)
