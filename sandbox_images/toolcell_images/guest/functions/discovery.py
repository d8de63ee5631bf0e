"""The handler that `toolcell add python` runs to describe a module's functions in JSON Schema."""

from __future__ import annotations

import inspect
import re
import warnings
from typing import Any

import docstring_parser
import pydantic
from toolcell_tool import ToolError

from . import import_module
from .conversion import RESULT, Conversion
from .frameworks import Declared, Unsupported, declared

_DOCUMENTED_TYPES = {
    **dict.fromkeys(["str", "string"], "string"),
    **dict.fromkeys(["int", "integer"], "integer"),
    **dict.fromkeys(["float", "number"], "number"),
    **dict.fromkeys(["bool", "boolean"], "boolean"),
    "list": "array",
    "dict": "object",
}
_DOCUMENTED_TYPE = re.compile(r"(\w+)(\[.*\]| of \w+)?(,? optional|, default.*)?", re.IGNORECASE)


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
    schemas, document = pydantic.TypeAdapter.json_schemas(inputs)
    tools = []
    for attribute, (each, conversion, _, _) in found.items():
        name = schemas[attribute, "validation"]["$ref"].rpartition("/")[2]
        arguments, result = dict(document["$defs"][name]), schemas[attribute, "serialization"]
        tools.append(_tool(attribute, each, conversion, arguments, result))
    for definition in document.get("$defs", {}).values():
        if "properties" in definition and "description" in definition:
            parsed = docstring_parser.parse(definition["description"])
            if parsed.params:
                _describe_properties(definition, parsed)
                definition["description"] = _prose(parsed)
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
    parsed = docstring_parser.parse(each.function.__doc__ or "")
    _describe_properties(arguments, parsed)
    _add_documented_types(arguments, parsed, inspect.signature(each.function))
    # A framework's description is often the whole docstring, whose parameters are shown already.
    stated = docstring_parser.parse(each.description) if each.description else parsed
    description = _prose(stated)
    if (
        returns := (stated.returns or parsed.returns)
        and (stated.returns or parsed.returns).description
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


def _prose(parsed: docstring_parser.Docstring) -> str:
    """All but the lists of parameters, results and exceptions."""
    sections = [
        f"{each.args[0].replace('_', ' ').capitalize()}:\n{text}"
        for each in parsed.meta
        if type(each) in (docstring_parser.DocstringMeta, docstring_parser.common.DocstringExample)
        and (text := "\n".join(filter(None, [getattr(each, "snippet", ""), each.description])))
    ]
    return "\n\n".join(filter(None, [(parsed.description or "").strip(), *sections]))


def _documented(parsed: docstring_parser.Docstring) -> dict[str, docstring_parser.DocstringParam]:
    """NumPy's style may describe several parameters at once, as in `x, y : int`."""
    return {name.strip(" *\\"): each for each in parsed.params for name in each.arg_name.split(",")}


def _describe_properties(schema: Any, parsed: docstring_parser.Docstring) -> None:
    for name, each in _documented(parsed).items():
        if name in schema.get("properties", ()) and each.description:
            schema["properties"][name].setdefault("description", each.description)


def _add_documented_types(
    schema: Any, parsed: docstring_parser.Docstring, signature: inspect.Signature
) -> None:
    for name, each in _documented(parsed).items():
        parameter = signature.parameters.get(name)
        match = _DOCUMENTED_TYPE.fullmatch(each.type_name or "")
        kind = match and _DOCUMENTED_TYPES.get(match[1].lower())
        if not (kind and parameter and parameter.annotation is parameter.empty):
            continue
        if (known := schema["properties"].get(name)) is not None and "type" not in known:
            known.pop("anyOf", None)
            known["type"] = [kind, "null"] if parameter.default is None else kind
