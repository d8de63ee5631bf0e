"""The settings of send_email. One that would be ignored or misread is an error."""

import difflib
import email.policy
import re
from collections.abc import Mapping
from email.headerregistry import Address
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from toolcell_tool import ToolError

_NAMES = (
    "SMTP_URL",
    "SENDER",
    "RECIPIENT_DOMAINS",
    "SMTP_CA",
    "STARTTLS",
    "OAUTH_UPSTREAM",
    "OAUTH_SCOPE",
)
_PORTS = {"smtp": 587, "smtps": 465}


class Settings(NamedTuple):
    host: str
    port: int
    user: str
    implicit_tls: bool
    starttls: bool
    ca: str | None
    sender: Address
    domains: list[str]
    oauth_upstream: str
    oauth_scope: str


def read_settings(environment: Mapping[str, str]) -> Settings:
    def required(name: str, example: str) -> str:
        if value := environment.get(name, "").strip():
            return value
        raise ToolError(f'The grant needs environment.{name}, such as "{example}".')

    url = urlsplit(required("SMTP_URL", "smtp://user@mail.example.com:587"))
    if url.scheme not in _PORTS or not url.hostname or url.password or url.query:
        raise ToolError('SMTP_URL must be "smtp://" or "smtps://", then [user@]host[:port].')
    for name in environment.keys() - set(_NAMES):
        if meant := difflib.get_close_matches(name.upper(), _NAMES, n=1, cutoff=0.8):
            raise ToolError(f"The grant's environment.{name} would be ignored. Write {meant[0]}.")
    local = url.hostname in ("localhost", "127.0.0.1", "::1") and not url.username
    starttls = environment.get("STARTTLS", str(not local)).strip().lower()
    if starttls not in ("true", "false"):
        raise ToolError('STARTTLS must be "true" or "false".')
    oauth_upstream = environment.get("OAUTH_UPSTREAM", "").strip()
    if (oauth_upstream or "OAUTH_SCOPE" in environment) and not (oauth_upstream and url.username):
        raise ToolError("OAuth needs both OAUTH_UPSTREAM and the mailbox as the user in SMTP_URL.")
    return Settings(
        host=url.hostname,
        port=url.port or _PORTS[url.scheme],
        user=unquote(url.username or ""),
        implicit_tls=url.scheme == "smtps",
        starttls=url.scheme == "smtp" and starttls == "true",
        ca=environment.get("SMTP_CA"),
        sender=_sender(required("SENDER", "agent@example.com")),
        domains=_domains(required("RECIPIENT_DOMAINS", "example.com")),
        oauth_upstream=oauth_upstream,
        oauth_scope=environment.get("OAUTH_SCOPE", "").strip(),
    )


def _sender(text: str) -> Address:
    addresses: tuple[Address, ...] = email.policy.SMTP.header_factory("From", text).addresses
    if len(addresses) != 1 or not addresses[0].domain:
        raise ToolError("SENDER must be one address. Put a name that has a comma in double quotes.")
    return addresses[0]


def _domains(text: str) -> list[str]:
    domains = [entry.removeprefix("@") for entry in re.findall(r"[^\s,;]+", text.lower())]
    for domain in domains:
        if not re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)*", domain):
            raise ToolError(
                f'RECIPIENT_DOMAINS takes whole domains, such as "example.com", not {domain!r}. '
                "To allow single addresses, add a rule on `to` and `cc`."
            )
    return domains
