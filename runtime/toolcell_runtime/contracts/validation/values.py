"""Validates arguments or a result, and holds those that passed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
from google.protobuf.message import Message

from toolcell.v1 import call_pb2
from toolcell_runtime.contracts.protos.options import custom_rules
from toolcell_runtime.contracts.scalars import BadValue
from toolcell_runtime.contracts.shapes import ABSENT, Record, element, records_in
from toolcell_runtime.contracts.validation.decoder import Decoder, LimitExceeded
from toolcell_runtime.contracts.validation.evaluator import (
    RuleViolation,
    ValidationResult,
    validate_json,
)
from toolcell_runtime.contracts.validation.kept_schemas import KeptSchema, kept_schema
from toolcell_runtime.contracts.validation.messages import fill, with_doubles
from toolcell_runtime.contracts.validation.redaction import pointer_to
from toolcell_runtime.contracts.validation.validator import OverBudget, Validator
from toolcell_runtime.contracts.validation.violations import (
    MAX_VIOLATIONS,
    Invalid,
    Path,
    describe,
    format_path,
    invalid,
)
from toolcell_runtime.core import offload
from toolcell_runtime.core.limits import MAX_ARGUMENT_BYTES

# Past this size only the first broken rule is sought, since there could be millions.
_MAX_FULL_REPORT_BYTES = 64 * 1024
_MAX_IN_PROCESS_BYTES = 64 * 1024


@dataclass(eq=False, repr=False)
class Values:
    """Validated JSON, with pointers to its sensitive fields. It can be pickled.

    It keeps only the bytes, since parsed values take several times the memory.
    """

    json: bytes
    sensitive: list[str]
    _checker: "Checker"

    @cached_property
    def has_many_values(self) -> bool:
        """If so, parse it only through `core.offload`."""
        return offload.has_many_values(self.json)

    @property
    def plain(self) -> dict[str, Any]:
        return msgspec.json.decode(self.json, type=dict)

    @property
    def message(self) -> Message:
        return self._checker.message(self.plain)

    def serialized_message(self) -> bytes:
        return self.message.SerializeToString()

    @property
    def for_rules(self) -> dict[str, Any]:
        """`plain`, with a float in each double field, since CEL's arithmetic needs exact types."""
        record = self._checker.record
        return with_doubles(record, self.plain) if record.verbatim else self.plain


class Checker:
    """Checks JSON against one message type: its shape, then its rules. Errors quote no secret."""

    def __init__(
        self,
        record: Record,
        message_class: type[Message],
        validator: Validator,
        held_as: tuple[object, ...] = (),
    ) -> None:
        """To pickle it, `held_as` must be an object and its attribute that holds this checker."""
        self.record = record
        self._held_as = held_as
        self._message_class = message_class
        self._validator = validator
        records = list(records_in(record))
        fields = [field for each in records for field in each.fields.values()]
        rules = [each.rules for each in records] + [field.rules for field in fields]
        self.has_secrets = any(field.sensitive for field in fields)
        self._has_rules = any(rules)
        self._fixed_messages = {
            rule.get("message") for each in rules for rule in custom_rules(each)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._held_as

    @cached_property
    def _kept(self) -> KeptSchema | None:
        return kept_schema(self.record) if self.record.verbatim else None

    @cached_property
    def may_be_slow(self) -> bool:
        """Whether even a small value is checked in a subprocess, which may take seconds."""
        has_costly_rules = self._has_rules and self._validator.in_subprocess
        return has_costly_rules or bool(self._kept and self._kept.may_be_costly)

    def compile(self) -> str:
        """Compiles the JSON Schemas in the options. Returns what is wrong with them, if any."""
        try:
            result = self._check_schema(b"null")
        except OverBudget as error:
            return f"its schemas {error} to compile."
        return "" if result.compiles else f"a schema is invalid: {result.error}"

    def check(self, value: Any, shape: Record, **leniency: bool) -> Values:
        """`shape` is this type's record, in the dialect that the value was written to."""
        decoder = Decoder(has_secrets=self.has_secrets, verbatim=shape.verbatim, **leniency)
        try:
            plain = decoder.read(shape, value)
        except LimitExceeded as reason:
            raise self._invalid([*decoder.faults, ((), str(reason))]) from None
        if decoder.faults:
            raise self._invalid(decoder.faults + self._other_faults(plain, decoder.faults))
        pointers = [pointer_to(path) for path in decoder.sensitive]
        values = Values(msgspec.json.encode(plain), pointers, self)
        if len(values.json) > MAX_ARGUMENT_BYTES:
            raise invalid("The JSON is over 8 MiB once it is written out in full.")
        faults = self._faults(partial(self._check_schema, values.json), plain) if self._kept else []
        if self._has_rules:
            faults += self._rule_faults(self.message(plain), plain, len(values.json))
        if faults:
            raise self._invalid(faults)
        return values

    def message(self, plain: Any) -> Message:
        message = self._message_class()
        try:
            fill(message, self.record, plain)
        except (BadValue, ValueError):
            raise invalid("An integer is too large for its field in a protobuf message.") from None
        return message

    def _check_schema(self, data: bytes) -> ValidationResult:
        if not self._kept:
            return ValidationResult([])
        if self._kept.may_be_costly or len(data) > _MAX_IN_PROCESS_BYTES:
            return self._validator.validate_json(self._kept.text, data)
        return validate_json(self._kept.text, data)

    def _other_faults(self, plain: Any, faults: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
        """The broken rules, except those caused by a value that could not be decoded."""
        if not self._has_rules or plain is ABSENT:
            return []
        message = self.message(plain)
        if not message.IsInitialized():
            return []
        return [
            (path, text)
            for path, text in self._rule_faults(message, plain, message.ByteSize())
            if not any(
                path[: len(bad)] == bad[: len(path)] and (bad or not path) for bad, _ in faults
            )
        ]

    def _rule_faults(self, message: Message, plain: Any, size: int) -> list[tuple[Path, str]]:
        def validate() -> ValidationResult:
            result = self._validator.validate(message, first_only=size > _MAX_FULL_REPORT_BYTES)
            found = [each._replace(path=self._in_json(each.path)) for each in result.violations]
            return result._replace(violations=found)

        return self._faults(validate, plain)

    def _in_json(self, path: Path) -> Path:
        """The path with each field's name as JSON has it."""
        shape: Any = self.record
        steps = list(path)
        for at, step in enumerate(path):
            if not isinstance(shape, Record):
                shape = element(shape)
            elif field := shape.by_proto_name.get(str(step)):
                steps[at], shape = field.name, field.shape
        return tuple(steps)

    def _faults(
        self, validate: Callable[[], ValidationResult], plain: Any
    ) -> list[tuple[Path, str]]:
        try:
            result = validate()
        except OverBudget as error:
            return [((), f"The rules of the contract {error} to check this value.")]
        if result.error:
            cause = "" if self.has_secrets else f": {result.error[:200]}"
            return [((), f"A rule of the contract could not be evaluated{cause}.")]
        return [
            (each.path, self._wording(each, plain)) for each in result.violations[:MAX_VIOLATIONS]
        ]

    def _wording(self, violation: RuleViolation, plain: Any) -> str:
        path, text = violation.path, violation.message
        # CEL can build its message out of any value that it sees.
        may_leak = self.has_secrets and violation.is_custom and violation.rule_id != "message.oneof"
        if not text or (may_leak and text not in self._fixed_messages):
            text = f"breaks the rule {violation.rule_id}"
        if violation.rule_id == "required":
            text = "must not be empty, zero or false"
        if violation.for_key:
            return f"this key {text}"
        try:
            for step in path:
                plain = plain[step]
        except (LookupError, TypeError):
            return text
        if isinstance(plain, dict) or plain is ABSENT:
            return text
        return f"got {describe(plain, hidden=self._secret_at(path) is not None)}, but {text}"

    def _secret_at(self, path: Path) -> Path | None:
        """The path of the sensitive field that this one is at or in."""
        shape: Any = self.record
        for depth, step in enumerate(path, 1):
            if not isinstance(shape, Record):
                shape = element(shape)
            elif (field := shape.fields.get(str(step))) is None:
                break
            elif field.sensitive:
                return path[:depth]
            else:
                shape = field.shape
        return None

    def _invalid(self, faults: list[tuple[Path, str]]) -> Invalid:
        # Keys inside a sensitive field are part of its value, so a path stops at the field.
        return Invalid(
            [
                call_pb2.Violation(path=format_path(self._secret_at(path) or path), message=text)
                for path, text in faults
            ]
        )
