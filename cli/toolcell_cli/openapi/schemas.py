"""Turns a document's schemas into plain JSON Schemas that share one set of `$defs`.

An argument keeps its rules, so that a bad one is refused before a person is asked to approve it.
A result keeps only its types: servers stray from their documents, and by the time a response is
checked the request has taken effect.
"""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from toolcell_cli.openapi.document import Document, Node, Unsupported

Schema = dict[str, Any]

_DEFS = "#/$defs/"
_REF = re.compile(r'"#/\$defs/(\w+)"')
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_DECIMAL = re.compile(r"(-?[0-9]{1,30})(?:\.0*|(\.[0-9]+))?")
_NUMBER = (int, float)
# A keyword whose value has another type is a mistake in the document, and is left out.
_PLAIN_KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("format", "pattern", "contentEncoding"), (str,)),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), _NUMBER),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), (int,)),
    **dict.fromkeys(("minProperties", "maxProperties"), (int,)),
    **dict.fromkeys(("uniqueItems", "readOnly", "deprecated"), (bool,)),
    **dict.fromkeys(("default", "const"), (str, bool, list, dict, *_NUMBER)),
    "enum": (list,),
}
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "not")
_MAX_DEPTH = 64


class Schemas:
    """Converts the schemas of one document. `definitions` gains each one that is referred to."""

    def __init__(self, document: Document) -> None:
        self.definitions: dict[str, Schema] = {}
        self._document = document
        self._names: dict[tuple[str, str], str] = {}
        self._pending: list[tuple[str, Node, Callable[[Node, int], Schema]]] = []

    def argument(self, node: Node) -> Schema:
        """Raises Unsupported if the schema, or one that it refers to, cannot be read."""
        return self._complete(self._strict, node)

    def result(self, node: Node) -> Schema:
        try:
            return self._complete(self._loose, node)
        except Unsupported:
            return {}

    def result_names(self) -> list[str]:
        """The definitions that describe results."""
        return [name for (_, suffix), name in self._names.items() if suffix]

    def size(self, schema: Schema, limit: int) -> int:
        """The bytes in a schema and in all that it refers to, counted until they pass `limit`."""
        total, pending = 0, [schema]
        seen: set[str] = set()
        while pending and total <= limit:
            text = json.dumps(pending.pop())
            total += len(text)
            names = {name for name in _REF.findall(text) if name in self.definitions} - seen
            seen |= names
            pending += [self.definitions[name] for name in names]
        return total

    def resolved(self, schema: Schema) -> Schema:
        """A converted schema, with its own `$ref` replaced by the definition."""
        for _ in range(_MAX_DEPTH):
            if "$ref" not in schema:
                return schema
            beside = {key: value for key, value in schema.items() if key != "$ref"}
            schema = self.definitions[schema["$ref"].removeprefix(_DEFS)] | beside
        raise Unsupported("its $refs go round in a circle")

    def _complete(self, convert: Callable[[Node, int], Schema], node: Node) -> Schema:
        """Converts a schema and all that it refers to, or leaves `definitions` as they were."""
        known = len(self._names)
        try:
            schema = convert(node, 0)
            while self._pending:
                name, target, convert = self._pending.pop()
                self.definitions[name] = convert(target, 0)
        except Unsupported:
            self._pending.clear()
            while len(self._names) > known:
                del self.definitions[self._names.popitem()[1]]
            raise
        return schema

    def _reference(self, node: Node, convert: Callable[[Node, int], Schema], suffix: str) -> Schema:
        self._document.follow(node)  # refuses a circle of nothing but $refs
        uri, target = self._document.target(node)
        if (uri, suffix) not in self._names:
            last = re.sub(r"\.(json|ya?ml)$", "", unquote(uri).rstrip("#").rpartition("/")[2])
            name = stem = (re.sub(r"[^A-Za-z0-9]+", "_", last).strip("_") or "Schema") + suffix
            count = 1
            while name in self.definitions:
                name = f"{stem}{(count := count + 1)}"
            self._names[uri, suffix] = name
            self.definitions[name] = {}
            self._pending.append((name, target, convert))
        return {"$ref": _DEFS + self._names[uri, suffix]}

    def _strict(self, node: Node, depth: int) -> Schema:
        if depth > _MAX_DEPTH:
            raise Unsupported(f"a schema is nested more than {_MAX_DEPTH} deep")
        if node.value is False:
            return {"not": {}}
        schema = _description(node) | _plain_keywords(node)
        if types := _types(node):
            schema["type"] = types[0] if len(types) == 1 else types
        elif node.text("type") == "file":
            schema |= {"type": "string", "format": "binary"}
        if node.text("contentMediaType") and "contentEncoding" not in schema:
            schema.setdefault("format", "binary")
        if True in (node.at("nullable").value, node.at("x-nullable").value):
            schema["nullable"] = True
        if required := node.at("required").texts():
            schema["required"] = list(dict.fromkeys(required))
        if node.text("$ref"):
            schema |= self._reference(node, self._strict, "")
        return _with_usable_enum(schema | self._subschemas(node, depth + 1))

    def _subschemas(self, node: Node, depth: int) -> Schema:
        found: Schema = {}
        for key in _ONE_SCHEMA:
            if isinstance((child := node.at(key)).value, dict):
                found[key] = self._strict(child, depth)
        if node.at("not").value and found.get("not") == {}:
            del found["not"]  # All its keywords were left out, so it would refuse every value.
        if isinstance(others := node.at("additionalProperties").value, bool):
            found["additionalProperties"] = others
        for key in ("properties", "patternProperties"):
            if named := {name: self._strict(each, depth) for name, each in node.at(key).entries()}:
                found[key] = named
        for key in ("allOf", "anyOf", "oneOf", "prefixItems"):
            if listed := [self._strict(each, depth) for each in node.at(key).elements()]:
                found[key] = listed
        # Documents often list choices that overlap, which `oneOf` would refuse and servers accept.
        if "oneOf" in found and "anyOf" not in found:
            found["anyOf"] = found.pop("oneOf")
        return found

    def _loose(self, node: Node, depth: int) -> Schema:
        if depth > _MAX_DEPTH:
            return {}
        described = _description(node)
        choices = [*node.at("anyOf").elements(), *node.at("oneOf").elements()]
        choices = [each for each in choices if each.text("type") != "null"]
        if node.text("$ref"):
            return self._reference(node, self._loose, "Result") | described
        if (
            not node.at("properties").value
            and len(only := choices + node.at("allOf").elements()) == 1
        ):
            return self._loose(only[0], depth + 1) | described
        if not choices and (found := self._properties(node, depth, set())):
            properties = {name: self._loose(each, depth + 1) for name, each in found.items()}
            nullable = {name: _or_null(each) for name, each in properties.items()}
            return {"type": "object", "properties": nullable} | described
        match [kind for kind in _types(node) if kind != "null"]:
            case ["array"]:
                return {
                    "type": "array",
                    "items": self._loose(node.at("items"), depth + 1),
                } | described
            case ["string"] if node.text("format") == "password":  # It makes the field sensitive.
                return {"type": "string", "format": "password"} | described
            case [kind]:
                return {"type": kind} | described
        return described

    def _properties(self, node: Node, depth: int, seen: set[int]) -> dict[str, Node]:
        """A schema's own properties, and those of the schemas in its `allOf`."""
        found: dict[str, Node] = {}
        for part in node.at("allOf").elements():
            if id(part.value) not in seen and depth < _MAX_DEPTH:
                seen.add(id(part.value))
                found |= self._properties(self._document.follow(part), depth + 1, seen)
        return found | dict(node.at("properties").entries())


def _plain_keywords(node: Node) -> Schema:
    found = {}
    for key, (value, _) in node.entries():
        types = _PLAIN_KEYWORDS.get(key, ())
        # Generators also write a number such as 10 as 10.0 or "10".
        if int in types and str not in types and (number := _DECIMAL.fullmatch(str(value))):
            value = float(value) if number[2] else int(number[1])
        if type(value) in types and value != []:
            found[key] = value
    return found


def _with_usable_enum(schema: Schema) -> Schema:
    """Corrects two common mistakes, either of which would leave no value valid."""
    kind, choices = schema.get("type"), schema.get("enum")
    if choices and kind == "array" and not any(isinstance(each, list) for each in choices):
        del schema["enum"]
        schema["items"] = _with_usable_enum(schema.get("items", {}) | {"enum": choices})
    elif choices and kind == "string":  # In YAML, unquoted choices are numbers or booleans.
        schema["enum"] = [
            json.dumps(each) if isinstance(each, _NUMBER) else each for each in choices
        ]
    return schema


def _or_null(schema: Schema) -> Schema:
    return schema | {"nullable": True} if schema.keys() & {"type", "$ref"} else schema


def _types(node: Node) -> list[str]:
    written = node.at("type").texts() or [node.text("type")]
    return [kind for kind in dict.fromkeys(written) if kind in _TYPES]


def _description(node: Node) -> Schema:
    return {"description": text} if (text := node.text("description")) else {}


def shape_of(schema: Schema) -> Any:
    """A result's schema in the short form that the handler's `responses.fits` reads."""
    if "$ref" in schema:
        return "#" + schema["$ref"].removeprefix(_DEFS)
    if "properties" in schema:
        return {name: shape_of(each) for name, each in schema["properties"].items()}
    return [shape_of(schema["items"])] if "items" in schema else schema.get("type")
