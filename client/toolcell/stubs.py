"""How a tool looks as a Python function, to a script and to the model that writes one.

    def get_order(id: str, lines: bool = False) -> {'total': int, 'note': NotRequired[str]}:
        '''Looks up one order.

        id: The order's number. (pattern='^[0-9]+$')
        result.total: In cents.'''

Objects are written as the dicts that a script passes and gets. A stub is for reading, not running.
"""

import keyword
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]

_MODULE_NAMES = frozenset({"CallError", "Result", "aio", "call", "map", "search"})
MAX_STUB_CHARS = 6000
# From the fullest form to the shortest. Each has, for the arguments and then for the result, how
# many levels of objects are spelled out and how many of those have their fields described.
_FORMS = (
    ((8, 8), (8, 8)),
    ((8, 8), (4, 1)),
    ((4, 2), (3, 0)),
    ((4, 2), (2, 0)),
    ((2, 2), (1, 0)),
    ((2, 1), (1, 0)),
    ((2, 0), (1, 0)),
    ((1, 0), (0, 0)),
)
_MAX_NESTING = 40
_MAX_LITERALS = 50
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_CONSTRAINTS = (
    *("format", "contentEncoding", "pattern", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "examples"),
)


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

    def __str__(self) -> str:
        return f"{self.name}: {self.annotation}" + ("" if self.required else f" = {self.default!r}")


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    parameters: tuple[Parameter, ...]
    """The required ones first."""
    returns: str
    notes: tuple[str, ...]
    """What the contract says about each argument and each part of the result."""

    @classmethod
    def of(
        cls, name: str, description: str, input_schema: Schema, output_schema: Schema
    ) -> "Function":
        """The fullest form whose stub fits in MAX_STUB_CHARS, or else the shortest.

        `name` is from `python_names`. Every form has all the parameters.
        """
        if len(description) > MAX_STUB_CHARS // 2:
            description = f"{description[: MAX_STUB_CHARS // 2]}…"
        for argument_levels, result_levels in _FORMS:
            arguments = _Types(input_schema, *argument_levels)
            result = _Types(output_schema, *result_levels, is_result=True)
            parameters, returns = arguments.parameters(), result.of(output_schema, "result", 0)
            notes = (*arguments.notes, *result.notes)
            function = cls(name, description, parameters, returns, notes)
            if len(function.stub()) <= MAX_STUB_CHARS:
                break
        return function

    def signature(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))}) -> {self.returns}"

    def docstring(self) -> str:
        return "\n\n".join(filter(None, (self.description, "\n".join(self.notes))))

    def stub(self) -> str:
        text = self.docstring().replace("\\", "\\\\").replace('"""', r"\"\"\"").replace("\0", "")
        body = '"""' + text + " " * text.endswith('"') + '"""'
        return f"def {self.signature()}:\n{textwrap.indent(body, '    ')}"


class _Types:
    """Writes the parts of one JSON Schema as Python types, and collects notes on its fields."""

    def __init__(
        self, root: Schema, levels: int, described: int, *, is_result: bool = False
    ) -> None:
        self._root, self._levels, self._described = root, levels, described
        # Types that share types can spell out to any size, so the work has a bound too.
        self._parts_left = MAX_STUB_CHARS
        self._is_result = is_result
        self._open: list[int] = []
        """The ids of the schemas that are being written, to notice a type that holds itself."""
        self._noted: set[int] = set()
        self.notes: list[str] = []

    def parameters(self) -> tuple[Parameter, ...]:
        root = self._root
        if description := root.get("description"):  # Rules that span several arguments.
            self.notes.append(description)
        self._open.append(id(root))
        fields, required = root.get("properties", {}), set(root.get("required", ()))
        parameters = []
        for field, name in python_names(fields, reserved=()).items():
            schema = fields[field] if isinstance(fields[field], dict) else {}
            annotation = self._field(fields[field], name, 1, default_is_shown=True)
            default = schema.get("default")
            parameters.append(Parameter(name, field, annotation, field in required, default))
        return tuple(sorted(parameters, key=lambda each: not each.required))

    def of(self, schema: object, path: str, level: int) -> str:
        """The type of the value at `path`, which `level` objects enclose."""
        self._parts_left -= 1
        if (
            not isinstance(schema, Mapping)
            or len(self._open) > _MAX_NESTING
            or self._parts_left < 0
        ):
            return "Any"
        if id(schema) in self._open:
            return "dict" if "properties" in schema else "Any"
        self._open.append(id(schema))
        written = " | ".join(dict.fromkeys(self._alternatives(schema, path, level)))
        self._open.pop()
        return written or "Any"

    def _alternatives(self, schema: Schema, path: str, level: int) -> list[str]:
        if "$ref" in schema:
            return [self.of(self._target(schema), path, level)]
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            if len(choices) <= _MAX_LITERALS:
                return [f"Literal[{', '.join(map(repr, choices))}]"]
            if level <= self._described:
                shown = ", ".join(map(repr, choices[:_MAX_LITERALS]))
                self.notes.append(f"{path}: One of {len(choices)} values, such as {shown}.")
        kinds = schema.get("type") or ("object" if "properties" in schema else [])
        if not kinds:
            options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]
            return [self.of(option, path, level) for option in options]
        kinds = kinds if isinstance(kinds, list) else [kinds]
        return [self._of_kind(kind, schema, path, level) for kind in kinds]

    def _of_kind(self, kind: str, schema: Schema, path: str, level: int) -> str:
        if kind == "array":
            return f"list[{self._field(schema.get('items'), f'{path}[]', level)}]"
        if kind != "object":
            return _SCALARS.get(kind, "Any")
        if schema.get("properties"):
            return self._record(schema, f"{path}.", level) if level < self._levels else "dict"
        values = self.of(schema.get("additionalProperties"), f"{path}[]", level)
        return "dict" if values == "Any" else f"dict[str, {values}]"

    def _record(self, schema: Schema, prefix: str, level: int) -> str:
        fields = []
        required = set(schema.get("required", ()))
        for name, field in schema["properties"].items():
            written = self._field(field, prefix + name, level + 1)
            fields.append(f"{name!r}: {written if name in required else f'NotRequired[{written}]'}")
        return f"{{{', '.join(fields)}}}"

    def _field(self, schema: object, path: str, level: int, default_is_shown: bool = False) -> str:
        if isinstance(schema, dict) and level <= self._described and id(schema) not in self._noted:
            self._noted.add(id(schema))
            keys = _CONSTRAINTS if default_is_shown else (*_CONSTRAINTS, "default")
            self._note(path, {**self._target(schema), **schema}, keys)
        return self.of(schema, path, level)

    def _note(self, path: str, schema: Schema, keys: tuple[str, ...]) -> None:
        # Of a result's constraints, a script needs only those that say how to read the value.
        keys = ("format", "contentEncoding") if self._is_result else keys
        constraints = ", ".join(f"{key}={schema[key]!r}" for key in keys if key in schema)
        words = [*schema.get("description", "").split(), constraints and f"({constraints})"]
        if note := " ".join(words).strip():
            self.notes.append(f"{path}: {note}")

    def _target(self, schema: Schema) -> Schema:
        """What a schema's `$ref` points to. Empty if it has none, or none that is known."""
        reference = schema.get("$ref", "")
        if reference == "#":
            return self._root
        target = self._root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
        return target if isinstance(target, dict) else {}
