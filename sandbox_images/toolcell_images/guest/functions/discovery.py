"""The handler that `toolcell add python` runs to describe a module's functions in JSON Schema."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from toolcell_tool import ToolError

from . import docstrings, import_module
from .conversion import RESULT, Conversion
from .frameworks import Declared, Unsupported, declared


class _SchemaGenerator(GenerateJsonSchema):
    def enum_schema(self, schema: Any) -> dict[str, Any]:
        """Names the members of an enum whose values are numbers, which alone mean nothing."""
        made = super().enum_schema(schema)
        if made.get("type") != "string":
            names = ", ".join(f"{each.value!r} is {each.name}" for each in schema["members"])
            made["description"] = f"{made.get('description', '')} {names}.".strip()
        return made


def describe(request: dict[str, Any]) -> dict[str, Any]:
    """Takes `module` and `only`. Gives `tools`, the `document` they refer to, and `skipped`."""
    try:
        module = import_module(request["module"])
    except ModuleNotFoundError as error:
        return {"missing": error.name}
    warnings.simplefilter("ignore")  # About defaults that are not JSON, which are just not shown.
    found, skipped = {}, {}
    for attribute, each in _chosen(vars(module), request["only"]).items():
        try:
            found[attribute] = each, *_adapters(Conversion(each))
        except Unsupported as reason:
            skipped[attribute] = str(reason)
    inputs: list[Any] = []
    for attribute, (_, _, arguments, result) in found.items():
        inputs += [(attribute, "validation", arguments), (attribute, "serialization", result)]
    schemas, document = pydantic.TypeAdapter.json_schemas(inputs, schema_generator=_SchemaGenerator)
    tools = []
    for attribute, (each, conversion, _, _) in found.items():
        name = schemas[attribute, "validation"]["$ref"].rpartition("/")[2]
        arguments, result = dict(document["$defs"][name]), schemas[attribute, "serialization"]
        tools.append(_tool(attribute, each, conversion, arguments, result))
    for definition in document.get("$defs", {}).values():
        if "properties" in definition and "description" in definition:
            parsed = docstrings.parse(definition["description"])
            if parsed.params:
                docstrings.describe_properties(definition, parsed)
                definition["description"] = docstrings.prose(parsed)
    return {"tools": tools, "document": document, "skipped": skipped}


def _chosen(namespace: dict[str, Any], only: list[str]) -> dict[str, Declared]:
    """Those named; else those that a framework decorates; else the module's public functions."""
    every = {name: each for name in [*namespace] if (each := declared(namespace[name], namespace))}
    own = {
        name: each
        for name, each in every.items()
        if getattr(each.function, "__module__", None) == namespace["__name__"]
    }
    if only:
        by_name = {each.name: name for name, each in every.items()} | {name: name for name in every}
        if unknown := [name for name in only if name not in by_name]:
            known = ", ".join(own) or "none"
            raise ToolError(f"There is no function named {unknown[0]}. Its functions are: {known}.")
        return {by_name[name]: every[by_name[name]] for name in only}
    if decorated := {name: each for name, each in every.items() if each.is_decorated}:
        return decorated
    if "__all__" in namespace:
        return {name: every[name] for name in namespace["__all__"] if name in every}
    return {name: each for name, each in own.items() if name[0] != "_" and name != "main"}


def _adapters(conversion: Conversion) -> tuple[Conversion, Any, Any]:
    arguments = pydantic.TypeAdapter(conversion.model)
    try:
        arguments.json_schema()
    except pydantic.PydanticUserError as error:
        kind = error.message.removeprefix("Cannot generate a JsonSchema for ")
        raise Unsupported(f"a parameter's type, {kind}, cannot be made from JSON") from None
    try:
        result = pydantic.TypeAdapter(conversion.returned)
        result.json_schema(mode="serialization")
    except Exception:  # pydantic does not know the type, so its JSON is not described.
        result = pydantic.TypeAdapter(Any)
    return conversion, arguments, result


def _tool(
    attribute: str, each: Declared, conversion: Conversion, arguments: Any, result: Any
) -> dict[str, Any]:
    parsed = docstrings.parse(each.function.__doc__ or "")
    docstrings.describe_properties(arguments, parsed)
    docstrings.add_documented_types(arguments, parsed, inspect.signature(each.function))
    # A framework's description is often the whole docstring, whose parameters are shown already.
    stated = docstrings.parse(each.description) if each.description else parsed
    description = docstrings.prose(stated)
    if (
        returns := (stated.returns or parsed.returns)
        and (stated.returns or parsed.returns).description  # type: ignore[union-attr]
    ):
        description = f"{description}\n\nReturns: {returns}".strip()
    if conversion.wraps_result:
        result = {
            "type": "object",
            "properties": {RESULT: result},
            "required": [RESULT],
            "additionalProperties": False,
        }
    return {
        "name": each.name or attribute,
        "attribute": attribute,
        "description": description,
        "arguments": arguments,
        "result": result,
        "read_only": each.read_only,
        "requires_approval": each.requires_approval,
    }
