"""Parses JSON or YAML into plain JSON values, within limits on size and depth."""

import json
import re
from collections.abc import Iterable
from typing import Any, ClassVar

import yaml

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB

MAX_BYTES = 128 * MIB
MAX_DEPTH = 200
MAX_VALUES = 10_000_000

_TAG = "tag:yaml.org,2002:"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads scalars as OpenAPI asks, by YAML 1.2: `no`, `12:30` and `2024-01-01` are strings."""

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {}
    yaml_constructors: ClassVar[dict[str | None, Any]] = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.removeprefix(_TAG) in ("null", "bool", "str", "seq", "map")
    } | {
        f"{_TAG}int": lambda _, node: int(node.value, 0 if node.value[1:2] in ("x", "o") else 10),
        f"{_TAG}float": lambda _, node: float(node.value),
        f"{_TAG}merge": lambda _, node: node.value,
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        """Keys are strings as they were written, so that `200` is "200"."""
        merged: dict[str, Any] = {}
        pairs = []
        for key, value_node in node.value:
            value = self.construct_object(value_node, deep=True)
            if key.tag == f"{_TAG}merge":
                for other in value if isinstance(value, list) else [value]:
                    merged = other | merged
            else:
                pairs.append((self.construct_scalar(key), value))
        return merged | _object(pairs)


for _kind, _pattern, _first in (
    ("null", r"~|null|Null|NULL|", [*"~nN", ""]),
    ("bool", r"true|True|TRUE|false|False|FALSE", "tTfF"),
    ("int", r"[-+]?[0-9]+|0x[0-9a-fA-F]+|0o[0-7]+", "-+0123456789"),
    ("float", r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?", "-+.0123456789"),
    ("merge", "<<", "<"),
):
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), list(_first))


def parse(data: bytes, name: str) -> Any:
    """Raises SetupError, which names the file as `name`."""
    if len(data) > MAX_BYTES:
        raise SetupError(f"{name} is over {MAX_BYTES // MIB} MiB.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SetupError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    is_json = text.lstrip().startswith(("{", "["))
    try:
        if is_json:
            value = json.loads(text, object_pairs_hook=_object, parse_constant=str)
            # JSON can escape half of a character, which no .proto file or request could hold.
            return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        _check_size(text)
        return yaml.load(text, _Loader)
    except RecursionError:
        raise SetupError(f"{name} is nested too deeply.") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise SetupError(
            f"{name} is not valid {'JSON' if is_json else 'YAML'}: {problem}."
        ) from None


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (first := found.setdefault(key, value)) is not value and first != value:
            raise ValueError(f"one object has the key {key!r} twice, with different values")
    return found


def _check_size(text: str) -> None:
    """Refuses YAML that would overflow the parser's stack, or whose aliases multiply its size."""
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) // 16
            total += sizes[event.anchor]
        total += 1
        if len(unfinished) > MAX_DEPTH:
            raise RecursionError
        if total > MAX_VALUES:
            raise ValueError(f"with its aliases written out, it has over {MAX_VALUES:,} values")
