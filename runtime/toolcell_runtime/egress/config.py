"""The parts of toolcell.toml that say what a tool may reach."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    IPvAnyNetwork,
    field_validator,
    model_validator,
)

from toolcell_runtime.core.sections import ConfigPath, Name, Section
from toolcell_runtime.egress.addresses import (
    HostPort,
    check_written_in_full,
    parse_host_pattern,
    parse_host_port,
)
from toolcell_runtime.egress.operations import check_operation
from toolcell_runtime.egress.paths import check_path, check_pattern

MIN_SECRET_CHARACTERS = 8
PLACEHOLDER = re.compile(r"\{([A-Za-z0-9_-]+)\}")
_CREDENTIAL = re.compile(
    r"(authorization|cookie|token|secret|password|passwd|^key|^x-auth"
    r"|(api|app|access|auth|functions|license|private|secret|subscription).?key)$",
    re.IGNORECASE,
)
# "{{name}}", "{ name }", "{secrets.name}", or a brace that was left out.
_MISTYPED_PLACEHOLDER = re.compile(r"\{\s*[\w.-]+\s*\}|\{[\w.-]+$|^[^{]*\w\}$")
_FRAMING_HEADERS = ("connection", "content-length", "expect", "te", "transfer-encoding", "upgrade")


def _canonical_host(text: str) -> str:
    endpoint = parse_host_pattern(text)
    check_written_in_full(text, endpoint)
    return str(endpoint)


Host = Annotated[str, AfterValidator(_canonical_host)]
Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"],
    BeforeValidator(lambda method: str(method).upper()),
]


class SecretSource(Section):
    """Where a secret's value is. The value itself is never in toolcell.toml."""

    env: str | None = None
    """The variable in the runtime's environment that holds the secret."""
    file: ConfigPath | None = None
    """The file that holds the secret. It is read again when it changes."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError('give either env = "VARIABLE" or file = "path"')
        return self


class BasicAuth(Section):
    user: str
    """The user name. For an API that takes its key as the user, write `"{name}"`."""
    password: str = ""
    """The password, written as `"{name}"` to take it from that secret."""


class OAuthConfig(Section):
    """A client of an OAuth server, as which the broker gets an upstream's access token."""

    token_url: str
    """The server's token endpoint. The upstream's `networks` and `allow_plain_http` apply to it."""
    client_id: str = Field(min_length=1)
    """The client's id."""
    client_secret: str
    """The client's secret, written as `"{name}"` to take it from that secret."""
    scopes: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The scopes to ask for."""
    parameters: dict[str, str] = Field(default_factory=dict)
    """More fields for the token request, such as `audience` or `resource`. `{name}` in a value
    stands for the secret of that name."""
    client_auth: Literal["basic", "body"] = "basic"
    """Whether the id and the secret go in a Basic `Authorization` header, or in the body."""
    ca: ConfigPath | None = None
    """A PEM file of certificate authorities to trust for the token endpoint. Default: the
    upstream's if the two have the same host and port, else the system's."""

    @field_validator("token_url")
    @classmethod
    def _is_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise ValueError('must start with "https://"')
        if "@" in parts.netloc or not re.fullmatch(r"[!-~]+", url) or re.search("[{}#]", url):
            raise ValueError('must be ASCII, with no space, user, password, "#" or "{name}"')
        if any(_CREDENTIAL.search(name) for name, _ in parse_qsl(parts.query)):
            raise ValueError("must hold no credential: use client_secret or parameters")
        check_written_in_full(parts.netloc, parse_host_port(parts.netloc, 443))
        return parts.geturl()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name in self.parameters.keys() & {"grant_type", "scope", "client_id", "client_secret"}:
            raise ValueError(f"parameters.{name} is for the broker to set: remove it")
        if self.ca and not self.tls:
            raise ValueError('ca needs an "https://" token_url')
        return self

    @property
    def tls(self) -> bool:
        return self.token_url.startswith("https:")

    @property
    def endpoint(self) -> HostPort:
        return parse_host_port(urlsplit(self.token_url).netloc, 443 if self.tls else 80)

    @property
    def templates(self) -> dict[str, str]:
        """The values in which a secret may be named, by their keys in the upstream."""
        client = {"oauth.client_id": self.client_id, "oauth.client_secret": self.client_secret}
        return client | {f"oauth.parameters.{name}": v for name, v in self.parameters.items()}


class UpstreamConfig(Section):
    """An HTTP API that the broker calls for a tool. "{name}" in a value stands for that secret."""

    url: str
    """The API's base URL. `{name}` in its path stands for the secret of that name. The tool sees
    only the name there."""
    headers: dict[str, str] = Field(default_factory=dict)
    """Headers to add to each request. `{name}` in a value stands for the secret of that name. The
    tool cannot set these headers itself."""
    query: dict[str, str] = Field(default_factory=dict)
    """Query parameters to add to each request, in the same way as `headers`."""
    basic_auth: BasicAuth | None = None
    """A login for HTTP Basic authentication."""
    oauth: OAuthConfig | None = None
    """Gets a bearer token for the API with OAuth's client credentials grant, and renews it."""
    methods: tuple[Method, ...] = Field(("GET", "HEAD"), min_length=1)
    """The HTTP methods that a tool may use."""
    paths: tuple[Annotated[str, AfterValidator(check_pattern)], ...] = Field(("/**",), min_length=1)
    """The paths under the base URL that a tool may request. `*` matches one segment, and a final
    `**` any number of them. `""` is the base URL itself. Letter case matters."""
    operations: tuple[Annotated[str, AfterValidator(check_operation)], ...] | None = None
    """The only requests that a tool may make, each a method and a path under the base URL, such as
    `"GET /users/{id}"`. `{id}` stands for any text within one segment. Use it instead of `methods`
    and `paths`."""
    allow_encoded_slashes: bool = False
    """Lets a segment of a path hold `%2F`, as in a branch's or a file's name. Set it only if the
    server does not read `%2F` as a separator, since a tool could then reach other paths."""
    networks: tuple[IPvAnyNetwork, ...] = ()
    """Private address ranges that the API's host name may resolve into."""
    ca: ConfigPath | None = None
    """A PEM file of certificate authorities to trust instead of the system's."""
    certificate: ConfigPath | None = None
    """A PEM file with a client certificate. It may hold the key too."""
    key: ConfigPath | None = None
    """A PEM file with the client certificate's unencrypted key."""
    allow_plain_http: bool = False
    """Lets a secret be sent to an `http://` URL that is not on loopback."""

    @field_validator("url")
    @classmethod
    def _is_base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise ValueError('must start with "https://"')
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("must hold no user, password or query: use basic_auth or query")
        if PLACEHOLDER.search(parts.netloc):
            raise ValueError('cannot hold "{name}" in its host: a secret goes in the path')
        if "*" in url:
            raise ValueError('cannot hold "*": put patterns in paths')
        check_written_in_full(parts.netloc, parse_host_port(parts.netloc, 443))
        check_path(parts.path or "/")
        return parts.geturl().rstrip("/")

    @model_validator(mode="after")
    def _is_protected(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("key needs certificate")
        if not self.tls and (self.ca or self.certificate):
            raise ValueError('ca and certificate need an "https://" url')
        servers = (self, self.oauth) if self.oauth else (self,)
        is_plain = any(not (each.tls or each.endpoint.loopback) for each in servers)
        if is_plain and self.secrets and not self.allow_plain_http:
            raise ValueError(
                'the secret would cross the network in the clear: use "https://", '
                "or set allow_plain_http = true"
            )
        return self

    @model_validator(mode="after")
    def _has_one_kind_of_rules(self) -> Self:
        if self.operations is not None and self.model_fields_set & {"methods", "paths"}:
            raise ValueError("operations replaces methods and paths: remove one or the other")
        return self

    @model_validator(mode="after")
    def _holds_no_credential(self) -> Self:
        """One written here could not be masked if the upstream echoed it."""
        values = {**self.headers, **self.query, **self._oauth_templates}
        if login := self.basic_auth:
            # Some APIs take the key as the user, with a filler that is too short for [secrets].
            filler = len(login.password) < MIN_SECRET_CHARACTERS and PLACEHOLDER.search(login.user)
            values["basic_auth.password"] = login.user if filler else login.password
        for name, value in values.items():
            if "${" in value or (_CREDENTIAL.search(name) and not PLACEHOLDER.search(value)):
                raise ValueError(
                    f'{name} must take its value from [secrets], written as "{{name}}"'
                )
        return self

    @model_validator(mode="after")
    def _sends_what_is_written(self) -> Self:
        names = [name.lower() for name in self.headers]
        for name in self.headers:
            if names.count(name.lower()) > 1:
                raise ValueError(f"headers has {name} twice, in different letter cases")
            if name.lower() in _FRAMING_HEADERS:
                raise ValueError(f"headers.{name} is for the broker to set: remove it")
        if self.basic_auth and "authorization" in names:
            raise ValueError("basic_auth would replace headers.Authorization: remove one of them")
        if self.oauth and (self.basic_auth or "authorization" in names):
            raise ValueError("oauth would replace basic_auth or headers.Authorization: remove one")
        if self.basic_auth and ":" in self.basic_auth.user:
            raise ValueError('basic_auth.user cannot hold ":": put the rest in password')
        values = (*self.headers.items(), *self.query.items(), *(self.basic_auth or ()))
        for name, value in (("url", self.url), *values, *self._oauth_templates.items()):
            if _MISTYPED_PLACEHOLDER.search(PLACEHOLDER.sub("x", value)):
                raise ValueError(f'{name} has stray braces: write a secret as exactly "{{name}}"')
        return self

    @property
    def tls(self) -> bool:
        return self.url.startswith("https:")

    @property
    def endpoint(self) -> HostPort:
        return parse_host_port(urlsplit(self.url).netloc, 443 if self.tls else 80)

    @property
    def secrets(self) -> set[str]:
        login = (self.basic_auth.user, self.basic_auth.password) if self.basic_auth else ()
        templates = (self.url, *self.headers.values(), *self.query.values(), *login)
        templates += (*self._oauth_templates.values(),)
        return {name for template in templates for name in PLACEHOLDER.findall(template)}

    @property
    def _oauth_templates(self) -> dict[str, str]:
        return self.oauth.templates if self.oauth else {}


class ProxyConfig(Section):
    """How the broker uses the proxy that HTTPS_PROXY and HTTP_PROXY name."""

    resolves_names: bool = False
    """Sends the proxy host names instead of checked addresses. The proxy must then keep those names
    from resolving into your private networks."""


class EgressConfig(Section):
    proxy: ProxyConfig = ProxyConfig()
    """How the egress broker uses the proxy that `HTTPS_PROXY` and `HTTP_PROXY` name."""
    secrets: dict[Name, SecretSource] = Field(default_factory=dict)
    """Where to read the secret of this name. Set either `env` or `file`."""
    upstreams: dict[Name, UpstreamConfig] = Field(default_factory=dict)
    """An HTTP API that tools call through the egress broker, which adds the credentials."""


class EgressGrant(Section):
    """The part of a grant that egress reads. The caps are for one call."""

    hosts: tuple[Host, ...] = Field((), max_length=256)
    """The hosts that the tool may connect to, each as `"host:port"`. `"*.example.com:443"` covers
    every name under that domain, through the sandbox's HTTP proxy only."""
    networks: tuple[IPvAnyNetwork, ...] = ()
    """Private address ranges that the names in `hosts` may resolve into. Loopback, link-local and
    cloud metadata addresses each need their own range: `0.0.0.0/0` does not cover them."""
    upstreams: tuple[Name, ...] = Field((), max_length=64)
    """The names of the upstreams that the tool may call."""
    secrets: tuple[Name, ...] = ()
    """The names of the secrets whose values the tool is given."""
    max_connections: int = Field(1000, ge=1, le=10_000)
    """The most connection attempts in one call, allowed or refused. 64 connections can be open at
    once, and further ones wait."""
    max_traffic_mib: int = Field(256, ge=1)
    """The most traffic in one call, in both directions together. Data that the broker decompresses
    counts too."""

    def covers_host(self, need: str) -> bool:
        """Whether a contract's "host:port" is granted. Raises ValueError if it is malformed."""
        wanted = parse_host_pattern(need)
        return any(parse_host_pattern(host).covers(wanted) for host in self.hosts)
