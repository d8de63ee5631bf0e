"""Reads descriptions and types from docstrings in Google's, NumPy's or Sphinx's style."""

from __future__ import annotations

import inspect
import re
import textwrap
from typing import Any

import docstring_parser
from docstring_parser import google

_DOCUMENTED_TYPES = {
    **dict.fromkeys(["str", "string"], "string"),
    **dict.fromkeys(["int", "integer"], "integer"),
    **dict.fromkeys(["float", "number"], "number"),
    **dict.fromkeys(["bool", "boolean"], "boolean"),
    "list": "array",
    "dict": "object",
}
_DOCUMENTED_TYPE = re.compile(r"(\w+)(\[.*\]| of \w+)?(,? optional|, default.*)?", re.IGNORECASE)
# The library would drop the text under these headings.
_HEADINGS = ("Note", "Notes", "Warning", "Warnings", "Important", "Caution", "Tip", "See Also")
_GOOGLE = google.GoogleParser(
    [
        *google.DEFAULT_SECTIONS,
        *(google.Section(title, title, google.SectionType.SINGULAR) for title in _HEADINGS),
    ]
)


def parse(text: str) -> docstring_parser.Docstring:
    parsed = docstring_parser.parse(text)
    return _GOOGLE.parse(text) if parsed.style is docstring_parser.DocstringStyle.GOOGLE else parsed


def prose(parsed: docstring_parser.Docstring) -> str:
    """All but the lists of parameters, results and exceptions."""
    sections = [
        f"{each.args[0].replace('_', ' ').capitalize()}:\n{textwrap.indent(text, '  ')}"
        for each in parsed.meta
        if type(each) in (docstring_parser.DocstringMeta, docstring_parser.common.DocstringExample)
        and (text := "\n".join(filter(None, [getattr(each, "snippet", ""), each.description])))
    ]
    return "\n\n".join(filter(None, [(parsed.description or "").strip(), *sections]))


def _documented(parsed: docstring_parser.Docstring) -> dict[str, docstring_parser.DocstringParam]:
    """NumPy's style may describe several parameters at once, as in `x, y : int`."""
    return {name.strip(" *\\"): each for each in parsed.params for name in each.arg_name.split(",")}


def describe_properties(schema: Any, parsed: docstring_parser.Docstring) -> None:
    for name, each in _documented(parsed).items():
        if name in schema.get("properties", ()) and each.description:
            schema["properties"][name].setdefault("description", each.description.strip())


def add_documented_types(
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
