"""Rewrites the JSON Schema of any draft, or of OpenAPI, as draft 2020-12 with named definitions."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from toolcell_runtime.contracts.importing.naming import Names, camel_case
from toolcell_runtime.contracts.subschemas import (
    ANNOTATIONS,
    DEFINITIONS,
    HOLDS_LIST,
    HOLDS_NAMED,
    HOLDS_ONE,
    Schema,
)

_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_NUMBER = (int, float)
# The keywords that are copied, with the Python type that a valid one has.
_COPIED: dict[str, Any] = {
    **dict.fromkeys(ANNOTATIONS - {"title"}, str),
    **dict.fromkeys(["deprecated", "readOnly", "writeOnly", "uniqueItems"], bool),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _NUMBER),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "multipleOf"], _NUMBER),
    **dict.fromkeys(["minProperties", "maxProperties", "minContains", "maxContains"], _NUMBER),
    **dict.fromkeys(["enum", "examples", "required"], list),
    **dict.fromkeys(["const", "default"], object),
    "dependentRequired": dict,
    "pattern": str,
}


class BadSchema(Exception):
    """The schema cannot be converted. The message says why."""


@dataclass(eq=False)
class _Document:
    root: Any
    owner: str
    """A prefix for the names of its definitions, where another document has taken them."""


class Definitions:
    """The targets of all `$ref`s, each rewritten once and given a name of its own."""

    def __init__(self) -> None:
        self._documents: dict[int, _Document] = {}
        self._name_of: dict[tuple[_Document, str], str] = {}
        self._originals: dict[str, tuple[_Document, str]] = {}
        self._rewritten: dict[str, Schema] = {}
        self._names = Names()

    def rewrite(self, schema: Any, root: Any, owner: str) -> Schema:
        """`root` is what the schema's references point into."""
        return self._rewrite(schema, self._documents.setdefault(id(root), _Document(root, owner)))

    def __getitem__(self, name: str) -> Schema:
        if name not in self._rewritten:
            document, pointer = self._originals[name]
            self._rewritten[name] = self._rewrite(
                _follow(document.root, pointer), document, pointer
            )
        return self._rewritten[name]

    def _reference(self, pointer: str, document: _Document) -> str:
        if (document, pointer) not in self._name_of:
            _follow(document.root, pointer)
            name = camel_case(unquote(pointer).rpartition("/")[2].strip("#") or document.owner)
            name = self._names.take(document.owner + name if name in self._names else name)
            self._name_of[document, pointer], self._originals[name] = name, (document, pointer)
        return DEFINITIONS + self._name_of[document, pointer]

    def _rewrite(self, given: Any, document: _Document, within: str = "#") -> Schema:
        """`within` is the definition that the schema is part of."""
        if isinstance(given, bool):
            return {} if given else {"not": {}}
        if not isinstance(given, dict):
            raise BadSchema(f"{json.dumps(given, default=str)[:60]} stands where a schema should")

        def inner(each: Any) -> Schema:
            return self._rewrite(each, document, within)

        schema: Schema = {}
        for keyword, value in _with_current_keywords(given).items():
            if keyword == "$ref" and isinstance(value, str):
                schema[keyword] = self._reference(value, document)
            elif keyword in ("$recursiveRef", "$dynamicRef"):
                schema["$ref"] = self._reference(within, document)
            elif keyword == "type":
                schema |= _type_keyword(value)
            elif keyword in HOLDS_ONE:
                schema[keyword] = value if isinstance(value, bool) else inner(value)
            elif keyword in HOLDS_LIST and isinstance(value, list) and value:
                schema[keyword] = [inner(each) for each in value]
            elif keyword in HOLDS_NAMED and isinstance(value, dict):
                schema[keyword] = {str(name): inner(each) for name, each in value.items()}
            elif keyword in _COPIED and isinstance(value, _COPIED[keyword]):
                # YAML gives dates where JSON has strings.
                text = json.dumps(value, default=str)
                with suppress(ValueError):  # Python allows a default or a bound to be infinite.
                    schema[keyword] = json.loads(text, parse_constant=int)
        if "pattern" in schema and not _is_valid_pattern(schema["pattern"]):
            schema["$comment"] = (
                f"Should match, but is not checked against: {schema.pop('pattern')}"
            )
        if "required" in schema:
            schema["required"] = _required(schema)
        if given.get("nullable") is True or given.get("x-nullable") is True:
            outer: Schema = {
                key: schema.pop(key) for key in ("description", "default") if key in schema
            }
            return {"anyOf": [schema, {"type": "null"}], **outer}
        return schema


def _follow(root: Any, pointer: str) -> Any:
    if pointer != "#" and not pointer.startswith("#/"):
        raise BadSchema(f"the $ref {pointer[:200]!r} does not point into the same document")
    try:
        for part in unquote(pointer).split("/")[1:]:
            step = part.replace("~1", "/").replace("~0", "~")
            root = root[int(step) if isinstance(root, list) else step]
    except (LookupError, TypeError, ValueError):
        raise BadSchema(f"the $ref {pointer[:200]!r} points to nothing") from None
    return root


def _with_current_keywords(given: Schema) -> Schema:
    schema = dict(given)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    if isinstance(dependencies := schema.get("dependencies"), dict):
        for name, needed in dependencies.items():
            keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
            if isinstance(earlier := schema.get(keyword, {}), dict):
                schema[keyword] = earlier | {name: needed}
    if "example" in schema:
        schema.setdefault("examples", [schema["example"]])
    # A discriminator picks the alternative, so OpenAPI's authors let alternatives overlap.
    if "discriminator" in schema and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if schema.get("type") == "file":
        schema |= {"type": "string", "format": "binary"}
    return schema


def _type_keyword(value: Any) -> Schema:
    types = list(dict.fromkeys(map(str, value))) if isinstance(value, list) else [str(value)]
    if unknown := set(types) - _TYPES:
        raise BadSchema(f"{min(unknown)[:60]!r} is not a type of JSON Schema")
    return {"type": types[0] if len(types) == 1 else types} if types else {}


def _required(schema: Schema) -> list[str]:
    """One message serves arguments and results, so it cannot require what only one of them has."""
    properties = schema.get("properties", {})
    return [
        name
        for name in dict.fromkeys(map(str, schema["required"]))
        if not (each := properties.get(name, {})).get("readOnly")
        and not (each.get("writeOnly") and each.get("format") != "password")
    ]


@lru_cache(1024)
def _is_valid_pattern(pattern: str) -> bool:
    try:
        jsonschema_rs.Draft202012Validator({"pattern": pattern})
    except ValueError:
        return False
    return True
