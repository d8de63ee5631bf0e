"""What the author of a tool with no pin may change without the operator's yes."""

import pytest

from tests.policy.shop import PROTO, write_shop
from toolcell_runtime import contracts
from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.catalog.guards import Guards, review_guards

RULE = {"rules": [{"name": "review", "tools": ["ref*"], "effect": "require_approval"}]}
ALL = {"name": "all", "effect": "require_approval"}
BY_CONDITION = {"rules": [ALL | {"when": "tool.name == 'refund'"}]}
ALL_BUT_READS = {"rules": [{"name": "reads", "tools": ["get_*"], "effect": "allow"}, ALL]}
OWN = {"grants": {"refund": {"pin": False}, "wire": {"pin": False}}}
UNMARK = (" [(toolcell.v1.sensitive) = true]", "")
ALIAS = 'rpc Pay(Payment) returns (Receipt) { option (toolcell.v1.tool) = {handler: "%s"}; }'


@pytest.fixture
def review(tmp_path):
    """Reviews the shop after these replacements in its contract, as a runtime's loads would."""
    shop, remembered = write_shop(tmp_path), {}

    def load(*edits, settings=None, folder=shop, text=PROTO):
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (folder / "shop.proto").write_text(text)
        loaded = contracts.load([folder], tmp_path / "cache")
        assert not loaded.problems
        now = {contract.name: Guards.of(contract) for contract in loaded.contracts}
        listed = [path for path in (shop, folder) if path.exists()]
        found = review_guards(now, remembered, CatalogConfig(**settings or {}), (), listed)
        remembered.clear()
        remembered.update(found.remembered)
        return found

    return load


@pytest.mark.parametrize(
    ("edits", "settings", "held"),
    [
        ([UNMARK], {}, {"refund", "wire"}),
        ([UNMARK, ("card", "number")], {}, {"refund", "wire"}),
        ([UNMARK], OWN, set()),
        ([("rpc Wire", "rpc Send"), (", requires_approval: true", "")], {}, {"send"}),
        ([("requires_approval: true", 'name: "send"')], {}, {"send"}),
        ([("requires_approval: true", 'name: "send"')], OWN, {"send"}),
        ([("rpc Wire", "rpc Send")], {}, set()),
        ([("rpc Wire", "rpc Send")], BY_CONDITION, {"send"}),
        ([("rpc Wire", "rpc Send")], ALL_BUT_READS, set()),
        ([("rpc Wire", "rpc GetWire")], ALL_BUT_READS, {"get_wire"}),
        ([("rpc Refund", "rpc Repay"), ("rpc Wire", "rpc Wire2")], RULE, {"repay", "wire2"}),
        ([("rpc Refund", "rpc Repay"), ('shop:pay"}', 'shop:other"}')], RULE, {"repay"}),
        ([("service Shop {", "service Shop {" + ALIAS % "shop:pay")], {}, {"pay"}),
        ([("service Shop {", "service Shop {" + ALIAS % "shop:other")], {}, set()),
        ([("shop.v1", "shop.v2"), ("Payment", "Order"), ("Pay a", "Repay a")], RULE, set()),
    ],
)
def test_only_a_change_that_loses_a_guard_is_held(review, edits, settings, held):
    assert not review(settings=settings).problems
    for _ in range(2):  # Being seen does not make it right.
        assert review(*edits, settings=settings).problems.keys() == held
    assert not review(settings=settings).problems


def test_a_mark_is_not_lost_by_giving_its_field_another_type(review):
    fields = ("double amount = 1;", "Card a = 1; Card b = 4;")
    cards = "message Card { string n = 1 [(toolcell.v1.sensitive) = true]; }"
    text = PROTO + cards + "message Plain { string n = 1; }"
    assert not review(fields, text=text).problems
    assert "request.b" in review(fields, ("Card b", "Plain b"), text=text).problems["refund"]


def test_a_dropped_approval_stays_until_the_operator_agrees(review):
    dropped = (", requires_approval: true", "")
    assert not review().still_waiting
    for _ in range(2):
        assert review(dropped).still_waiting.keys() == {"wire"}
    assert not review(dropped, settings=OWN).still_waiting
    assert not review(dropped).still_waiting


def test_another_folder_cannot_take_over_a_grant_that_has_no_pin(review, tmp_path):
    review(settings=OWN)
    other = write_shop(tmp_path / "other")
    assert "was for the tool in" in review(settings=OWN, folder=other).problems["wire"]
    (tmp_path / "shop").rename(tmp_path / "retired")
    assert not review(settings=OWN, folder=other).problems


@pytest.mark.parametrize("was_removed", [True, False])
def test_a_removed_tools_name_is_no_way_around_a_later_rule(was_removed):
    def tool(name, **guards):
        fields = {"approval": False, "sensitive": (), "folder": "shop", "entry": f"shop:{name}"}
        return {name: Guards(method=name, **fields | guards)}

    old, refund = tool("old", sensitive=("request.card",)), tool("refund")
    remembered = review_guards(old | refund, {}, CatalogConfig(), (), ()).remembered
    ruled = CatalogConfig(**RULE)
    served = refund if was_removed else old | refund
    remembered = review_guards(served, remembered, ruled, (), ()).remembered
    assert not review_guards(old | refund, remembered, ruled, (), ()).problems
    assert bool(review_guards(old, remembered, ruled, (), ()).problems) == was_removed
