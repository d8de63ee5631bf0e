"""Logs in to a mail server with XOAUTH2, and a token from OAuth's client credentials grant.

The token endpoint is an upstream, so the client's secret stays in the broker.
"""

import base64
import json
import smtplib
import urllib.error
import urllib.request
from urllib.parse import urlencode

from toolcell_tool import ToolError, upstream_url

_MAX_ANSWER_BYTES = 1024 * 1024


def fetch_token(upstream: str, scope: str) -> str:
    form = {"grant_type": "client_credentials"} | ({"scope": scope} if scope else {})
    problem = f"Nothing was sent: the upstream {upstream} gave no access token."
    try:
        with urllib.request.urlopen(upstream_url(upstream), urlencode(form).encode(), 60) as answer:
            token = json.loads(answer.read(_MAX_ANSWER_BYTES))["access_token"]
    except urllib.error.HTTPError as error:  # The broker has masked the secret in its body.
        said = error.read(500).decode(errors="replace")
        raise ToolError(f"{problem} It answered {error.code}: {said}") from None
    except (OSError, ValueError, LookupError, TypeError):
        token = None
    if not (token and isinstance(token, str)):
        raise ToolError(f"{problem} Its url must be the token endpoint.")
    return token


def log_in(server: smtplib.SMTP, user: str, token: str) -> None:
    login = base64.b64encode(f"user={user}\1auth=Bearer {token}\1\1".encode()).decode()
    server.ehlo_or_helo_if_needed()
    # On a line of its own, since a token is longer than a command may be.
    code, reply = server.docmd("AUTH", "XOAUTH2")
    if code == 334:
        code, reply = server.docmd(login)
    if code == 334:  # Some servers describe a failure in a challenge, which takes an empty answer.
        code, reply = server.docmd("")
    if code != 235:
        reply = reply.replace(login.encode(), b"[secret]").replace(token.encode(), b"[secret]")
        raise smtplib.SMTPAuthenticationError(code, reply)
