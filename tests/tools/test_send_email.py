import base64
import email
import email.policy

import pytest
import trustme

from tests.egress.servers import http_server, reply, server_context
from tests.harness import serving
from tests.tools.mail import TOKEN, mail_server
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc

MESSAGE = {"to": ["ana@SHOP.test"], "subject": "Grüße", "body": "One\n.\nFrom us 😀\n"}


def send(toolkit, **changes):
    before = len(toolkit.mail.envelopes)
    pending = toolkit.call("send_email", MESSAGE | changes)
    assert pending.outcome == "PENDING_APPROVAL", pending.error
    assert len(toolkit.mail.envelopes) == before
    approvals = toolkit.rt.operator().service(approvals_pb2_grpc.ApprovalsStub)
    approvals.ApproveCall(approvals_pb2.ApproveCallRequest(call_id=pending.call_id))
    return toolkit.client.wait_call(pending.call_id, timeout=120), toolkit.mail.envelopes[before:]


def test_an_approved_message_is_sent_over_tls_with_the_password(toolkit):
    call, [envelope] = send(toolkit, cc=["bo@partner.test", "nobody@shop.test"])
    message = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert envelope.mail_from == "agent@shop.test"
    assert envelope.rcpt_tos == ["ana@SHOP.test", "bo@partner.test"]
    assert message["Subject"] == "Grüße"
    assert message.get_content().splitlines() == ["One", ".", "From us 😀"]
    assert call.result == {"message_id": message["Message-ID"], "rejected": ["nobody@shop.test"]}


@pytest.mark.parametrize(
    "changes",
    [
        {"cc": ["eve@other.test"]},
        {"to": ["eve@shop.test.other.test"]},
        {"to": ["eve%other.test@shop.test"]},
        {"subject": "=?utf-8?q?a=0D=0ABcc:_eve@other.test?="},
    ],
)
def test_nothing_is_sent_beyond_the_allowed_domains(toolkit, changes):
    call, envelopes = send(toolkit, **changes)
    assert (call.outcome, envelopes, list(call.connections)) == ("TOOL_ERROR", [], [])


def test_nothing_is_sent_to_a_server_with_another_name(toolkit):
    toolkit.ca.issue_cert("other.test").configure_cert(toolkit.tls)
    try:
        call, envelopes = send(toolkit)
    finally:
        toolkit.ca.issue_cert("127.0.0.1", "localhost").configure_cert(toolkit.tls)
    assert "certificate verify failed" in call.error
    assert envelopes == []


def test_a_line_break_in_the_subject_is_refused_before_anyone_is_asked(toolkit):
    call = toolkit.call("send_email", MESSAGE | {"subject": "a\r\nBcc: eve@other.test"})
    assert call.outcome == "INVALID_ARGUMENTS"


def test_a_grant_can_waive_approval_and_use_smtps(tmp_path):
    ca = trustme.CA()
    (tmp_path / "public").mkdir()
    ca.cert_pem.write_to_path(tmp_path / "public/ca.pem")
    with mail_server(ssl_context=server_context(ca, "localhost")) as mail:
        config = f"""
            sandbox.warm = 1
            [grants.send_email]
            requires_approval = false
            hosts = ["localhost:{mail.port}"]
            folders.public = "public"
            [grants.send_email.environment]
            SMTP_URL = "smtps://localhost:{mail.port}"
            SMTP_CA = "/data/public/ca.pem"
            SENDER = "agent@shop.test"
            RECIPIENT_DOMAINS = "shop.test"
        """
        with serving(tmp_path, config) as rt:
            call = rt.client().call("send_email", MESSAGE)
    assert call.outcome == "OK", call.error
    assert [envelope.rcpt_tos for envelope in mail.envelopes] == [MESSAGE["to"]]


def test_xoauth2_logs_in_with_a_token_while_the_clients_secret_stays_in_the_broker(tmp_path):
    ca = trustme.CA()
    (tmp_path / "public").mkdir()
    ca.cert_pem.write_to_path(tmp_path / "public/ca.pem")
    tls = {"tls_context": server_context(ca, "localhost"), "auth_required": True}
    with mail_server(**tls) as mail, http_server() as login:
        config = f"""
            sandbox.warm = 1
            secrets.client.env = "CLIENT"
            [upstreams.login]
            url = "{login.url}/token"
            basic_auth = {{ user = "mailer", password = "{{client}}" }}
            methods = ["POST"]
            paths = [""]
            [grants.send_email]
            requires_approval = false
            hosts = ["localhost:{mail.port}"]
            upstreams = ["login"]
            folders.public = "public"
            [grants.send_email.environment]
            SMTP_URL = "smtp://agent%40shop.test@localhost:{mail.port}"
            SMTP_CA = "/data/public/ca.pem"
            OAUTH_UPSTREAM = "login"
            OAUTH_SCOPE = "mail"
            SENDER = "agent@shop.test"
            RECIPIENT_DOMAINS = "shop.test"
        """
        with serving(tmp_path, config, {"CLIENT": "client-secret"}) as rt:

            def send_after(*answer):
                login.routes["/token"] = reply(*answer)
                return rt.client().call("send_email", MESSAGE)

            refused = send_after({"error": "invalid_client", "was": "client-secret"}, 401)
            assert '401: {"error": "invalid_client", "was": "[secret]"}' in refused.error
            assert "535" in send_after({"access_token": "another"}).error
            assert mail.envelopes == []
            sent = send_after({"access_token": TOKEN})
    assert (sent.outcome, len(mail.envelopes)) == ("OK", 1), sent.error
    assert login.requests[-1].body == b"grant_type=client_credentials&scope=mail"
    assert (
        base64.b64decode(login.requests[-1].headers["Authorization"][6:]) == b"mailer:client-secret"
    )
