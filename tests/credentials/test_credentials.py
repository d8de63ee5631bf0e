"""Tokens' lifetimes and rotation, signed announcements, and what is recorded of who did what."""

import getpass
import json
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook, WebhookVerificationError

from tests.actions import admin, new_token, refusal, token_for
from tests.harness import eventually, free_port, serving
from tests.policy.shop import receiver, write_shop
from toolcell.v1 import admin_pb2 as api
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc, audit_pb2, audit_pb2_grpc

DAY = 86_400
OWN_SECRET = "whsec_" + "QUJD" * 8
CONFIG = """
tool_folders = ["shop"]
sandbox.warm = 1
telemetry.prometheus_port = {port}
approvals.webhook = "{url}"
roles.app.tools = ["wire"]
roles.reviewer.rights = ["approve"]
callers.svc.role = "app"
callers.brief.role = "app"
callers.maria.role = "reviewer"
"""
LEAVER = 'callers.leaver.role = "app"\n'


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("credentials"), free_port()
    write_shop(folder)
    with receiver() as hook:
        text = CONFIG.format(port=port, url=hook.url)
        with serving(folder, text, env={"OWN_SECRET": OWN_SECRET}) as rt:
            rt.text, rt.hook, rt.metrics_url = text, hook, f"http://127.0.0.1:{port}/metrics"
            yield rt


def metric(rt, name, **labels):
    with urllib.request.urlopen(rt.metrics_url) as response:
        families = text_string_to_metric_families(response.read().decode())
    found = [s for family in families for s in family.samples if s.name == name]
    return next((s.value for s in found if labels.items() <= s.labels.items()), None)


def reload(rt, text):
    """Returns why the change is not in force. Asking for the status waits for the reload."""
    rt.configure(text)
    rt.status()  # This may join a look at the files that began before the change.
    return rt.status().config_problem


def refused(rt, token):
    return refusal(rt.client(token=token).list_tools)


def lifetime(token):
    return token.expire_unix_nano and (token.expire_unix_nano - token.create_unix_nano) / 1e9


def rotate(rt, token_id, **options):
    return admin(rt).RotateToken(api.RotateTokenRequest(token_id=token_id, **options))


def wire(rt, token, **credentials):
    call = rt.client(token=token, **credentials).call("wire", {"amount": 5})
    assert call.outcome == "PENDING_APPROVAL"
    return call.call_id


def approve(client, call_id):
    request = approvals_pb2.ApproveCallRequest(call_id=call_id, wait=True)
    return client.service(approvals_pb2_grpc.ApprovalsStub).ApproveCall(request)


def audit(rt):
    return rt.operator().service(audit_pb2_grpc.AuditStub)


def test_a_token_lasts_90_days_unless_it_is_asked_to_do_otherwise(rt):
    def made(**options):
        return admin(rt).CreateToken(api.CreateTokenRequest(caller="svc", **options)).token

    assert lifetime(made()) == 90 * DAY
    assert lifetime(made(lifetime_seconds=365 * DAY)) == 365 * DAY
    assert lifetime(made(never_expires=True)) == 0
    for bad in ({"never_expires": True, "lifetime_seconds": 1}, {"lifetime_seconds": float("nan")}):
        assert refusal(lambda bad=bad: made(**bad)) == "MALFORMED_REQUEST"


def test_a_token_near_its_end_is_warned_of_until_it_is_rotated(rt):
    _, far, _ = new_token(rt, "brief")
    _, near, _ = new_token(rt, "brief", lifetime_seconds=DAY)

    def days_left():
        ends = metric(rt, "toolcell_token_expiry_timestamp_seconds", caller="brief")
        return round((ends - time.time()) / DAY)

    [warning] = rt.status().token_warnings
    assert f"toolcell tokens rotate {near}" in warning
    eventually(lambda: warning in rt.log())
    assert far not in rt.log() and days_left() == 1

    rotate(rt, near, lifetime_seconds=30 * DAY)
    assert not rt.status().token_warnings and days_left() == 30


def test_rotating_keeps_a_waiting_call_where_revoking_denies_it(rt):
    (rotated, rotated_id, _), (revoked, _, revoke) = new_token(rt, "svc"), new_token(rt, "svc")
    kept, lost = wire(rt, rotated), wire(rt, revoked)

    new = rt.cli("tokens", "rotate", rotated_id, "--overlap-hours", "0").stdout.strip()
    revoke()

    assert rt.client(token=new).wait_call(lost).outcome == "DENIED"
    assert refused(rt, rotated) == "EXPIRED_CREDENTIAL"
    approve(rt.operator(), kept)
    assert rt.client(token=new).wait_call(kept).outcome == "OK"


def test_a_rotated_token_works_through_the_overlap_and_never_gains_time(rt):
    old, old_id, revoke = new_token(rt, "svc", never_expires=True)
    reply = rotate(rt, old_id)
    assert (refused(rt, old), refused(rt, reply.secret)) == (None, None)
    assert lifetime(reply.token) == 90 * DAY
    assert lifetime(reply.replaced) == pytest.approx(DAY, abs=600)
    assert reply.replaced.replaced_by == reply.token.token_id
    assert refusal(lambda: rotate(rt, old_id)) == "ALREADY_ROTATED"
    revoke()
    assert (refused(rt, old), refused(rt, reply.secret)) == ("BAD_CREDENTIAL", None)
    assert refusal(lambda: rotate(rt, old_id)) == "TOKEN_NOT_FOUND"

    short = rotate(rt, new_token(rt, "svc", lifetime_seconds=3600)[1])
    assert (lifetime(short.replaced), lifetime(short.token)) == (3600, 3600)


def test_a_removed_callers_token_stays_dead_when_the_name_returns(rt):
    assert not reload(rt, rt.text + LEAVER)
    theirs, ours = token_for(rt, "leaver"), token_for(rt, "svc")
    assert reload(rt, rt.text + "[[rulez]]")  # A change that is refused removes nobody.
    assert refused(rt, theirs) is None

    assert not reload(rt, rt.text)
    assert not reload(rt, rt.text + LEAVER)
    assert (refused(rt, theirs), refused(rt, ours)) == ("BAD_CREDENTIAL", None)
    assert refused(rt, token_for(rt, "leaver")) is None


def test_a_caller_removed_while_nothing_serves_loses_its_tokens_too(tmp_path):
    def callers_with_tokens(*options):
        listing = rt.cli(*options, "tokens", "list", "--json").stdout
        return [token["caller"] for token in json.loads(listing) if not token["suspended"]]

    stayer = 'sandbox.warm = 0\nroles.app.tools = ["calculate"]\ncallers.svc.role = "app"\n'
    both = stayer + LEAVER
    with serving(tmp_path, both + 'callers.early.role = "app"') as rt:
        tokens = [token_for(rt, name) for name in ("early", "leaver", "svc")]
        rt.stop()
        (tmp_path / "other.toml").write_text("sandbox.warm = 0")
        assert callers_with_tokens("--config", "other.toml") == ["early", "leaver", "svc"]
        rt.configure(both)
        assert callers_with_tokens() == ["leaver", "svc"]
        rt.configure(stayer)
        rt.start()
        assert not reload(rt, both)
        assert [refused(rt, token) for token in tokens] == ["BAD_CREDENTIAL"] * 2 + [None]


def test_an_announcement_is_signed_with_no_setting_or_with_the_operators_secret(rt):
    def announced():
        call_id = wire(rt, token_for(rt, "svc"))
        return eventually(lambda: [r for r in rt.hook.requests if call_id.encode() in r[0]])[0]

    secret = rt.cli("approvals", "webhook-secret").stdout.strip()
    body, headers = announced()
    assert Webhook(secret).verify(body, headers)["tool"] == "wire"
    later = headers | {"webhook-timestamp": str(int(headers["webhook-timestamp"]) + 1)}
    for key, *request in [
        (secret, body.replace(b"wire", b"mail"), headers),
        (secret, body, later),
        (OWN_SECRET, body, headers),
    ]:
        with pytest.raises(WebhookVerificationError):
            Webhook(key).verify(*request)

    assert "UNSET must hold" in reload(rt, rt.text + 'approvals.webhook_secret_env = "UNSET"')
    assert not reload(rt, rt.text + 'approvals.webhook_secret_env = "OWN_SECRET"')
    assert Webhook(OWN_SECRET).verify(*announced())["tool"] == "wire"
    assert secret not in rt.log()


def test_refused_credentials_are_all_counted_and_logged_without_the_token(rt):
    def counts():
        reasons = ("BAD_CREDENTIAL", "MISSING_RIGHT", "OWN_CALL")
        return [metric(rt, "toolcell_auth_failures_total", reason=reason) for reason in reasons]

    svc, maria, before = token_for(rt, "svc"), token_for(rt, "maria"), counts()
    call_id = wire(rt, svc, end_user="maria")
    assert counts() == before

    for _ in range(20):
        refused(rt, "not-the-token")
    for token in (svc, maria):
        refusal(lambda token=token: approve(rt.client(token=token), call_id))

    assert [now - then for now, then in zip(counts(), before, strict=True)] == [20, 1, 1]
    lines = [json.loads(line) for line in rt.log().splitlines() if "request was refused" in line]
    assert 1 <= sum(line["reason"] == "BAD_CREDENTIAL" for line in lines) <= 5
    [missing] = [line for line in lines if line["reason"] == "MISSING_RIGHT"]
    assert (missing["caller"], missing["method"]) == ("svc", "toolcell.v1.Approvals/ApproveCall")
    assert missing["peer"].startswith("unix:")
    assert not any(token in rt.log() for token in ("not-the-token", svc, maria))


def test_the_record_names_the_hosts_user_behind_the_local_operator(rt, monkeypatch):
    def approver_of(call_id):
        reply = audit(rt).GetRecord(audit_pb2.GetRecordRequest(call_id=call_id))
        return reply.record.approval.approver

    svc, maria, me = token_for(rt, "svc"), token_for(rt, "maria"), getpass.getuser()
    by_sudo, direct, named = (wire(rt, svc) for _ in range(3))
    rt.cli("approvals", "approve", by_sudo, env={"SUDO_USER": "zoë"}, input="", check=True)
    monkeypatch.delenv("SUDO_USER", raising=False)
    approve(rt.operator(), direct)
    approve(rt.client(token=maria), named)

    assert approver_of(by_sudo) == f"operator (zoë as {me})"
    assert approver_of(direct) == f"operator ({me})"
    assert approver_of(named) == "maria"
    new_token(rt, "svc")[2]()
    events = audit(rt).ListEvents(audit_pb2.ListEventsRequest(page_size=2)).entries
    assert {entry.event.actor for entry in events} == {f"operator ({me})"}


@pytest.mark.parametrize("change", ["[[rulez]]", 'sandbox.runtime = "runsc"'])
def test_a_change_that_is_not_in_force_shows_in_a_gauge_and_not_in_the_ledger(rt, change):
    assert reload(rt, rt.text + change)
    assert metric(rt, "toolcell_config_applied") == 0
    assert "runsc" not in str(audit(rt).ListEvents(audit_pb2.ListEventsRequest()))
    assert not reload(rt, rt.text)
    assert metric(rt, "toolcell_config_applied") == 1
