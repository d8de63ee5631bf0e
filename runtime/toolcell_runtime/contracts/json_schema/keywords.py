"""Translates protovalidate's rules into JSON Schema keywords, or sentences where none fits."""

import math
import re
from typing import Any

from toolcell_runtime.contracts.json_schema.dialects import ANTHROPIC_STRICT, OPENAI_STRICT, STRICT
from toolcell_runtime.contracts.protos.options import Rules, custom_rules
from toolcell_runtime.contracts.scalars import TEXT_MESSAGES
from toolcell_runtime.contracts.validation.violations import quote

# Rule: its keyword, if JSON Schema has one, and its wording.
_RULES = {
    "const": ("const", "Must be {}."),
    "in": ("enum", "One of {}."),
    "not_in": ("", "None of {}."),
    "gt": ("exclusiveMinimum", "Greater than {}."),
    "gte": ("minimum", "At least {}."),
    "lt": ("exclusiveMaximum", "Less than {}."),
    "lte": ("maximum", "At most {}."),
    "min_len": ("minLength", "At least {} characters."),
    "max_len": ("maxLength", "At most {} characters."),
    "len_bytes": ("", "Exactly {} bytes."),
    "min_bytes": ("", "At least {} bytes."),
    "max_bytes": ("", "At most {} bytes."),
    "pattern": ("pattern", "Matches the pattern {}."),
    "prefix": ("", "Starts with {}."),
    "suffix": ("", "Ends with {}."),
    "contains": ("", "Contains {}."),
    "not_contains": ("", "Does not contain {}."),
    "format": ("format", "Format: {}."),
    "min_items": ("minItems", "At least {} items."),
    "max_items": ("maxItems", "At most {} items."),
    "unique": ("uniqueItems", "No item twice."),
    "min_pairs": ("minProperties", "At least {} entries."),
    "max_pairs": ("maxProperties", "At most {} entries."),
    "lt_now": ("", "In the past."),
    "gt_now": ("", "In the future."),
    "within": ("", "Within {} of now."),
    "example": ("examples", "Examples: {}."),
    "default": ("default", "Default: {}."),
    "not_empty": ("minLength", "Not empty."),
}
_RULE_OF = {keyword: rule for rule, (keyword, _) in reversed(_RULES.items()) if keyword}
_BOUNDS = {"gt", "gte", "lt", "lte"}
_STRICT_RULES = {
    OPENAI_STRICT: {"in", "pattern", "format", "min_items", "max_items", *_BOUNDS},
    ANTHROPIC_STRICT: {"in", "const", "format", "default", "min_items"},
}
_STRICT_FORMATS = {"date-time", "email", "hostname", "ipv4", "ipv6", "uuid"}
_FORMATS = {name: name for name in (*_STRICT_FORMATS, "uri")} | {"uri_ref": "uri-reference"}
_NOT_SHOWN = {"finite", "defined_only", "strict", "items", "keys", "values"}
# RE2 syntax that ECMA-262, which schemas use, lacks or reads otherwise.
_RE2_ONLY = re.compile(r"\(\?(?!:)|\\[pPAzQEC]|\\x\{|\[:")


class Annotations:
    """Collects one schema's keywords, and sentences for the rules that its dialect lacks."""

    def __init__(self, dialect: int) -> None:
        self._dialect = dialect
        self.keywords: dict[str, Any] = {}
        self.notes: list[str] = []

    def add(self, rule: str, value: Any, *, in_words: bool = False) -> None:
        keyword, wording = _RULES[rule]
        if keyword and not in_words and self._allows(rule, value):
            self.keywords[keyword] = value
        elif rule == "pattern":
            self.notes.append(wording.format(value))
        else:
            listed = value if isinstance(value, list) and rule != "default" else [value]
            self.notes.append(wording.format(", ".join(map(quote, listed))))

    def add_rules(self, kind: str, rules: Rules) -> None:
        own = dict(rules.get(kind, {}))
        # Such rules pass a zero too, and no keyword says that simply.
        in_words = "ignore" in rules or kind in ("bytes", *TEXT_MESSAGES)
        if kind == "bytes":
            sizes = {"len": "len_bytes", "min_len": "min_bytes", "max_len": "max_bytes"}
            own = {sizes.get(rule, rule): value for rule, value in own.items()}
        elif "len" in own:
            own["min_len"] = own["max_len"] = own.pop("len")
        low, high = own.get("gt", own.get("gte")), own.get("lt", own.get("lte"))
        if isinstance(low, int | float) and high is not None and high < low:
            either = [
                _RULES[r][1].format(own.pop(r))[:-1].lower() for r in sorted(_BOUNDS & {*own})
            ]
            self.notes.append(f"Either {' or '.join(either)}.")
        for rule, value in own.items():
            if rule in _NOT_SHOWN or (value is False and rule != "const"):
                continue
            if rule in _RULES:
                self.add(rule, value, in_words=in_words)
            elif rule in _FORMATS:
                self.add("format", _FORMATS[rule], in_words=in_words)
            else:
                self.notes.append(f"Format: {rule.replace('_', ' ')}.")
        self.add_custom(rules)

    def add_keywords(self, schema: dict[str, Any], *, in_words: bool) -> dict[str, Any]:
        """Adds the JSON Schema keywords that have a rule, and returns the others."""
        for keyword, value in schema.items():
            if keyword in _RULE_OF:
                self.add(_RULE_OF[keyword], value, in_words=in_words)
        return {keyword: value for keyword, value in schema.items() if keyword not in _RULE_OF}

    def add_custom(self, rules: Rules) -> None:
        for rule in custom_rules(rules):
            self.notes.append(f"Rule: {rule.get('message') or rule.get('expression', '')}")

    def _allows(self, rule: str, value: Any) -> bool:
        listed = value if isinstance(value, list) else [value]
        if any(isinstance(each, float) and not math.isfinite(each) for each in listed):
            return False
        if rule == "pattern" and _RE2_ONLY.search(value):
            return False
        if self._dialect not in STRICT:
            return True
        if rule == "format":
            return value in _STRICT_FORMATS
        if rule == "min_items" and self._dialect == ANTHROPIC_STRICT:
            return bool(value <= 1)
        return rule in _STRICT_RULES[self._dialect]  # type: ignore[index]
