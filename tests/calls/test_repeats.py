"""A repeat of a request id joins its call, in every state and under every spelling."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import toolcell
from tests.actions import approve
from tests.calls.bank import open_bank, write_refund
from tests.calls.tools import write_tool
from tests.harness import eventually, serving


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repeats")
    write_refund(folder)
    with open_bank() as bank, serving(folder, bank.config()) as site:
        site.bank = bank
        yield site


def refund(site, request_id, **arguments):
    return site.client().call("refund", {"text": request_id, **arguments}, request_id=request_id)


def test_a_repeat_joins_an_approved_call_while_it_runs(shop):
    shop.bank.hold("slow")
    waiting = refund(shop, "slow", amount=70)
    assert refund(shop, "slow", amount=70).outcome == "PENDING_APPROVAL"
    approve(shop, waiting.call_id)
    eventually(lambda: shop.bank.paid["slow"])
    events = shop.client().stream("refund", {"text": "slow", "amount": 70}, request_id="slow")
    assert next(events).call_id == waiting.call_id
    with pytest.raises(toolcell.RpcError, match="may have run") as raised:
        refund(shop, "slow", amount=71)
    assert raised.value.metadata["call_id"] == waiting.call_id
    with ThreadPoolExecutor() as threads:
        spelt_out = threads.submit(refund, shop, "slow", amount=70.0, pin=0)
        shop.bank.release("slow")
    first = shop.client().wait_call(waiting.call_id)
    assert list(events)[-1].result == spelt_out.result().result == first.result
    assert (first.outcome, shop.bank.paid["slow"]) == ("OK", 1)


def test_a_repeat_may_spell_the_same_arguments_in_another_way(shop):
    first = refund(shop, "spelling", amount=7)
    assert refund(shop, "spelling", amount=7.0).call_id == first.call_id
    assert refund(shop, "spelling", amount=7, pin=0).call_id == first.call_id
    for other in ({"amount": 7, "pin": 1}, {"amount": "seven"}):
        with pytest.raises(toolcell.RpcError) as raised:
            refund(shop, "spelling", **other)
        assert raised.value.reason == "REQUEST_ID_USED"
    with pytest.raises(toolcell.RpcError, match="another tool, arguments or files"):
        arguments = {"text": "spelling", "amount": 7}
        shop.client().call("refund", arguments, request_id="spelling", files={"a": b""})
    assert shop.bank.paid["spelling"] == 1


def test_a_tool_that_is_not_served_yet_uses_up_no_request_id(shop):
    client = shop.client()
    assert client.call("later", request_id="early").outcome == "UNKNOWN_TOOL"
    write_tool(shop.folder, "later")
    ran = client.call("later", request_id="early")
    assert ran.outcome == "OK"
    assert client.call("later", request_id="early").call_id == ran.call_id
