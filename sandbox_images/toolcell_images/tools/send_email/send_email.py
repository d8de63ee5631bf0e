"""The send_email tool. Its server, sender and allowed domains come from the operator's grant."""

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
from urllib.parse import unquote, urlsplit

from toolcell_tool import ToolError, current_call, local_port

# No "%", "!" or quotes: a relay may read those as a route onward to another domain.
_ADDRESS = re.compile(r"(?!.*=\?)[A-Za-z0-9.#$&'*+/=?^_`{|}~-]+@([A-Za-z0-9.-]+)")
_PORTS = {"smtp": 587, "smtps": 465}


def _setting(name: str, example: str) -> str:
    if value := os.environ.get(name, "").strip():
        return value
    raise ToolError(f'The grant needs environment.{name}, such as "{example}".')


URL = urlsplit(_setting("SMTP_URL", "smtp://user@mail.example.com:587"))
SENDER = _setting("SENDER", "agent@example.com")
DOMAINS = re.findall(r"[^\s,@]+", _setting("RECIPIENT_DOMAINS", "example.com").lower())
HOST = URL.hostname or ""
if URL.scheme not in _PORTS or not HOST or URL.password:
    raise ToolError('SMTP_URL must be "smtp://" or "smtps://", then [user@]host[:port].')


class _BrokeredSMTP(smtplib.SMTP):
    """Dials the loopback port that leads to the server, and checks TLS against its real name."""

    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        plain = socket.create_connection(("127.0.0.1", local_port(host, port)), timeout)
        return _tls().wrap_socket(plain, server_hostname=host) if URL.scheme == "smtps" else plain


def send_email(
    to: list[str], subject: str, body: str, cc: list[str] | None = None
) -> dict[str, Any]:
    recipients = list(dict.fromkeys([*to, *(cc or ())]))
    for recipient in recipients:
        address = _ADDRESS.fullmatch(recipient)
        if address is None or address[1].lower() not in DOMAINS:
            allowed = ", ".join(DOMAINS)
            raise ToolError(f"Nothing was sent: {recipient!r} is not a plain address at {allowed}.")
    sender = email.utils.parseaddr(SENDER)[1]
    domain = sender.rpartition("@")[2]
    message = _compose(to, cc or [], subject, body, domain)
    try:
        with contextlib.closing(
            _BrokeredSMTP(HOST, URL.port or _PORTS[URL.scheme], domain, timeout=60)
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
    message["From"] = SENDER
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
    local = HOST in ("localhost", "127.0.0.1", "::1") and not URL.username
    if URL.scheme == "smtp" and os.environ.get("STARTTLS", str(not local)).lower() != "false":
        server.starttls(context=_tls())
    if URL.username:
        secrets = list(current_call().secrets.values())
        if len(secrets) != 1:
            raise ToolError("Grant the SMTP password as this tool's one secret.")
        server.login(unquote(URL.username), secrets[0])


def _tls() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=os.environ.get("SMTP_CA"))
