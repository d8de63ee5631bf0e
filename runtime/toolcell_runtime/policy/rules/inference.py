"""Works out what a rule's expression does for one tool, and notes the parts that cannot work.

CEL's own checker sees `args` as a map of anything. This follows the tool's contract instead. It has
no table of CEL's functions: it tries each call on sample values of the operands' types.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from toolcell_runtime.contracts import Contract, nearest
from toolcell_runtime.contracts.scalars import KINDS
from toolcell_runtime.contracts.shapes import (
    ABSENT,
    AnyJson,
    EnumShape,
    ListOf,
    MapOf,
    Record,
    Scalar,
    Shape,
)
from toolcell_runtime.policy.config import PolicyConfig
from toolcell_runtime.policy.rules.expressions import Expr, kind_of, new_environment, operands
from toolcell_runtime.policy.rules.variables import VARIABLES

if TYPE_CHECKING:
    from cel_expr_python import cel

_MAX_TRIALS = 1000
_MAX_LISTED = 20
_PLACEHOLDERS = ("a", "b", "c", "d")
_TEXT_SAMPLES = {"timestamp": "2030-01-01T00:00:00Z", "duration": "1s"}
_TEXT_TESTS = {"startsWith", "endsWith", "contains", "matches"}


@dataclass(frozen=True)
class _Type:
    """What `type()` gives. The library's own class cannot be compared with other values."""

    name: str


_TYPE_NAMES = {
    _Type: "a type",
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "a string",
    bytes: "bytes",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class Fault(Enum):
    UNKNOWN_NAME = auto()
    """It names a caller or a role that the configuration does not have."""
    WRONG_TYPE = auto()
    """It compares values of two types, which CEL takes to be unequal without an error."""
    FAILS = auto()
    """It cannot be evaluated."""
    NO_FIELD = auto()
    """It tests for a field that this tool does not have, and another may."""
    NO_VALUE = auto()
    """It tests for a value that cannot occur with this tool, and may with another."""
    NEEDLESS = auto()
    """It tests whether a field is there, and gets the same answer every time."""


class Note(NamedTuple):
    fault: Fault
    message: str
    is_typo: bool = False
    """Whether a valid name is so similar that it was surely meant."""

    @property
    def is_wrong(self) -> bool:
        """A needless test is harmless, unless it keeps the rule from ever matching."""
        return self.fault is not Fault.NEEDLESS


@dataclass(frozen=True)
class Known:
    """What is known of an expression's value."""

    sample: Any = ABSENT
    """A value of its type, unless the type is unknown."""
    options: tuple[Any, ...] = ()
    """Every value that it can have, where those are few."""
    label: str = ""
    """How it is written in the rule, if it comes from a variable."""
    shape: Shape | None = None
    items: tuple["Known", ...] = ()
    """What a list that the rule builds can hold, or the keys of such a map."""
    nullable: bool = False

    @property
    def constant(self) -> Any:
        """Its only value, or ABSENT. A sole role or enum value does not count: more may come."""
        is_fixed = not self.label or self.label.startswith("tool.name")
        return self.options[0] if is_fixed and len(self.options) == 1 else ABSENT

    @property
    def type_name(self) -> str:
        kind = type(self.sample)
        return _TYPE_NAMES.get(kind, f"a {kind.__name__.lower()}")

    def __str__(self) -> str:
        shown = self.label or ("" if self.constant is ABSENT else repr(self.constant))
        return f"{shown} ({self.type_name})" if shown else self.type_name


_ANYTHING, _BOOL, _TEXT = Known(), Known(False), Known("")


def _constant(value: Any) -> Known:
    return Known(value, (value,))


def _of_shape(shape: Shape, label: str) -> Known:
    sample: Any = ABSENT
    match shape:
        case Scalar():
            zero = KINDS[shape.kind].zero
            sample = _TEXT_SAMPLES.get(shape.kind, "") if zero is None else zero
        case EnumShape():
            return Known("", tuple(dict.fromkeys(shape.canonical.values())), label)
        case ListOf() | AnyJson(json_type="array"):
            sample = []
        case Record() | MapOf() | AnyJson(json_type="object"):
            sample = {}
    return Known(sample, label=label, shape=shape)


def _members(container: Known) -> tuple[Known, ...]:
    """What `in` and the macros iterate over: a list's items, or a map's keys."""
    if isinstance(container.shape, ListOf):
        return (_of_shape(container.shape.item, f"{container.label}[]"),)
    if container.shape and container.sample == {}:
        return (Known("", label=f"a key of {container.label}"),)
    return container.items or (_ANYTHING,)


def _any_of(values: Sequence[Known]) -> Known:
    if len(values) == 1:
        return values[0]
    if all(each.sample == [] for each in values):
        held = (_members(each) if each.shape else each.items for each in values)
        return Known([], items=tuple(itertools.chain(*held)))
    if len({type(each.sample) for each in values}) > 1:
        return _ANYTHING
    options = tuple(each.constant for each in values)
    return Known(values[0].sample, () if ABSENT in options else options)


def suggestion(name: str, names: Collection[str]) -> str:
    if close := nearest(name, names):
        return f"The nearest is {close[0]!r}."
    listed = ", ".join(map(repr, sorted(names)[:_MAX_LISTED]))
    return f"There {'is' if len(names) == 1 else 'are'}: {listed or 'none'}."


class Inference:
    """Type-checks one expression against one tool's contract and the configured names."""

    def __init__(self, tree: Expr, contract: Contract, config: PolicyConfig) -> None:
        self.notes: dict[int, Note | None] = {}
        """By id, each node that can be reached for this tool, with what is wrong with it."""
        variables = {
            each.name: Known(
                each.python_type(), tuple(each.choices(config, contract.name)), each.name
            )
            for each in VARIABLES
        }
        variables["args"] = _of_shape(contract.request, "args")
        result = self._read(tree, variables)
        self._expect_bool(tree, result)
        self.never_matches = result.constant is False

    def _note(self, node: Expr, fault: Fault, message: str, is_typo: bool = False) -> None:
        self.notes[node.id] = self.notes.get(node.id) or Note(fault, message, is_typo)

    def _read(self, node: Expr, variables: Mapping[str, Known]) -> Known:
        self.notes[node.id] = None
        match kind_of(node):
            case "constant":
                kind = kind_of(node.constant)
                return _constant(None if kind == "null" else getattr(node.constant, kind))
            case "ident":
                # Any other name is that of a type, as in `type(args.x) == string`.
                name = node.ident.name
                return variables.get(name) or _constant(
                    _Type(_compiled(name).eval().value().name())
                )
            case "select":
                holder = self._read(node.select.operand, variables)
                read = self._has if node.select.test_only else self._field
                return read(node, holder, node.select.field)
            case "list":
                items = tuple(self._read(each, variables) for each in node.list.elements)
                return Known([], items=items)
            case "map":
                for entry in node.map.entries:
                    self._read(entry.value, variables)
                keys = tuple(self._read(entry.key, variables) for entry in node.map.entries)
                return Known({}, items=keys)
            case "comprehension":
                return self._loop(node, variables)
        if node.call.function in ("_&&_", "_||_"):
            return self._logic(node, variables)
        if node.call.function == "_?_:_":
            return self._conditional(node, variables)
        return self._call(node, [self._read(each, variables) for each in operands(node)])

    def _loop(self, node: Expr, variables: Mapping[str, Known]) -> Known:
        loop = node.comprehension
        over = self._read(loop.iter_range, variables)
        if over.sample not in (ABSENT, [], {}):
            self._note(node, Fault.FAILS, f"{over} is not a list or a map.")
        so_far = Known(self._read(loop.accu_init, variables).sample)
        inner = {**variables, loop.iter_var: _any_of(_members(over)), loop.accu_var: so_far}
        step = self._read(loop.loop_step, inner)
        return step if so_far.sample == [] else _BOOL

    def _logic(self, node: Expr, variables: Mapping[str, Known]) -> Known:
        """In CEL, either side of && or || can decide the result, even if the other fails."""
        decisive, outer, sides = node.call.function == "_||_", self.notes, []
        for part in node.call.args:
            self.notes = {}
            value = self._read(part, variables)
            self._expect_bool(part, value)
            sides.append((value.constant, self.notes))
        self.notes = outer
        decided = [notes for constant, notes in sides if constant is decisive]
        for notes in decided or [notes for _, notes in sides]:
            outer.update(notes)
        if decided or all(constant is not ABSENT for constant, _ in sides):
            return _constant(decisive if decided else not decisive)
        return _BOOL

    def _conditional(self, node: Expr, variables: Mapping[str, Known]) -> Known:
        test, *branches = node.call.args
        condition = self._read(test, variables)
        self._expect_bool(test, condition)
        if condition.constant is not ABSENT:
            branches = [branches[not condition.constant]]
        return _any_of([self._read(branch, variables) for branch in branches])

    def _expect_bool(self, node: Expr, value: Known) -> None:
        if value.sample is not ABSENT and not isinstance(value.sample, bool):
            self._note(node, Fault.FAILS, f"{value} stands where true or false is needed.")

    def _field(self, node: Expr, holder: Known, name: str, fault: Fault = Fault.FAILS) -> Known:
        label, shape = f"{holder.label}.{name}", holder.shape
        if isinstance(shape, MapOf):
            return _of_shape(shape.item, label)
        if isinstance(shape, Record):
            if name in shape.fields:
                field = shape.fields[name]
                known = replace(_of_shape(field.shape, label), nullable=field.nullable)
                choices = field.schema.get("enum")
                if known.sample == "" and isinstance(choices, list):
                    return replace(known, options=tuple(choices))
                return known
            if shape.expects_others:
                return _ANYTHING
            message = f"{holder.label} has no field {name!r}. {suggestion(name, shape.fields)}"
            self._note(node, fault, message, bool(nearest(name, shape.fields)))
        elif holder.sample not in (ABSENT, {}):
            self._note(node, Fault.FAILS, f"{holder} has no fields, so it has no {name!r}.")
        return _ANYTHING

    def _has(self, node: Expr, holder: Known, name: str) -> Known:
        label = self._field(node, holder, name, Fault.NO_FIELD).label
        if not isinstance(holder.shape, Record):
            return _BOOL
        if not (field := holder.shape.fields.get(name)):
            return _BOOL if holder.shape.others else _constant(False)
        if field.required or field.when_omitted is ABSENT:
            return _BOOL
        message = f"{label} is always there: when it is left out, it is {field.when_omitted!r}."
        self._note(node, Fault.NEEDLESS, message)
        return _constant(True)

    def _call(self, node: Expr, values: list[Known]) -> Known:
        match node.call.function, values:
            case ("_==_" | "_!=_") as function, [left, right]:
                equal = self._equal(node, left, right)
                return _BOOL if equal is None else _constant(equal == (function == "_==_"))
            case "@in", [Known(constant=str(name)), Known(shape=Record()) as holder]:
                return self._has(node, holder, name)
            case "@in", [value, container] if container.sample in ([], {}):
                answers = {self._equal(node, value, each) for each in _members(container)}
                return _constant(False) if answers == {False} else _BOOL
            case "_[_]", [Known(shape=Record()) as holder, Known(constant=str(name))]:
                return self._field(node, holder, name)
            case "_[_]", [container, key] if container.sample == {}:
                for each in _members(container):
                    self._equal(node, key, each)
                is_map = isinstance(container.shape, MapOf)
                return self._field(node, container, "*") if is_map else _ANYTHING
            case "_[_]", [container, _] if container.sample == []:
                return _any_of(_members(container))
            case "_+_", [left, right] if left.sample == right.sample == []:
                return _any_of(values)
            case "dyn", [value]:
                return value
        return self._evaluate(node, values)

    def _equal(self, node: Expr, left: Known, right: Known) -> bool | None:
        """None if it depends on the call."""
        if left.sample is ABSENT or right.sample is ABSENT:
            return None
        if left.type_name != right.type_name:
            if left.sample is None or right.sample is None:
                if left.nullable or right.nullable:
                    return None
                self._note(node, Fault.NEEDLESS, f"{left} never equals {right}. Test with has().")
                return False
            self._note(node, Fault.WRONG_TYPE, f"{left} never equals {right}.")
            return None
        for variable, written in ((left, right), (right, left)):
            if left.sample == []:
                for item in written.items:
                    self._equal(node, _any_of(_members(variable)), item)
            if variable.label and variable.options and not written.label:
                for value in written.options:
                    if value not in variable.options:
                        self._note_impossible(node, variable, f"is never {value!r}", value)
        if left.constant is ABSENT or right.constant is ABSENT:
            return None
        return bool(left.constant == right.constant)

    def _note_impossible(self, node: Expr, variable: Known, claim: str, value: object) -> None:
        fault = Fault.UNKNOWN_NAME if variable.label.startswith("caller.") else Fault.NO_VALUE
        text, options = str(value), list(map(str, variable.options))
        message = f"{variable.label} {claim}. {suggestion(text, options)}"
        self._note(node, fault, message, bool(nearest(text, options)))

    def _evaluate(self, node: Expr, values: list[Known]) -> Known:
        """Evaluates a call on every value that its operands can have, or else on samples."""
        function = node.call.function
        if any(each.sample is ABSENT or isinstance(each.sample, _Type) for each in values):
            return _ANYTHING
        exhaustive = 0 < math.prod(len(each.options) for each in values) <= _MAX_TRIALS
        trials = [
            each.options if exhaustive else (each.options or (each.sample,))[:1] for each in values
        ]
        expression = _compiled(_source(node))
        results, error = [], ""
        for trial in itertools.product(*trials):
            result = expression.eval(data=dict(zip(_PLACEHOLDERS, trial, strict=False)))
            if result.type().name() == "ERROR":
                error = result.value()
            else:
                results.append(result.plain_value())
        if not results:
            # Another error may be the sample's fault, as when "" is converted to a number.
            if exhaustive or "No matching overloads" in error or function == "matches":
                given = " and ".join(map(str, values))
                self._note(node, Fault.FAILS, f"`{function.strip('_@')}` fails on {given}: {error}")
            return _ANYTHING
        if isinstance(results[0], list):
            return Known([], items=(_TEXT,) if function == "split" else ())
        if function == "type":
            return _constant(_Type(results[0].name()))
        if not exhaustive:
            return Known(results[0])
        subject = values[0]
        if function in _TEXT_TESTS and subject.label and not any(results):
            wanted = values[1].sample
            self._note_impossible(
                node, subject, f"has no value for which {function}({wanted!r})", wanted
            )
        if all(each.constant is not ABSENT for each in values):
            return _constant(results[0])
        if isinstance(results[0], str) and subject.label:
            return replace(subject, options=tuple(results), label=f"{subject.label}.{function}()")
        return Known(results[0])


def _source(node: Expr) -> str:
    """The call as CEL, with placeholders for its operands."""
    function, names = node.call.function, _PLACEHOLDERS[: len(operands(node))]
    if node.call.HasField("target"):
        return f"{names[0]}.{function}({', '.join(names[1:])})"
    if function == "@in":
        return "a in b"
    if function[0].isalpha():
        return f"{function}({', '.join(names)})"
    return str(function.replace("_", "{}").format(*names))


@cache
def _environment() -> "cel.Env":
    from cel_expr_python import cel

    return new_environment(**dict.fromkeys(_PLACEHOLDERS, cel.Type.DYN))


@cache
def _compiled(source: str) -> "cel.Expression":
    return _environment().compile(source)
