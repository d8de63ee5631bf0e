import smtplib

import pytest
from toolcell_tool import ToolError

from tests.tools.mail import mail_server
from tests.tools.modules import tool_module

read_settings = tool_module("send_email", "mail_settings").read_settings

SETTINGS = {
    "SMTP_URL": "smtp://agent@mail.test",
    "SENDER": '"Shop, Inc" <agent@shop.test>',
    "RECIPIENT_DOMAINS": "Shop.test; @partner.test",
}


def test_settings_are_read_as_people_write_them():
    settings = read_settings(SETTINGS)
    assert (settings.domains, settings.starttls) == (["shop.test", "partner.test"], True)
    assert settings.sender.addr_spec == "agent@shop.test"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"RECIPIENT_DOMAINS": "ana@webmail.test"}, "whole domains"),
        ({"RECIPIENT_DOMAINS": "*.shop.test"}, "whole domains"),
        ({"SENDER": "Shop, Inc <agent@shop.test>"}, "one address"),
        ({"STARTTLS": "off"}, "true"),
        ({"START_TLS": "true"}, "Write STARTTLS"),
        ({"smtp_ca": "/data/ca.pem"}, "Write SMTP_CA"),
        ({"SMTP_URL": "smtp://mail.test?ssl=true"}, "SMTP_URL must"),
    ],
)
def test_a_setting_that_would_be_misread_is_an_error(change, cause):
    with pytest.raises(ToolError, match=cause):
        read_settings(SETTINGS | change)


def test_a_password_that_is_not_ascii_reaches_the_server(monkeypatch):
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)
    log_in = tool_module("send_email", "send_email")._log_in
    with (
        mail_server(auth_require_tls=False, password="pässword") as mail,
        smtplib.SMTP("127.0.0.1", mail.port, "localhost") as server,
    ):
        log_in(server, "agent", "pässword")
        assert server.docmd("AUTH", "PLAIN")[1] == b"Already authenticated"
