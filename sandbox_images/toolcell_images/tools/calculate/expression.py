"""Parses and evaluates an expression in one pass.

sum     = product {("+" | "-") product}
product = signed {("*" | "/" | "//" | "%") signed}
signed  = ("+" | "-") signed | atom ["!"] [("^" | "**") signed]
atom    = number | constant | function "(" sum {"," sum} ")" | "(" sum ")"
"""

import math
import re
from collections.abc import Callable

from arithmetic import (
    CONSTANTS,
    FOLDS,
    FUNCTIONS,
    MAX_BITS,
    OPERATORS,
    Number,
    Unanswerable,
    bits,
    literal,
    too_large,
)

MAX_DEPTH = 100
# Dividing long numbers takes time in the square of their length, so that is what is counted.
MAX_WORK = 16 * MAX_BITS**2

_NUMBER = re.compile(r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|(?:math\.)?[A-Za-z][A-Za-z0-9]*|\*\*|//|\S")
_SYNONYMS = {"**": "^", "×": "*", "·": "*", "÷": "/", "−": "-", "π": "pi", "（": "(", "）": ")"}
# "200 * 15% + 10" would otherwise be 3000 modulo +10. "7 % -3" is still a remainder.
_PERCENTAGE = re.compile(r"\S%\s*[-+−]|%\s*(?:[-+−]\s|[*/×÷)]|$)")
# "max(1,000, 2)" and "sum(1,200, 3,400)" would otherwise be lists of small numbers.
_GROUPED = re.compile(r"(?<![0-9.])[0-9]{1,3},([0-9]{3})(?![0-9])")
_HINTS = {
    ",": " Write numbers without thousands separators, and decimals with a point.",
    "(": " Write * to multiply.",
}


def evaluate(text: str) -> Number:
    if _PERCENTAGE.search(text):
        raise Unanswerable("% is the remainder, as in 7 % -3. Write a percentage as 15/100.")
    for arguments in re.split(r"[()]", text):
        groups = _GROUPED.findall(arguments)
        if groups and (", " in arguments or any(group[0] == "0" for group in groups)):
            raise Unanswerable(
                "Write numbers without thousands separators, and put a space after a comma that "
                "separates arguments."
            )
    parser = _Parser(text)
    value = parser.sum()
    parser.expect("", "an operator")
    return value


class _Parser:
    def __init__(self, text: str) -> None:
        self._matches = _TOKEN.finditer(text)
        self._depth = self._work = self._position = 0
        self._token = ""
        self._advance()

    def _advance(self) -> str:
        passed, match = self._token, next(self._matches, None)
        token = match[0].lower().removeprefix("math.") if match else ""
        self._token = _SYNONYMS.get(token, token)
        self._position = match.start() + 1 if match else 0
        return passed

    def _unexpected(self, wanted: str) -> Unanswerable:
        found = f"{self._token[:20]!r} at character {self._position}" if self._token else "the end"
        return Unanswerable(f"Expected {wanted} but found {found}.{_HINTS.get(self._token, '')}")

    def expect(self, token: str, wanted: str) -> None:
        if self._token != token:
            raise self._unexpected(wanted)
        self._advance()

    def sum(self) -> Number:
        value = self._product()
        while self._token in ("+", "-"):
            sign = self._advance()
            value = self._apply(sign, OPERATORS[sign], value, self._product())
        return value

    def _product(self) -> Number:
        value = self._signed()
        while self._token in ("*", "/", "//", "%"):
            sign = self._advance()
            value = self._apply(sign, OPERATORS[sign], value, self._signed())
        return value

    def _signed(self) -> Number:
        if self._depth > MAX_DEPTH:
            raise Unanswerable(f"The expression is nested more than {MAX_DEPTH} deep.")
        self._depth += 1
        if self._token in ("+", "-"):
            value = -self._signed() if self._advance() == "-" else self._signed()
        else:
            value = self._atom()
            if self._token == "!":
                value = self._apply(self._advance(), FUNCTIONS["factorial"], value)
            if self._token == "^":
                value = self._apply(self._advance(), OPERATORS["^"], value, self._signed())
        self._depth -= 1
        return value

    def _atom(self) -> Number:
        if _NUMBER.fullmatch(self._token):
            return self._counted(literal(self._advance()))
        if self._token in CONSTANTS:
            return CONSTANTS[self._advance()]
        if self._token in FUNCTIONS or self._token in FOLDS:
            return self._call(self._advance())
        if self._token[:1].isalpha():
            known = ", ".join(sorted([*CONSTANTS, *FUNCTIONS, *FOLDS]))
            raise Unanswerable(f"{self._token[:20]!r} is unknown. The names are: {known}.")
        self.expect("(", "a number")
        value = self.sum()
        self.expect(")", "')'")
        return value

    def _call(self, name: str) -> Number:
        self.expect("(", f"'(' after {name}")
        arguments = [self.sum()]
        while self._token == ",":
            self._advance()
            arguments.append(self.sum())
        self.expect(")", "')'")
        if name in FUNCTIONS:
            return self._apply(name, FUNCTIONS[name], *arguments)
        if len(arguments) < 2:
            raise Unanswerable(f"{name!r} takes two or more arguments.")
        value = arguments[0]
        for argument in arguments[1:]:
            value = self._apply(name, FOLDS[name], value, argument)
        return value

    def _apply(self, name: str, function: Callable[..., Number], *arguments: Number) -> Number:
        try:
            return self._counted(function(*arguments))
        except ZeroDivisionError:
            raise Unanswerable("Division by zero.") from None
        except OverflowError:
            raise Unanswerable(f"{name!r} is out of the range of inexact numbers here.") from None
        except ValueError:
            raise Unanswerable(f"{name!r} has no real value for these numbers.") from None
        except TypeError:
            raise Unanswerable(f"{name!r} does not take {len(arguments)} argument(s).") from None

    def _counted(self, value: Number) -> Number:
        if isinstance(value, float) and not math.isfinite(value):
            raise OverflowError
        if bits(value) > MAX_BITS:
            raise too_large()
        self._work += bits(value) ** 2
        if self._work > MAX_WORK:
            raise Unanswerable("The expression has too many steps on very long numbers.")
        return value
