"""The handler's boundary in real sandboxes of the default image, which has no pydantic."""

import json

import pytest

from tests.guest.conftest import write_tool
from tests.harness import serving

VAT = "def run(amount, rate=0.2): return {'total': amount * (1 + rate)}"
TYPED = """
from __future__ import annotations
import enum
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

Unit = enum.Enum("Unit", "MILES SEA_MILES")

@dataclass
class Item:
    kind: Decimal
    wait: timedelta
    count: int = 2

async def run(items: list[Item], at: datetime, unit: Unit, data: bytes):
    (item,) = items
    price = item.kind * item.count
    return {"at": at + item.wait, "price": price, "units": {unit}, "data": data[::-1]}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    amount, total = "double amount = 1; double rate = 2;", "double total = 1;"
    at = "google.protobuf.Timestamp at = 1; bytes data = 2;"
    for name, *parts in [
        ("lost", amount, total, VAT),
        ("computed", amount, total, "RATE = 0.2\n" + VAT.replace("0.2", "RATE")),
        ("kept", amount.replace("double rate", "optional double rate"), total, VAT),
        (
            "typed",
            f"{at} repeated Item items = 3; Unit unit = 4;",
            f"{at} string price = 3; repeated Unit units = 4;",
            TYPED,
        ),
    ]:
        write_tool(folder / "tools" / name, name, *parts)
    with serving(folder, 'tool_folders = ["tools"]\n[sandbox]\nwarm = 0') as site:
        yield site


def test_a_python_default_is_used_or_the_tool_is_not_served(site):
    client = site.client()
    assert client.call("kept", {"amount": 100}).result == {"total": 120}
    assert client.call("kept", {"amount": 100, "rate": 0}).result == {"total": 100}
    assert "not served" in client.call("lost", {"amount": 100}).error
    assert "Mark the field `optional`" in str(site.status())
    assert "Mark the field `optional`" in client.call("computed", {"amount": 100}).error


def test_typed_values_cross_both_ways(site):
    arguments = {"at": "2026-01-02T00:00:00Z", "unit": "UNIT_MILES", "data": "AP8="}
    call = site.client().call("typed", arguments | {"items": [{"kind": "1.10", "wait": "90s"}]})
    assert call.result == {
        "at": "2026-01-02T00:01:30Z",
        "data": "/wA=",
        "price": "2.20",
        "units": ["UNIT_MILES"],
    }
    call = site.client().call("typed", arguments | {"items": [{"kind": "a lot"}]})
    assert call.error == "The handler was not called. items[0].kind: is not a valid Decimal."


def test_run_python_pays_for_no_conversion(site):
    code = "import sys; print([m for m in sys.modules if m.endswith(('.hints', '.classes'))])"
    assert json.loads(site.client().call("run_python", {"code": code}).stdout) == []
