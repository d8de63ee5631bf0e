"""Numbers and operations. A Fraction is exact; a float is not, and nor is what is made from one."""

import math
import operator
from collections.abc import Callable
from decimal import Context, Decimal, Inexact
from fractions import Fraction

Number = Fraction | float

MAX_DIGITS = 100_000
MAX_BITS = math.ceil(MAX_DIGITS * math.log2(10))


class Unanswerable(Exception):
    """The message tells a model what to change."""


def too_large() -> Unanswerable:
    return Unanswerable(f"A number would have more than {MAX_DIGITS} digits.")


def bits(number: Number) -> int:
    if isinstance(number, float):
        return 0
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def literal(text: str) -> Fraction:
    digits, _, exponent = text.lower().partition("e")
    if len(exponent) > 8 or len(digits) + abs(int(exponent or 0)) > MAX_DIGITS:
        raise too_large()
    # Through Decimal, which is free of Python's limit on converting long integers.
    return Fraction(Decimal(text))


def show(number: Number) -> str:
    if isinstance(number, float):
        return f"{number + 0.0:.15g}"
    top, bottom = Decimal(number.numerator), Decimal(number.denominator)
    if bottom == 1:
        return str(top)
    whole = max(0, top.adjusted() - bottom.adjusted() + 1)
    context = Context(prec=whole + 50)
    value = context.divide(top, bottom)
    if context.flags[Inexact]:
        value = Context(prec=max(16, whole + 6)).divide(top, bottom)
    return f"{value:f}" if value.adjusted() > -20 else f"{value:e}"


def _inexact(number: Number) -> float:
    value = float(number)
    if number and abs(value) < 1e-307:
        raise OverflowError
    return value


def _mixed(operation: Callable[..., Number]) -> Callable[[Number, Number], Number]:
    """Works on a float's exact value, so that a long integer beside it does not overflow."""

    def apply(left: Number, right: Number) -> Number:
        value = Fraction(operation(Fraction(left), Fraction(right)))
        return _inexact(value) if float in (type(left), type(right)) else value

    return apply


def _real(function: Callable[..., float]) -> Callable[..., float]:
    return lambda *numbers: function(*map(_inexact, numbers))


def _periodic(function: Callable[[float], float]) -> Callable[[Number], float]:
    def apply(angle: Number) -> float:
        if not -(2**53) <= angle <= 2**53:  # rounding would move it by whole turns
            raise OverflowError
        return function(_inexact(angle))

    return apply


def _integer(number: Number) -> int:
    if number != int(number):
        raise ValueError
    if isinstance(number, float) and abs(number) > 2**53:
        raise OverflowError
    return int(number)


def _log2(number: Number) -> float:
    if 0.5 < number < 1.5:  # rounding the number would lose the digits that matter
        return math.log1p(_inexact(number - 1)) / math.log(2)
    if isinstance(number, float) or 1e-300 < number < 1e300:
        return math.log2(number)
    return math.log2(number.numerator) - math.log2(number.denominator)


def _log(number: Number, base: Number = math.e) -> Number:
    value = _log2(number) / _log2(base)
    whole = round(value)
    return Fraction(whole) if _is_power(number, base, whole) else value


def _is_power(number: Number, base: Number, exponent: int) -> bool:
    """A whole logarithm or root must be exact, or floor() and ceil() of it are off by one."""
    if isinstance(number, float) or isinstance(base, float):
        return False
    return (bits(base) - 1) * abs(exponent) <= bits(number) and base**exponent == number


def _exact_root(number: Fraction, degree: int) -> Fraction | None:
    if number <= 0 or not degree < bits(number) < 1000:
        return None
    root = Fraction(*(round(part ** (1 / degree)) for part in number.as_integer_ratio()))
    return root if _is_power(number, root, degree) else None


def _cbrt(number: Number) -> Number:
    if isinstance(number, Fraction) and (root := _exact_root(abs(number), 3)):
        return root if number > 0 else -root
    return math.cbrt(_inexact(number))


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        root = _exact_root(base, exponent.denominator) if exponent.denominator > 1 else None
        if root is not None:
            base, exponent = root, Fraction(exponent.numerator)
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        if base in (0, 1, -1):
            return base**exponent
        size = math.log2(max(abs(base.numerator), base.denominator))
        if abs(exponent) <= MAX_BITS / size:
            return base**exponent
        if base.denominator == 1:
            raise too_large()
        if abs(base - 1) < 0.5:  # compound growth: rounding the base would be magnified
            return _exp(math.log1p(base - 1) * exponent)
    value = math.pow(_inexact(base), _inexact(exponent))
    if base and not value:
        raise OverflowError
    return value


def _exp(number: Number) -> float:
    if number < -706:
        raise OverflowError
    return math.exp(number)


def _sqrt(number: Number) -> Number:
    if isinstance(number, float):
        return math.sqrt(number)
    square = number.numerator * number.denominator
    if (root := math.isqrt(square)) ** 2 == square:
        return Fraction(root, number.denominator)
    return _inexact(Fraction(math.isqrt(square << 128), number.denominator << 64))


def _round(number: Number, places: Number = Fraction(0)) -> Number:
    """Halves go away from zero, as on a calculator."""
    if not -MAX_DIGITS <= places <= MAX_DIGITS:
        raise too_large()
    scale = Fraction(10) ** _integer(places)
    value = math.floor(abs(Fraction(number)) * scale + Fraction(1, 2)) / scale
    value = -value if number < 0 else value
    return float(value) if isinstance(number, float) and abs(number) > 2**53 else value


def _whole(function: Callable[[Number], int]) -> Callable[[Number], Number]:
    return lambda x: x if isinstance(x, float) and abs(x) > 2**53 else Fraction(function(x))


def _perm(total: Number, chosen: Number | None = None) -> Fraction:
    n = _integer(total)
    k = n if chosen is None else _integer(chosen)
    if 0 < k <= n and k > MAX_BITS / max(1, math.log2(n) - math.log2(math.e)):
        raise too_large()
    return Fraction(math.perm(n, k))


def _comb(total: Number, chosen: Number) -> Fraction:
    n, k = _integer(total), _integer(chosen)
    least = min(k, n - k)
    if least > 0 and least > MAX_BITS / (math.log2(n) - math.log2(least) + 1):
        raise too_large()
    return Fraction(math.comb(n, k))


OPERATORS: dict[str, Callable[[Number, Number], Number]] = {
    "+": _mixed(operator.add),
    "-": _mixed(operator.sub),
    "*": _mixed(operator.mul),
    "/": _mixed(operator.truediv),
    "//": _mixed(operator.floordiv),
    "%": _mixed(operator.mod),
    "^": _power,
}

CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}

# These take any number of arguments, two at a time.
FOLDS: dict[str, Callable[[Number, Number], Number]] = {
    "min": min,
    "max": max,
    "sum": OPERATORS["+"],
    "gcd": lambda a, b: Fraction(math.gcd(_integer(a), _integer(b))),
    "lcm": lambda a, b: Fraction(math.lcm(_integer(a), _integer(b))),
    "hypot": _real(math.hypot),
}

FUNCTIONS: dict[str, Callable[..., Number]] = {
    "abs": abs,
    "sqrt": _sqrt,
    "cbrt": _cbrt,
    "isqrt": lambda number: Fraction(math.isqrt(_integer(number))),
    "pow": _power,
    "exp": _exp,
    "log": _log,
    "ln": lambda number: _log(number),
    "log2": lambda number: _log(number, Fraction(2)),
    "log10": lambda number: _log(number, Fraction(10)),
    "round": _round,
    "factorial": lambda number: _perm(number),
    "perm": _perm,
    "comb": _comb,
    **{name: _whole(getattr(math, name)) for name in ("floor", "ceil", "trunc")},
    **{name: _periodic(getattr(math, name)) for name in ("sin", "cos", "tan")},
    **{
        name: _real(getattr(math, name))
        for name in (
            *("asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
            *("degrees", "radians"),
        )
    },
}
