"""Chooses one of a document's security schemes, and says how an upstream sends it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from toolcell_cli.openapi.document import Document, Node, Unsupported
from toolcell_runtime.core.errors import SetupError

# As in 'Tokens must be prepended with "token"', or 'Enter: Bearer <token>'.
_PREFIX = re.compile(
    r"""(?i:prepend|prefix)\w*\s+(?:\w+\s+){0,3}?["'`](\w+) ?["'`]|\b(Bearer|Bot|Token) [<{\[$]"""
)


class Scheme(NamedTuple):
    """Sorts with the kind to prefer first: a secret in a query ends up in servers' logs."""

    rank: int
    place: str
    """"header", "query" or "basic"."""
    name: str = ""
    prefix: str = ""


BEARER = Scheme(0, "header", "Authorization", "Bearer ")
BASIC = Scheme(3, "basic")


class Login(NamedTuple):
    """What the user said about the API's secret."""

    env: str | None = None
    file: Path | None = None
    scheme: str | None = None
    """A scheme's name in the document, or bearer, basic, header:NAME or query:NAME."""
    prefix: str | None = None
    user: str | None = None

    def settings(self, document: Document, secret: str) -> dict[str, Any]:
        """The keys of `[upstreams.NAME]` that send the secret of this name."""
        scheme, value = _choose(document, self.scheme, self.user), f"{{{secret}}}"
        if scheme.place == "basic":
            # With no user, the API takes its key as the user name.
            return {
                "basic_auth": {"user": self.user or value, "password": value if self.user else ""}
            }
        if self.user:
            raise SetupError("--user is only for Basic authentication. Use --auth basic.")
        prefix = scheme.prefix if self.prefix is None else f"{self.prefix.strip()} ".lstrip()
        return {"headers" if scheme.place == "header" else "query": {scheme.name: prefix + value}}


class OAuthClient(NamedTuple):
    """What the user said about the OAuth client whose secret they gave."""

    id: str
    token_url: str | None = None
    scopes: tuple[str, ...] = ()

    def settings(self, declared: str, api_url: str, secret: str) -> dict[str, Any]:
        """`[upstreams.NAME.oauth]`. `declared` is the document's token URL, if it has one."""
        if "{" in self.id:  # It would send any secret of that name.
            raise SetupError("--client-id cannot hold a brace. Give the id itself.")
        token_url = self.token_url or _on_host_of(api_url, declared)
        return {"token_url": token_url, "client_id": self.id, "client_secret": f"{{{secret}}}"}


def _on_host_of(api_url: str, declared: str) -> str:
    """A document's author must not choose another host for the client's secret."""
    if not declared:
        raise SetupError("The document has no clientCredentials flow, so give --token-url.")
    with suppress(ValueError):
        if urlsplit(url := urljoin(f"{api_url}/", declared)).hostname == urlsplit(api_url).hostname:
            return url
    raise SetupError(
        f"The document would have the client's secret sent to {declared[:200]!r}, which is not on "
        "the API's host. If that is your token server, give it as --token-url."
    )


def client_credentials_flow(document: Document, wanted: str | None = None) -> tuple[str, str]:
    """The name and the token URL of the scheme that has this flow. Both are empty if none has."""
    flows = {}
    for name, node in _schemes(document):
        is_swagger_flow = node.text("flow") == "application"
        flow = node if is_swagger_flow else node.at("flows").at("clientCredentials")
        if url := flow.text("tokenUrl"):
            flows[name] = url
    if wanted and wanted not in flows:
        choices = ", ".join(flows) or "the document has none"
        raise SetupError(f"With --client-id, --auth names a clientCredentials scheme: {choices}.")
    name = wanted or next((each for each in declared_schemes(document) if each in flows), "")
    return name, flows.get(name, "")


def declared_schemes(document: Document) -> dict[str, Scheme]:
    """Those that an upstream can send, by name. The document's default ones come first."""
    root = document.root
    found = {name: scheme for name, node in _schemes(document) if (scheme := _read(node))}
    default = {name for each in root.at("security").elements() for name, _ in each.entries()}
    return dict(sorted(found.items(), key=lambda item: (item[0] not in default, item[1].rank)))


def _schemes(document: Document) -> Iterator[tuple[str, Node]]:
    root = document.root
    table = root.at("components").at("securitySchemes")
    for name, node in (root.at("securityDefinitions") if document.is_swagger else table).entries():
        with suppress(Unsupported):
            yield name, document.follow(node)


def _choose(document: Document, wanted: str | None, user: str | None) -> Scheme:
    declared = declared_schemes(document)
    if not wanted:
        if user:
            return BASIC
        if declared:
            return next(iter(declared.values()))
    elif scheme := declared.get(wanted) or {"bearer": BEARER, "basic": BASIC}.get(wanted.lower()):
        return scheme
    elif match := re.fullmatch("(header|query):(.+)", wanted):
        return Scheme(0, match[1], match[2])
    choices = ", ".join([*declared, "bearer", "basic", "header:NAME", "query:NAME"])
    raise SetupError(f"Say how to send the secret, with --auth and one of: {choices}.")


def _read(node: Node) -> Scheme | None:
    kind, name = node.text("type").lower(), node.text("name")
    if "{" in name or "}" in name:  # In a cookie, "{name}" would send the secret of that name.
        return None
    if kind == "http":
        kind = node.text("scheme").lower()
    if kind in ("bearer", "oauth2", "openidconnect"):
        # OAuth's tokens expire, so a key that the document also offers is the likelier secret.
        return BEARER if kind == "bearer" else BEARER._replace(rank=4)
    if kind == "basic":
        return BASIC
    match kind, node.text("in"):
        case "apikey", "header" if name.lower() == "authorization":
            word = _PREFIX.search(node.text("description"))
            return Scheme(1, "header", name, f"{word[1] or word[2]} " if word else "")
        case "apikey", "header" if name:
            return Scheme(2, "header", name)
        case "apikey", "query" if name:
            return Scheme(5, "query", name)
        case "apikey", "cookie" if name:
            return Scheme(6, "header", "Cookie", f"{name}=")
    return None
