"""An SMTP server on loopback."""

from contextlib import contextmanager

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.harness import free_port

TOKEN = "eyJ" + "t" * 600


class Mailbox:
    def __init__(self):
        self.envelopes = []
        self.port = free_port()

    async def auth_XOAUTH2(self, server, arguments):
        login = await server.challenge_auth("")
        if login == f"user=agent@shop.test\1auth=Bearer {TOKEN}\1\1".encode():
            return AuthResult(success=True)
        await server.challenge_auth('{"status":"401"}')
        return AuthResult(success=False, handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody@"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        return "250 OK"


@contextmanager
def mail_server(password="smtp-password", **options):
    mailbox = Mailbox()
    controller = Controller(
        mailbox,
        hostname="127.0.0.1",
        port=mailbox.port,
        server_hostname="localhost",
        ready_timeout=60,
        authenticator=lambda *given: AuthResult(success=given[-1] == (b"agent", password.encode())),
        **options,
    )
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()
