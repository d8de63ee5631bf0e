"""Rules that do not fit: at start, at a reload, in `toolcell check`, and after a tool changes."""

import json

from tests.harness import Site, eventually, serving
from tests.policy.shop import PROTO, write_shop

CONFIG = """
tool_folders = ["shop"]
sandbox.warm = 0
grants.refund.pin = false

[[rules]]
name = "review"
tools = ["{tool}"]
when = "has(args.{field}) && args.{field} > 50"
effect = "require_approval"
"""
SOUND = CONFIG.format(tool="refund", field="amount")
NO_TOOL = CONFIG.format(tool="refunds", field="amount")
NO_FIELD = CONFIG.format(tool="refund", field="amout")


def test_check_and_a_start_refuse_a_rule_that_does_not_fit(tmp_path):
    write_shop(tmp_path)
    site = Site(tmp_path)

    def findings(config):
        (tmp_path / "toolcell.toml").write_text(config)
        found = json.loads(site.cli("check", "--json").stdout)["findings"]
        return [each["message"] for each in found if each["rule"] == "policy"]

    assert findings(SOUND) == []
    assert "The nearest is 'amount'" in findings(NO_FIELD)[0]
    assert "The nearest is 'refund'" in findings(NO_TOOL)[0]
    done = site.cli("call", "refund", '{"amount": 70}')
    assert done.returncode and "The nearest is 'refund'" in done.stderr


def test_no_change_of_a_rule_or_a_contract_leaves_a_tool_unguarded(tmp_path):
    shop = write_shop(tmp_path)
    with serving(tmp_path, SOUND) as rt:
        client = rt.client()
        rt.configure(NO_FIELD)
        assert "no field 'amout'" in eventually(lambda: rt.status().config_problem)
        assert client.call("refund", {"amount": 70}).outcome == "PENDING_APPROVAL"
        rt.configure(SOUND)
        eventually(lambda: not rt.status().config_problem)

        (shop / "shop.py").write_text("def pay(total, note, card): return {'text': 'paid'}")
        (shop / "shop.proto").write_text(PROTO.replace("amount", "total"))
        eventually(lambda: "no field 'amount'" in rt.status().problems.get("refund", ""))
        assert client.call("refund", {"total": 70}).outcome == "UNKNOWN_TOOL"
        assert client.call("calculate", {"expression": "1"}).outcome == "OK"

        rt.configure(CONFIG.format(tool="refund", field="total"))
        eventually(lambda: "refund" not in rt.status().problems)
        assert client.call("refund", {"total": 70}).outcome == "PENDING_APPROVAL"
        assert client.call("refund", {"total": 20}).outcome == "OK"


def test_a_version_that_does_not_fit_a_rule_cannot_displace_the_accepted_one(tmp_path):
    shop = write_shop(tmp_path)
    site = Site(tmp_path, SOUND.replace("grants.refund.pin = false", ""))
    assert site.cli("accept", "refund", "--yes").returncode == 0
    (shop / "shop.proto").write_text(PROTO.replace("amount", "total"))
    accepted = site.config.read_text()
    refused = site.cli("accept", "refund", "--yes")
    assert "no field 'amount'" in refused.stderr and site.config.read_text() == accepted
    site.config.write_text(accepted.replace("args.amount", "args.total"))
    assert site.cli("accept", "refund", "--yes").returncode == 0
