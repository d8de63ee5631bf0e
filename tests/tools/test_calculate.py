import contextlib
import math
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tools.modules import tool_module

arithmetic = tool_module("calculate", "arithmetic")
expression = tool_module("calculate", "expression")


def answer(text):
    return arithmetic.show(expression.evaluate(text))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("12 + 30", "42"),
        ("(3 + 5) * 2", "16"),
        ("-2^2", "-4"),
        ("2^3**2", "512"),
        ("2^-2", "0.25"),
        ("-7 // 2", "-4"),
        ("-7 % 3", "2"),
        ("0.1 + 0.2", "0.3"),
        ("1/3", "0.3333333333333333"),
        ("1/3*3", "1"),
        ("2^64 + 1", "18446744073709551617"),
        ("(10^30 + 1) / 2", "500000000000000000000000000000.5"),
        ("sqrt((10^20 + 1)^2)", "100000000000000000001"),
        ("sqrt(2)", "1.4142135623731"),
        ("sqrt(2) * 10^30", "1.4142135623731e+30"),
        ("sin(PI / 6)", "0.5"),
        ("math.log(e)", "1"),
        ("log10(1000)", "3"),
        ("log(8, 2)", "3"),
        ("log10(10^5000)", "5000"),
        ("floor(log10(10^15 - 10^3))", "14"),
        ("ln(1 + 1/10^10) * 10^10", "0.99999999995"),
        ("ln(1 + 1/10^20)", "1e-20"),
        ("floor(1000^(1/3)) + floor(cbrt(3375))", "25"),
        ("cbrt(-27/8)", "-1.5"),
        ("(27/8)^(-2/3) * 9", "4"),
        ("2^(1/3)", "1.25992104989487"),
        ("7 % -3", "-2"),
        ("7%3 + 1", "2"),
        ("round(2.5) + round(2.675, 2)", "5.68"),
        ("round(-2.5)", "-3"),
        ("max(1,200) + min(3, 400)", "203"),
        ("5! + comb(5, 2) + gcd(12, 18, 27) + max(1, 2)", "135"),
        ("6 × 7 − 4 ÷ 2", "40"),
        ("1_000 * 1.5e3", "1500000"),
        ("(-1)^(10^100 + 1)", "-1"),
        ("(1 + 1/10^12)^(10^12)", "2.71828182845769"),
        ("+".join(["1"] * 20_000), "20000"),
        ("(" * 100 + "1" + ")" * 100, "1"),
    ],
    ids=lambda text: text[:30],
)
def test_an_expression_has_its_value(text, value):
    assert answer(text) == value


def test_long_integers_keep_every_digit_in_and_out():
    digits = answer("factorial(20000)")
    assert Decimal(digits) == math.factorial(20000)
    assert answer(f"{digits} % 1000003") == str(math.factorial(20000) % 1000003)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("9^9^9", "digits"),
        ("1e999999999", "digits"),
        ("factorial(10^9)", "digits"),
        ("comb(10^12, 10^6)", "digits"),
        ("round(1, 10^9)", "digits"),
        ("10^99999 * 10^99999", "digits"),
        ("+".join(["7^99999"] * 100), "too many steps"),
        ("(" * 5000, "nested"),
        ("-" * 5000 + "1", "nested"),
        ("1 / 0", "zero"),
        ("0^-1", "zero"),
        ("sqrt(-1)", "no real value"),
        ("(-8)^0.5", "no real value"),
        ("exp(1000)", "range"),
        ("sin(10^30 + 1)", "range"),
        ("sqrt(1, 2)", "argument"),
        ("1,000 + 1", "thousands"),
        ("max(1,000,2)", "thousands"),
        ("sum(1,200, 3,400)", "thousands"),
        ("200 * 15% + 10", "percentage"),
        ("200 * 15 % - 10", "percentage"),
        ("100-20%-5", "percentage"),
        ("80 * 15%", "percentage"),
        ("log(0)", "no real value"),
        ("ln(1 + 1e-400)", "range"),
        ("2(3)", "multiply"),
        ("2²", "character 2"),
        ("5!!", "character 3"),
        ("", "the end"),
        ("__import__('os')", "character 1"),
        ("open(1)", "unknown"),
    ],
    ids=lambda text: text[:30],
)
def test_a_refusal_names_its_cause(text, cause):
    with pytest.raises(arithmetic.Unanswerable, match=cause):
        answer(text)


@given(st.integers(), st.integers(), st.integers(1, 10**40), st.integers(0, 30))
def test_integer_arithmetic_agrees_with_python(a, b, c, n):
    assert answer(f"({a})^{n} - {b} * {a} // {c} + {b} % {c}") == str(a**n - b * a // c + b % c)


@pytest.mark.parametrize("base", ["2", "3", "5", "10", "1.05", "0.5"])
def test_the_logarithm_of_a_whole_power_is_whole(base):
    for n in range(-40, 400):
        logarithm = f"log10(10^{n})" if base == "10" else f"log({base}^{n}, {base})"
        assert answer(f"floor({logarithm})") == answer(f"ceil({logarithm})") == str(n)


def _combine(parts):
    return st.one_of(
        st.tuples(parts, st.sampled_from(sorted(arithmetic.OPERATORS)), parts).map(
            lambda items: "({}{}{})".format(*items)
        ),
        st.tuples(
            st.sampled_from([*arithmetic.FUNCTIONS, *arithmetic.FOLDS]),
            st.lists(parts, min_size=1, max_size=2).map(",".join),
        ).map(lambda items: "{}({})".format(*items)),
    )


NUMBERS = st.sampled_from(["0", "1", "-1", "2", ".5", "pi", "1e400", "1e-400", "99999", "1e18"])


@given(st.text() | st.text("0123456789+-*/%^()!,.e_ ") | st.recursive(NUMBERS, _combine))
def test_any_text_gives_a_finite_number_or_a_refusal(text):
    with contextlib.suppress(arithmetic.Unanswerable):
        assert Decimal(answer(text)).is_finite()


def test_a_long_integer_leaves_the_sandbox_exactly(toolkit):
    call = toolkit.call("calculate", {"expression": "7^20000"})
    assert Decimal(call.result["value"]) == 7**20000
    assert "Division by zero" in toolkit.call("calculate", {"expression": "1/0"}).error
