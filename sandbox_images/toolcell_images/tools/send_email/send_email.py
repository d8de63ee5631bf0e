"""The send_email tool. Its server, sender and allowed domains come from the operator's grant."""

import base64
import contextlib
import email.policy
import email.utils
import os
import re
import smtplib
import socket
import ssl
from email.message import EmailMessage
from typing import Any

import oauth_login
from mail_settings import read_settings
from toolcell_tool import ToolError, current_call, local_port

# No "%", "!" or quotes: a relay may read those as a route onward to another domain.
_ADDRESS = re.compile(r"(?!.*=\?)[A-Za-z0-9.#$&'*+/=?^_`{|}~-]+@([A-Za-z0-9.-]+)")

SETTINGS = read_settings(os.environ)


class _BrokeredSMTP(smtplib.SMTP):
    """Dials the loopback port that leads to the server, and checks TLS against its real name."""

    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        plain = socket.create_connection(("127.0.0.1", local_port(host, port)), timeout)
        return _tls().wrap_socket(plain, server_hostname=host) if SETTINGS.implicit_tls else plain


def send_email(
    to: list[str], subject: str, body: str, cc: list[str] | None = None
) -> dict[str, Any]:
    recipients = list(dict.fromkeys([*to, *(cc or ())]))
    for recipient in recipients:
        address = _ADDRESS.fullmatch(recipient)
        if address is None or address[1].lower() not in SETTINGS.domains:
            allowed = ", ".join(SETTINGS.domains)
            raise ToolError(f"Nothing was sent: {recipient!r} is not a plain address at {allowed}.")
    sender = SETTINGS.sender.addr_spec
    domain = SETTINGS.sender.domain
    message = _compose(to, cc or [], subject, body, domain)
    try:
        with contextlib.closing(
            _BrokeredSMTP(SETTINGS.host, SETTINGS.port, domain, timeout=60)
        ) as server:
            _secure(server)
            # Not send_message(), which puts ">" before each line that starts with "From ".
            rejected = server.sendmail(sender, recipients, message.as_bytes())
            # The message is sent. Reporting a failure now would get it sent again.
            with contextlib.suppress(OSError):
                server.quit()
    except OSError as error:
        raise ToolError(f"The mail server did not confirm the message: {error}") from None
    return {"message_id": str(message["Message-ID"]), "rejected": sorted(rejected)}


def _compose(to: list[str], cc: list[str], subject: str, body: str, domain: str) -> EmailMessage:
    # An encoded word would be decoded: into a line break, or text that the approver never saw.
    if re.search(r"=\?.*\?=", subject) or len(f"{subject}.".splitlines()) > 1:
        raise ToolError("The subject must be one line of plain text, with no =?...?= in it.")
    message = EmailMessage(email.policy.SMTP)
    message["From"] = SETTINGS.sender
    message["To"] = ", ".join(to)
    if cc:
        message["Cc"] = ", ".join(cc)
    message["Subject"] = subject
    message["Date"] = email.utils.formatdate(usegmt=True)
    message["Message-ID"] = email.utils.make_msgid(domain=domain)
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(body, cte="quoted-printable")
    return message


def _secure(server: smtplib.SMTP) -> None:
    if SETTINGS.starttls:
        server.starttls(context=_tls())
    if SETTINGS.oauth_upstream:
        token = oauth_login.fetch_token(SETTINGS.oauth_upstream, SETTINGS.oauth_scope)
        oauth_login.log_in(server, SETTINGS.user, token)
    elif SETTINGS.user:
        secrets = list(current_call().secrets.values())
        if len(secrets) != 1:
            raise ToolError("Grant the SMTP password as this tool's one secret.")
        _log_in(server, SETTINGS.user, secrets[0])


def _log_in(server: smtplib.SMTP, user: str, password: str) -> None:
    if (user + password).isascii():
        server.login(user, password)
        return
    # smtplib sends only ASCII, though PLAIN is defined for UTF-8.
    server.ehlo_or_helo_if_needed()
    token = base64.b64encode(f"\0{user}\0{password}".encode()).decode()
    code, reply = server.docmd("AUTH", f"PLAIN {token}")
    if code != 235:
        raise smtplib.SMTPAuthenticationError(code, reply)


def _tls() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=SETTINGS.ca)
