"""An upstream: which requests may go to it, and the credentials that are added to them."""

import base64
import hashlib
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote_plus, urlencode, urlsplit

import h11

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.addresses import Allowlist
from toolcell_runtime.egress.config import PLACEHOLDER, UpstreamConfig
from toolcell_runtime.egress.connections import system_tls
from toolcell_runtime.egress.messages import HOP_BY_HOP, Headers, end_to_end, framing, header_key
from toolcell_runtime.egress.oauth import TokenSource
from toolcell_runtime.egress.operations import Operations
from toolcell_runtime.egress.paths import check_path, path_allowed

_DROPPED_HEADERS = HOP_BY_HOP | {
    # These could fetch a secret in pieces, or in a form that masking does not know.
    *(b"range", b"if-range", b"request-range", b"x-range", b"x-amz-range", b"x-ms-range"),
    *(b"accept-encoding", b"accept-charset", b"a-im"),
    # These could change the method, path or host after it was checked.
    *(b"x-http-method", b"x-http-method-override", b"x-method-override", b"x-original-method"),
    *(b"x-original-url", b"x-original-uri", b"x-rewrite-url", b"x-host", b"x-real-ip"),
    *(b"forwarded", b"proxy", b"max-forwards"),
    # The broker sets these, so that a request always appears in its own call's trace.
    *(b"traceparent", b"tracestate"),
}
_METHOD_PARAMETERS = frozenset({"_method", "_httpmethod", "x-http-method-override", "$httpmethod"})
_PARAMETER_NAME = re.compile(r"(?:^|[&;])([^=&;]*)")
_SAFE_IN_SEGMENT = "!$&'()*+,=:@"
_MAX_DESCRIBED_OPERATIONS = 32


class Prepared(NamedTuple):
    request: h11.Request
    template: str
    """The path of the operation that allowed it, if the upstream lists operations."""


class Upstream:
    """One configured HTTP API, shared by calls. Holds its credentials, which tools never see."""

    def __init__(self, name: str, config: UpstreamConfig, secrets: Mapping[str, str]) -> None:
        if unknown := sorted(config.secrets - secrets.keys()):
            raise SetupError(f"upstreams.{name} uses {{{unknown[0]}}}, which is not in [secrets].")

        def filled(template: str) -> str:
            return PLACEHOLDER.sub(lambda match: secrets[match[1]], template)

        self.name = name
        self.config = config
        self.endpoint = config.endpoint
        self.allowlist = Allowlist((self.endpoint,), config.networks)
        self.credentials = {secrets[secret] for secret in config.secrets}
        path = urlsplit(config.url).path
        # The tool is given this path, which has each secret's name in place of its value.
        self.base_path = PLACEHOLDER.sub(r"\1", path)
        self._real_base_path = PLACEHOLDER.sub(
            lambda match: quote(secrets[match[1]], safe=_SAFE_IN_SEGMENT), path
        )
        files = config.ca, config.certificate, config.key
        self.tls = _tls_context(name, *files) if config.tls else None
        self.tokens: TokenSource | None = None
        if oauth := config.oauth:
            is_same_server = oauth.endpoint == self.endpoint
            own = (oauth.ca or config.ca, *files[1:]) if is_same_server else (oauth.ca, None, None)
            tls = _tls_context(name, *own) if oauth.tls else None
            self.tokens = TokenSource(name, oauth, filled, config.networks, tls)
            self.credentials.add(self.tokens.login)

        host = str(self.endpoint).removesuffix(":443" if config.tls else ":80")
        written = set(map(str.title, config.headers))
        defaults = {"Host": host, "Accept-Encoding": "identity"}
        headers = {header: value for header, value in defaults.items() if header not in written}
        headers |= {header: filled(value) for header, value in config.headers.items()}
        if config.basic_auth:
            login = filled(f"{config.basic_auth.user}:{config.basic_auth.password}")
            token = base64.b64encode(login.encode()).decode()
            headers["Authorization"] = f"Basic {token}"
            self.credentials.add(token)
        self._headers = [(header.encode(), value.encode()) for header, value in headers.items()]
        try:
            h11.Request(method="GET", target="/", headers=self._headers)
        except h11.LocalProtocolError:
            raise SetupError(
                f"upstreams.{name}.headers: a name or a value is not valid in HTTP. "
                "Does a secret hold a line break?"
            ) from None
        self._dropped_headers = _DROPPED_HEADERS.union(
            header_key(header) for header, _ in self._headers
        )
        if config.secrets:  # the tool may not act as another account
            self._dropped_headers |= {b"authorization", b"cookie"}
        query = {parameter: filled(value) for parameter, value in config.query.items()}
        self._query = urlencode(query, quote_via=quote)
        self._reserved = {_parameter_key(name) for name in (*_METHOD_PARAMETERS, *query)}
        self._paths = [self.base_path + pattern for pattern in config.paths]
        self._operations = Operations(config.operations or (), self.base_path)

    def describe(self) -> dict[str, object]:
        """The upstream's rules and the names of its secrets, for a grant's description."""
        rules = self.config.model_dump(mode="json", include={"url", "methods", "paths", "networks"})
        if (operations := self.config.operations) is not None:
            del rules["methods"], rules["paths"]
            rules["operations"] = sorted(operations)
            # Each of an API's tools records this, so a long list would grow with its square.
            if len(operations) > _MAX_DESCRIBED_OPERATIONS:
                digest = hashlib.sha256("\n".join(rules["operations"]).encode()).hexdigest()
                rules["operations"] = {"count": len(operations), "sha256": digest}
        if self.config.allow_encoded_slashes:
            rules["allow_encoded_slashes"] = True
        if oauth := self.config.oauth:
            rules["oauth"] = oauth.model_dump(mode="json", exclude={"client_secret", "ca"})
        return {**rules, "secrets": sorted(self.config.secrets)}

    def prepare(self, request: h11.Request, target: str, trace_headers: Headers) -> Prepared:
        """Checks the tool's request and adds the credentials. Raises ValueError to refuse it."""
        method = request.method.decode()
        path, _, query = target.partition("?")
        template = self._check_operation(method, path)
        names = (unquote_plus(name).partition("[")[0] for name in _PARAMETER_NAME.findall(query))
        if "#" in query or self._reserved.intersection(map(_parameter_key, names)):
            raise ValueError("the query holds a fragment or a reserved parameter")
        headers = [
            (name, value)
            for name, value in end_to_end(request, self._dropped_headers)
            if not is_dropped_header(name)
        ]
        if any(value != b"0" for _, value in framing(request)):  # it has a body
            if method in ("GET", "HEAD", "OPTIONS"):
                raise ValueError(f"a {method} request may not have a body")
            # A server that leaves a body unread takes it for the start of the next request, and
            # could then store that request's credentials where the tool can read them.
            headers.append((b"Connection", b"close"))
        if self._real_base_path != self.base_path:
            below_base = path.split("/")[self.base_path.count("/") + 1 :]
            path = "/".join((self._real_base_path, *below_base))
        query = "&".join(filter(None, (self._query, query)))
        outgoing = h11.Request(
            method=method,
            target=f"{path}?{query}" if query else path,
            headers=self._headers + trace_headers + headers + framing(request),
        )
        return Prepared(outgoing, template)

    def _check_operation(self, method: str, path: str) -> str:
        """Returns the template that the request matches, if there are any, or raises ValueError."""
        config = self.config
        check_path(path, encoded_slashes=config.allow_encoded_slashes)
        if config.operations is not None:
            if template := self._operations.template_of(method, path):
                return template
            raise ValueError("its method and path are not among the upstream's operations")
        if method not in config.methods:
            raise ValueError(f"it allows only {', '.join(config.methods)}")
        if not path_allowed(path, self._paths):
            raise ValueError(f"it allows only the paths {', '.join(config.paths)}")
        return ""


def is_dropped_header(name: bytes) -> bool:
    """Whether no upstream ever gets this header from a tool."""
    key = header_key(name)
    return key in _DROPPED_HEADERS or key.startswith(b"x-forwarded-")


def _parameter_key(name: str) -> str:
    """PHP reads "api.key" and "api key" as "api_key"."""
    return re.sub(r"[. ]", "_", name.strip().lower())


def _tls_context(
    name: str, ca: Path | None, certificate: Path | None, key: Path | None
) -> ssl.SSLContext:
    if not (ca or certificate):
        return system_tls()
    try:
        context = ssl.create_default_context(cafile=ca)
        if certificate:
            # With no password given, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = ", ".join(str(path) for path in (ca, certificate, key) if path)
        raise SetupError(
            f"upstreams.{name}: cannot load {files}: {error.strerror}. "
            "They must be PEM files, and the key unencrypted."
        ) from None
    return context
