"""Scripts on two live replicas that share a PostgreSQL database."""

import pytest

from tests.actions import approve, token_for
from tests.harness import eventually, serving
from tests.policy.shop import receiver, write_shop
from tests.postgres import postgres
from tests.scripts.conftest import CONFIG
from toolcell_runtime.store import keys

SHARED = """
[roles.gateway]
tools = ["run_script", "refund"]

[callers.gateway]
role = "gateway"

[[rules]]
name = "review-python"
tools = ["run_python", "run_script"]
when = "caller.in_script"
effect = "require_approval"

[store]
url = "{url}"
keys = "{keys}"
"""
LAST_RULE = '[[rules]]\nname = "the-rest"'


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    keys.make_missing(folder / "keys")
    for name in "ab":
        (folder / name).mkdir()
        write_shop(folder / name)
    with postgres() as server, receiver() as bank:
        shared = SHARED.format(url=server.create_database(), keys=folder / "keys")
        config = CONFIG.format(bank=bank.url).replace(LAST_RULE, shared + LAST_RULE)
        with serving(folder / "a", config) as one, serving(folder / "b", config) as other:
            yield one, other, bank


def test_a_script_goes_on_at_either_replica_with_only_what_its_acting_service_has(replicas):
    one, other, bank = replicas
    caller, service = token_for(one, "helpdesk"), token_for(one, "gateway")
    code = (
        "for amount in 10, 70, 20, 70: print(tools.refund(amount=amount)['text'])\n"
        "try: tools.calculate(expression='1'); print('calculated')\n"
        "except tools.CallError as error: print(error.outcome)"
    )
    client = one.client(token=service, acting_for=caller)
    call = client.call("run_script", {"code": code})
    assert call.outcome == "PENDING_APPROVAL", call.error
    [first] = call.waiting_for
    approve(other, first)
    [second] = eventually(lambda: set(client.get_call(call.call_id).waiting_for) - {first})
    approve(one, second)
    call = other.client(token=caller).wait_call(call.call_id, timeout=60)
    assert call.stdout == b"paid 10\npaid 70\npaid 20\npaid 70\nUNKNOWN_TOOL\n", call.error
    assert [post["amount"] for post in bank.posts] == [10, 70, 20, 70]

    direct = one.client(token=caller).call("run_script", {"code": "tools.calculate('1')"})
    assert direct.outcome == "OK"
    assert (verified := other.cli("audit", "verify")).returncode == 0, verified


@pytest.mark.parametrize("approved_at", [0, 1], ids=["here", "elsewhere"])
def test_cancelling_a_paused_script_ends_its_approved_call(replicas, approved_at):
    client = replicas[0].client(token=token_for(replicas[0], "helpdesk"))
    call = client.call("run_script", {"code": "tools.run_python('import time; time.sleep(25)')"})
    [inner] = call.waiting_for
    approve(replicas[approved_at], inner)
    cancelled = client.cancel_call(call.call_id)
    assert (cancelled.call_id, cancelled.outcome) == (call.call_id, "CANCELLED")
    assert client.get_call(inner).outcome == "CANCELLED"
    assert "run_python" in cancelled.error


def test_an_approved_call_has_at_most_its_scripts_time_limit(replicas):
    one = replicas[0]
    client = one.client(token=token_for(one, "helpdesk"))
    code = "tools.run_python('import time; time.sleep(25)')"
    [inner] = client.call("run_script", {"code": code}, timeout=4).waiting_for
    approve(one, inner, wait=True)
    assert client.get_call(inner).outcome == "TIMEOUT"
