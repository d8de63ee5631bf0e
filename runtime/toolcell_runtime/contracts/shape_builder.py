"""Builds shapes from descriptors, and refuses a contract whose rules or defaults are invalid."""

import json
from collections import ChainMap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from dataclasses import field as attribute
from typing import Any

from google.protobuf import json_format, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from toolcell_runtime.contracts.protos.options import (
    IGNORE_ALWAYS,
    IGNORE_IF_ZERO,
    Rules,
    read_options,
)
from toolcell_runtime.contracts.protos.symbols import Symbol
from toolcell_runtime.contracts.scalars import KINDS
from toolcell_runtime.contracts.shapes import (
    ABSENT,
    AnyJson,
    EnumShape,
    Field,
    JsonText,
    ListOf,
    MapOf,
    OneOf,
    Record,
    Scalar,
    Shape,
    element,
)
from toolcell_runtime.contracts.subschemas import Schema, definitions_used
from toolcell_runtime.contracts.validation.decoder import Decoder, takes_text
from toolcell_runtime.contracts.validation.validator import OverBudget, Validator
from toolcell_runtime.contracts.validation.values import Checker
from toolcell_runtime.contracts.validation.violations import Invalid
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB

MAX_TYPE_DEPTH = 64
MAX_TYPES = 500
MAX_SCHEMA_BYTES = MIB
_BYTES_PER_FIELD = 40
_FOLDER_CPU_SECONDS = 5

_KIND_OF = {n: name.removeprefix("TYPE_").lower() for name, n in FieldDescriptorProto.Type.items()}
_TEXT = {
    "google.protobuf.Timestamp": "timestamp",
    "google.protobuf.Duration": "duration",
    "google.protobuf.FieldMask": "field_mask",
}
_FREE: dict[str, Any] = {
    "google.protobuf.Struct": "object",
    "google.protobuf.ListValue": "array",
    "google.protobuf.Value": "",
}
_WRAPPERS = "google/protobuf/wrappers.proto"
_NOT_VERBATIM = "the JSON options work only in a tool that sets `verbatim: true`."
_SEEN: Schema = {}


@dataclass
class RuleResults:
    """Caches what protovalidate said about fields during one load, by `_cache_key`.

    Tools repeat a few rules, and giving protovalidate a new file is half the cost of loading it.
    """

    zero_fails: dict[Hashable, bool] = attribute(default_factory=dict)
    valid_defaults: set[tuple[Hashable, str]] = attribute(default_factory=set)
    definitions: dict[str, dict[str, Schema]] = attribute(default_factory=dict)
    """The parsed `json_definition` options, by file name."""


def _cache_key(field: Any, record: Record, validator: Validator) -> Hashable:
    """All that a field's validation depends on, or None if it may depend on more."""
    alone = not (record.rules or record.oneofs or field.message_type or field.enum_type)
    if (
        validator.in_subprocess
        or not alone
        or any(f.is_required for f in field.containing_type.fields)
    ):
        return None
    return field.type, field.is_repeated, field.has_presence, field.GetOptions().SerializeToString()


class ShapeBuilder:
    """Builds the request and response shapes of one tool, within the limits on size and depth."""

    def __init__(
        self,
        symbols: Mapping[str, Symbol],
        validator: Validator,
        rule_results: RuleResults,
        place: str,
        *,
        verbatim: bool = False,
    ) -> None:
        self._verbatim = verbatim
        self._rule_results = rule_results
        self._symbols = symbols
        self._validator = validator
        self._place = place
        self._depth = 0
        self._defaults: list[tuple[Any, Field, str]] = []
        self.records: dict[str, Record] = {}
        self.names: list[str] = []
        self.definitions: dict[str, Schema] = {}
        # Roughly the size of the schemas, which repeat an enum for each field that has it.
        self.size = 0

    def root(self, message: Any) -> Record:
        if message.full_name in _TEXT | _FREE or message.file.name == _WRAPPERS:
            raise self._error(
                None, f"{message.name} has no named fields. Make it a field of a message of yours."
            )
        record = self._record(message)
        while self._defaults:
            self._set_default(*self._defaults.pop())
        return record

    def _record(self, message: Any) -> Record:
        if message.full_name in self.records:
            return self.records[message.full_name]
        self._depth += 1
        if self._depth > MAX_TYPE_DEPTH:
            raise self._error(message, f"messages nest over {MAX_TYPE_DEPTH} deep. Flatten them.")
        if len(self.records) >= MAX_TYPES:
            raise self._error(None, f"the tool uses over {MAX_TYPES} message types. Split it.")
        if message.extension_ranges:
            raise self._error(message, "a tool's messages cannot have extensions. Use fields.")
        options = read_options(message.GetOptions())
        rules = options.get("buf.validate.message", {})
        record = Record(message.full_name, self._comment(message.full_name), rules)
        record.verbatim, record.definitions = self._verbatim, self.definitions
        record.schema = self._kept_schema(message, options.get("toolcell.v1.json_schema", ""))
        self.records[record.name] = record
        for rule in rules.get("oneof", ()):
            record.oneofs.append(OneOf(rule.get("fields", []), rule.get("required", False), False))
        zero_is_unset = {name for oneof in record.oneofs for name in oneof.names}
        for oneof in message.oneofs:
            options = read_options(oneof.GetOptions()).get("buf.validate.oneof", {})
            if len(oneof.fields) > 1 or options.get("required"):
                names = [each.name for each in oneof.fields]
                record.oneofs.append(OneOf(names, options.get("required", False)))
        for each in message.fields:
            self._add_field(record, each, each.name in zero_is_unset)
        for group in record.oneofs:
            known = record.by_proto_name
            group.names = [known[name].name if name in known else name for name in group.names]
        if rules or any(each.rules for each in record.fields.values()):
            self._require_where_zero_fails(message, record)
        self._depth -= 1
        return record

    def _add_field(self, record: Record, field: Any, zero_is_unset: bool) -> None:
        self.size += _BYTES_PER_FIELD + field.GetOptions().ByteSize()
        options = read_options(field.GetOptions())
        shaped = self._field(field, options, zero_is_unset)
        as_json = options.get("toolcell.v1.json", {})
        if as_json and not self._verbatim:
            raise self._error(field, _NOT_VERBATIM)
        if as_json.get("others"):
            is_struct = isinstance(shaped.shape, AnyJson) and shaped.shape.json_type == "object"
            if not is_struct or record.others or len(options) > 1 or len(as_json) > 1:
                problem = "`others` is for one Struct field of a message, with no other option."
                raise self._error(field, problem)
            record.others = field.name
            return
        shaped.name = as_json.get("name", field.name)
        shaped.required |= as_json.get("required", False)
        shaped.nullable = as_json.get("nullable", False)
        shaped.schema = self._kept_schema(field, as_json.get("schema", ""))
        if record.fields.setdefault(shaped.name, shaped) is not shaped:
            raise self._error(field, f"two fields are named {shaped.name!r} in JSON. Rename one.")

    def _kept_schema(self, owner: Any, text: str) -> Schema:
        """Parses an option's JSON Schema, and notes the definitions that it refers to."""
        if not text:
            return {}
        if not self._verbatim:
            raise self._error(owner, _NOT_VERBATIM)
        by_file = self._rule_results.definitions
        try:
            if owner.file.name not in by_file:
                listed = read_options(owner.file.GetOptions()).get(
                    "toolcell.v1.json_definition", ()
                )
                by_file[owner.file.name] = {
                    each.get("name", ""): _parse_schema(each.get("schema", "")) for each in listed
                }
            schema = _parse_schema(text)
            # A definition that is already noted need not be walked again.
            known = ChainMap[str, Schema](
                dict.fromkeys(self.definitions, _SEEN), by_file[owner.file.name]
            )
            used = definitions_used([schema], known)
        except (ValueError, RecursionError) as error:
            raise self._error(owner, f"a schema is not a JSON object: {error}.") from None
        except KeyError as name:
            problem = f"the schema refers to {name}, which no `json_definition` in this file names."
            raise self._error(owner, problem) from None
        new = {name: each for name, each in used.items() if each is not _SEEN}
        self.definitions |= new
        self.size += len(json.dumps(new))
        return schema

    def _field(self, field: Any, options: dict[str, Any], zero_is_unset: bool) -> Field:
        rules = options.get("buf.validate.field", {})
        if zero_is_unset:
            rules.setdefault("ignore", IGNORE_IF_ZERO)
        if field.has_presence and rules.get("ignore") == IGNORE_IF_ZERO:
            del rules["ignore"]
        shape = self._shape(field, rules)
        shaped = Field(
            name=field.name,
            proto_name=field.name,
            json_name=field.json_name,
            shape=shape,
            description=self._comment(field.full_name),
            rules=rules,
            has_presence=field.has_presence,
            sensitive=bool(options.get("toolcell.v1.sensitive") or options.get("debug_redact")),
            required=field.is_required or bool(rules.get("required") and "ignore" not in rules),
            when_omitted=ABSENT if field.has_presence or self._verbatim else _zero(shape),
        )
        default = options.get("toolcell.v1.default_value")
        if default is None and field.has_default_value:
            default = self._declared_default(field)
        if default is not None:
            self._defaults.append((field, shaped, default))
        return shaped

    def _shape(self, field: Any, rules: Rules) -> Shape:
        if not field.is_repeated:
            return self._single(field, field, rules)
        rules = self._effective(field, rules)
        if field.message_type and field.message_type.GetOptions().map_entry:
            key, value = field.message_type.fields
            inner = rules.get("map", {})
            key_rules = self._effective(field, inner.get("keys", {}))
            item = self._single(field, value, inner.get("values", {}))
            return MapOf(Scalar(_KIND_OF[key.type], key_rules), item, rules)
        return ListOf(self._single(field, field, rules.get("repeated", {}).get("items", {})), rules)

    def _single(self, owner: Any, field: Any, rules: Rules) -> Shape:
        rules = self._effective(owner, rules)
        if field.enum_type:
            return self._enum(field.enum_type, rules)
        message = field.message_type
        if not message:
            return Scalar(_KIND_OF[field.type], rules)
        if message.full_name in _TEXT:
            return Scalar(_TEXT[message.full_name], rules)
        if message.full_name in _FREE:
            return AnyJson(_FREE[message.full_name], rules)
        if message.file.name == _WRAPPERS:
            return Scalar(_KIND_OF[message.fields[0].type], rules, wrapped=True)
        return self._record(message)

    def _enum(self, enum: Any, rules: Rules) -> EnumShape:
        self._comment(enum.full_name)
        numbers = {value.name: value.number for value in enum.values}
        names = {number: name for name, number in reversed(numbers.items())}
        unspecified = names[0] if names.get(0, "").upper().endswith("UNSPECIFIED") else ""
        numbers.pop(unspecified, None)
        if not numbers:
            raise self._error(enum, "this enum has nothing to choose from. Add a value.")
        comments = {name: self._comment(f"{enum.full_name}.{name}") for name in numbers}
        return EnumShape(numbers, names, unspecified, comments, rules)

    def _effective(self, field: Any, rules: Rules) -> Rules:
        if rules.get("ignore") == IGNORE_ALWAYS:
            if field.message_type:
                raise self._error(field, "a message's rules always apply. Remove IGNORE_ALWAYS.")
            return {}
        return rules

    def _check_budget(self) -> None:
        if self._validator.cpu_seconds > _FOLDER_CPU_SECONDS:
            problem = f"this folder's rules take over {_FOLDER_CPU_SECONDS} s of CPU time to load"
            raise self._error(None, f"{problem}. Simplify them, or split the folder.")

    def _require_where_zero_fails(self, message: Any, record: Record) -> None:
        """`min_len = 1` makes a plain string required. This also compiles the rules."""
        known = self._rule_results.zero_fails
        fields = record.by_proto_name
        ruled = [message.fields_by_name[name] for name, each in fields.items() if each.rules]
        keys = {each.name: _cache_key(each, record, self._validator) for each in ruled}
        if keys and all(each in known for each in keys.values()):
            failing = {name for name, each in keys.items() if known[each]}
        else:
            failing = self._failing_zeros(message)
            known |= {each: name in failing for name, each in keys.items() if each}
        for name in failing & fields.keys():
            fields[name].required = True

    def _failing_zeros(self, message: Any) -> set[str]:
        self._check_budget()
        try:
            result = self._validator.validate(message_factory.GetMessageClass(message)())
        except OverBudget as error:
            problem = f"the rules {error}. Check such things in the handler."
            raise self._error(message, problem) from None
        if not result.compiles:
            raise self._error(message, f"a rule does not compile: {result.error}. Fix it.")
        return {str(each.path[0]) for each in result.violations if len(each.path) == 1}

    def _declared_default(self, field: Any) -> str:
        """A proto2 or editions default, as default_value would spell it."""
        message = message_factory.GetMessageClass(field.containing_type)()
        setattr(message, field.name, field.default_value)
        (value,) = json_format.MessageToDict(message).values()
        return str(value).lower() if isinstance(value, bool) else str(value)

    def _set_default(self, field: Any, shaped: Field, text: str) -> None:
        shape = shaped.shape
        record = self.records[field.containing_type.full_name]
        in_oneof = any(shaped.name in oneof.names for oneof in record.oneofs)
        if not field.has_presence or shaped.required or in_oneof or isinstance(shape, Record):
            raise self._error(
                field,
                "only an `optional` scalar that is not required or in a oneof can have a default. "
                "Mark it `optional`, or remove the default.",
            )
        decoder = Decoder()
        is_text = takes_text(shape) and not isinstance(shape, AnyJson)
        value = decoder.read(shape if is_text else JsonText(element(shape)), text)
        faults = [fault for _, fault in decoder.faults]
        key = _cache_key(field, record, self._validator), text
        if not faults and key not in self._rule_results.valid_defaults:
            self._check_budget()
            message_class = message_factory.GetMessageClass(field.containing_type)
            try:
                Checker(record, message_class, self._validator).check({shaped.name: value}, record)
            except Invalid as error:
                faults = [each.message for each in error.violations if each.path == shaped.name]
        if faults:
            raise self._error(field, f"the default does not fit: {faults[0]}. Change it.")
        if key[0]:
            self._rule_results.valid_defaults.add(key)
        shaped.when_omitted = value

    def _comment(self, name: str) -> str:
        self.names.append(name)
        comment = self._symbols[name].comment if name in self._symbols else ""
        self.size += len(name.rpartition(".")[2]) + len(comment)
        if self.size > MAX_SCHEMA_BYTES:
            raise self._error(None, "the tool's schemas would be over 1 MiB. Split it.")
        return comment

    def _error(self, descriptor: Any, problem: str) -> SetupError:
        symbol = self._symbols.get(descriptor.full_name) if descriptor else None
        return SetupError(f"{symbol.place if symbol else self._place}: {problem}")


def _parse_schema(text: str) -> Schema:
    schema = json.loads(text)
    if not isinstance(schema, dict):
        raise ValueError(f"it is {text[:40]}")
    return schema


def _zero(shape: Shape) -> Any:
    match shape:
        case ListOf():
            return []
        case MapOf():
            return {}
        case Scalar():
            return KINDS[shape.kind].zero
        case EnumShape() if not shape.unspecified:
            return shape.names[0]
    return ABSENT
