"""Finds what makes a model choose the wrong tool or fill it in badly, or a provider refuse it."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from toolcell_runtime.contracts.contract import Contract
from toolcell_runtime.contracts.json_schema.dialects import OPENAI_STRICT
from toolcell_runtime.contracts.shapes import EnumShape, Field, Record, Scalar, element, records_in

MAX_TOOLS = 40
# The longest description that Azure's OpenAI endpoints accept.
_MAX_DESCRIPTION = 1024
_FILLER = re.compile(
    "a|an|and|any|by|data|do|does|for|from|function|get|given|handles?|helper|in|input|is|it|method"
    "|of|on|or|performs?|process(es)?|returns?|rpc|some|something|stuff|that|the|things?|this|to"
    "|tool|used?|utility|various|with"
)
_NAME_FILLER = re.compile("get|fetch|tool")
_PLACEHOLDER = re.compile(r"\b(TODO|FIXME|TBD|XXX)\b")
_ACTION_FIELDS = {"action", "operation", "op", "verb", "subcommand"}
_WORD = r"""(?:"[^"\n]{1,40}"|'[^'\n]{1,40}'|`[^`\n]{1,40}`|[\w-]{1,40})"""
_QUOTED = r"""["'`][\w -]{1,40}["'`]"""
_LISTS_CHOICES = re.compile(
    rf"\b(?:one of|either|options|choices|(?:allowed|valid|possible) values)(?: are)?:? "
    rf"{_WORD}(?:,| or| \|) {_WORD}"
    rf"|{_QUOTED},? or {_QUOTED}"
    rf"|[:(] ?{_WORD}(?:, {_WORD}){{0,50}},? or {_WORD}(?:[.)]|$)",
    re.IGNORECASE,
)
_OPEN_ENDED = re.compile(r"such as|for example|\be\.g\.|\betc\b|\blike\b", re.IGNORECASE)


class Finding(NamedTuple):
    rule: str
    place: str
    tool: str
    message: str


def review(
    contracts: Sequence[Contract], neighbours: Sequence[Contract] = (), max_tools: int = MAX_TOOLS
) -> list[Finding]:
    """`neighbours` share the prompt with the contracts, but are not reviewed themselves."""
    findings = [
        finding
        for contract in contracts
        for check in (_description, _fields, _provider_limits)
        for finding in check(contract)
    ]
    findings += _look_alikes(contracts, neighbours)
    if len(contracts) > max_tools:
        message = (
            f"{len(contracts)} tools are more than a model chooses well among ({max_tools}). "
            "Give each agent only those it needs, then raise --max-tools."
        )
        findings.append(Finding("too-many-tools", "", "", message))
    return findings


def _words(text: str, filler: re.Pattern[str] = _FILLER) -> set[str]:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    return {word.removesuffix("s") for word in words if not filler.fullmatch(word)}


def _description(contract: Contract) -> Iterator[Finding]:
    text = contract.description
    extra = _words(text) - _words(contract.name)
    if not text:
        message = "has no description. Say what it does and when to use it, in a comment above it."
        yield Finding("missing-description", contract.place, contract.name, message)
    # Languages that are written without spaces are measured in characters.
    elif _PLACEHOLDER.search(text) or (len(extra) < 2 and len("".join(extra)) < 12):
        message = "the description says little beyond the name. Say what it returns, and when."
        yield Finding("vague-description", contract.place, contract.name, message)


def _fields(contract: Contract) -> Iterator[Finding]:
    for record in records_in(contract.request):
        for field in record.fields.values():
            if symbol := contract.definitions.symbols.get(f"{record.name}.{field.proto_name}"):
                for rule, message in _field(field, is_top=record is contract.request):
                    yield Finding(rule, symbol.place, contract.name, f"{field.name} {message}")


def _field(field: Field, *, is_top: bool) -> Iterator[tuple[str, str]]:
    shape, text = element(field.shape), field.description
    is_string = isinstance(shape, Scalar) and shape.kind == "string"
    if not text and not (isinstance(shape, Record) and shape.description):
        yield "missing-description", "has no description. Give its meaning and unit in a comment."
    elif _PLACEHOLDER.search(text):
        yield "vague-description", "has a placeholder for a description. Write the real one."
    if isinstance(shape, Scalar) and is_string:
        is_free = not {"in", "enum", "const", "pattern"} & {
            *shape.rules.get("string", {}),
            *field.schema,
        }
        if is_free and _LISTS_CHOICES.search(text) and not _OPEN_ENDED.search(text):
            yield "free-string", "takes any string but lists choices. Use an enum, or `string.in`."
    if is_top and field.name in _ACTION_FIELDS and (is_string or isinstance(shape, EnumShape)):
        yield "catch-all", "makes this several tools in one. Give each action an RPC of its own."


def _provider_limits(contract: Contract) -> Iterator[Finding]:
    nodes = list(_nodes(json.loads(contract.input_schema(OPENAI_STRICT))))
    properties = [name for node in nodes for name in node.get("properties", ())]
    enums = [[str(value) for value in node["enum"]] for node in nodes if "enum" in node]
    values = [value for enum in enums for value in enum]
    long_enums = [len("".join(enum)) for enum in enums if len(enum) > 250]
    measures = [
        ("characters of description", len(contract.description), _MAX_DESCRIPTION),
        ("characters in a field's name", max(map(len, properties), default=0), 64),
        ("fields", len(properties), 5000),
        ("enum values", len(values), 1000),
        ("characters of names and values", len("".join(properties + values)), 120_000),
        ("characters in one enum", max(long_enums, default=0), 15_000),
    ]
    for what, amount, limit in measures:
        if amount > limit:
            message = f"has {amount:,} {what}, and a provider refuses over {limit:,}. Cut it down."
            yield Finding("provider-limit", contract.place, contract.name, message)


def _nodes(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    children += schema.get("anyOf", [])
    for child in children + ([schema["items"]] if "items" in schema else []):
        yield from _nodes(child)


def _look_alikes(
    contracts: Sequence[Contract], neighbours: Sequence[Contract]
) -> Iterator[Finding]:
    words = {
        each: (_words(each.name, _NAME_FILLER), _words(each.description))
        for each in (*neighbours, *contracts)
    }
    reported = set(neighbours)
    for first, second in combinations(words, 2):
        (name, text), (other_name, other_text) = words[first], words[second]
        is_alike = name and name == other_name
        is_alike = is_alike or len(text & other_text) > 0.8 * len(text | other_text)
        if is_alike and second not in reported:
            reported.add(second)
            message = f"looks like {first.name}. Merge them, or name and describe the difference."
            yield Finding("look-alike", second.place, second.name, message)
