"""How a tool looks as a Python function, to a script and to the model that writes one."""

import keyword
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_MODULE_NAMES = frozenset({"CallError", "Result", "aio", "call", "map", "search"})
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_MAX_TYPE_DEPTH = 4
_MAX_LITERALS = 20


def python_names(names: Iterable[str], reserved: Collection[str] = _MODULE_NAMES) -> dict[str, str]:
    """A distinct identifier for each name. One that is already a free identifier stays as it is."""
    wanted = {name: _identifier(name) for name in names}
    chosen: dict[str, str] = {}
    taken = {*reserved, *keyword.kwlist}
    for name in sorted(wanted, key=lambda name: (wanted[name] != name or name in taken, name)):
        identifier = wanted[name]
        while identifier in taken:
            identifier += "_"
        taken.add(identifier)
        chosen[name] = identifier
    return {name: chosen[name] for name in wanted}


def _identifier(name: str) -> str:
    text = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_")
    return text if text[:1].isalpha() else f"n{text}"


@dataclass(frozen=True)
class Parameter:
    name: str
    field: str
    """The argument's name in the contract, which need not be an identifier."""
    annotation: str
    required: bool
    default: Any
    description: str

    def __str__(self) -> str:
        return f"{self.name}: {self.annotation}" + ("" if self.required else f" = {self.default!r}")


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    parameters: tuple[Parameter, ...]
    """The required ones first."""
    returns: str

    @classmethod
    def of(
        cls,
        name: str,
        description: str,
        input_schema: Mapping[str, Any],
        output_schema: Mapping[str, Any],
    ) -> "Function":
        """`name` is from `python_names`."""
        fields, required = input_schema.get("properties", {}), input_schema.get("required", ())
        parameters = []
        for field, identifier in python_names(fields, reserved=()).items():
            schema = fields[field] if isinstance(fields[field], dict) else {}
            annotation = _annotation(schema, input_schema)
            about = schema.get("default"), schema.get("description", "")
            parameters.append(Parameter(identifier, field, annotation, field in required, *about))
        parameters.sort(key=lambda each: not each.required)
        return cls(name, description, tuple(parameters), _annotation(output_schema, output_schema))

    def signature(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))}) -> {self.returns}"

    def docstring(self) -> str:
        lines = [f"{p.name}: {p.description}" for p in self.parameters if p.description]
        return "\n\n".join(filter(None, (self.description, "\n".join(lines))))

    def stub(self) -> str:
        text = self.docstring().replace("\\", "\\\\").replace('"""', r"\"\"\"").replace("\0", "")
        body = '"""' + text + " " * text.endswith('"') + '"""'
        return f"def {self.signature()}:\n{textwrap.indent(body, '    ')}"


def _annotation(schema: Any, root: Mapping[str, Any], depth: int = 0) -> str:
    """An object with known keys is written as a dict from each key to its type."""
    if not isinstance(schema, Mapping) or depth > _MAX_TYPE_DEPTH:
        return "Any"

    def inner(part: Any) -> str:
        return _annotation(part, root, depth + 1)

    if isinstance(reference := schema.get("$ref"), str):
        name = reference.removeprefix("#/$defs/")
        return inner(root if reference == "#" else root.get("$defs", {}).get(name))
    if 0 < len(values := schema.get("enum", ())) <= _MAX_LITERALS:
        return f"Literal[{', '.join(map(repr, values))}]"
    kind = schema.get("type")
    if isinstance(kind, list):
        return " | ".join(_annotation({**schema, "type": each}, root, depth) for each in kind)
    if kind == "array":
        return f"list[{inner(schema.get('items'))}]"
    if kind == "object":
        if fields := schema.get("properties"):
            return "{" + ", ".join(f"{key!r}: {inner(each)}" for key, each in fields.items()) + "}"
        values = schema.get("additionalProperties")
        return f"dict[str, {inner(values)}]" if isinstance(values, dict) else "dict"
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(map(inner, options)))
    return _SCALARS.get(str(kind), "Any")
