"""An OIDC issuer on a loopback port, with keys that are made on the spot."""

import base64
import hashlib
import http.server
import json
import secrets
import threading
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

AUDIENCE = "toolcell"


class Key:
    def __init__(self, private=None, algorithm="ES256"):
        self.private = private or ec.generate_private_key(ec.SECP256R1())
        self.algorithm, self.id = algorithm, secrets.token_hex(4)

    def public(self):
        writer = jwt.get_algorithm_by_name(self.algorithm)
        return writer.to_jwk(self.private.public_key(), as_dict=True) | {"kid": self.id}

    def sign(self, claims, **header):
        """Claims and header fields that are None are left out."""
        payload = json.dumps({k: v for k, v in claims.items() if v is not None}).encode()
        fields = {k: v for k, v in ({"kid": self.id} | header).items() if v is not None}
        return jwt.api_jws.encode(payload, self.private, self.algorithm, fields)


def claims_for(issuer, user, *groups, **claims):
    now = int(time.time())
    return {
        "iss": issuer,
        "aud": AUDIENCE,
        "iat": now,
        "exp": now + 3600,
        "groups": list(groups),
        "sub": f"id-of-{user}",
        "email": f"{user}@example.com",
        "preferred_username": user,
        "jti": secrets.token_hex(8),
        **claims,
    }


class Issuer:
    """Serves discovery and keys, and the code flow with PKCE for whoever `sign_in_as` named."""

    def __init__(self, url):
        self.url = url
        self.keys = [Key()]
        self.key_fetches = 0
        self.answers = {}
        """By path, a status and body to send instead."""
        self.required_token = None
        self.client_secret = None
        self.authorizations = []
        self._grants = {}

    def token(self, user, *groups, key=None, **claims):
        return (key or self.keys[-1]).sign(claims_for(self.url, user, *groups, **claims))

    def sign_in_as(self, user, *groups, **claims):
        self._person = user, groups, claims

    def answer(self, path, query, body, authorization):
        if path in self.answers:
            return self.answers[path]
        if self.required_token and authorization != f"Bearer {self.required_token}":
            return 401, {}
        match path:
            case "/.well-known/openid-configuration":
                return 200, self.discovery()
            case "/keys":
                self.key_fetches += 1
                return 200, {"keys": [key.public() for key in self.keys]}
            case "/register":
                return 201, json.loads(body) | {"client_id": secrets.token_hex(4)}
            case "/authorize":
                self.authorizations.append(query)
                self._grants[code := secrets.token_hex(8)] = query, self._person
                back = urlencode({"code": code, "state": query["state"]})
                return 302, f"{query['redirect_uri']}?{back}"
            case "/token":
                return self._exchange(dict(parse_qsl(body.decode())), authorization)
        return 404, {}

    def discovery(self):
        paths = {"jwks_uri": "keys", "authorization_endpoint": "authorize"}
        paths |= {"token_endpoint": "token", "registration_endpoint": "register"}
        return {name: f"{self.url}/{path}" for name, path in paths.items()} | {
            "issuer": self.url,
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "scopes_supported": ["openid", "email", "groups", "phone"],
        }

    def _exchange(self, form, authorization):
        if not (grant := self._grants.pop(form.get("code") or form.get("refresh_token"), None)):
            return 400, {"error": "invalid_grant"}
        asked, (user, groups, claims) = grant
        if self.client_secret:
            basic = base64.b64encode(f"{asked['client_id']}:{self.client_secret}".encode())
            if authorization != f"Basic {basic.decode()}":
                return 401, {"error": "invalid_client"}
        if "code" in form:
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            challenge = base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
            proof = challenge, "S256", form["redirect_uri"]
            if proof != tuple(
                map(asked.get, ("code_challenge", "code_challenge_method", "redirect_uri"))
            ):
                return 400, {"error": "invalid_grant"}
        else:
            user, groups, claims = self._person
        self._grants[refresh := secrets.token_hex(8)] = grant
        for_client = {"aud": asked["client_id"], "nonce": asked.get("nonce")}
        for_resource = {"aud": asked.get("resource", "userinfo")}
        return 200, {
            "token_type": "Bearer",
            "id_token": self.token(user, *groups, **for_client | claims),
            "access_token": self.token(user, *groups, **for_resource | claims),
            "refresh_token": refresh,
        }

    def end_sessions(self):
        self._grants.clear()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers["content-length"] or 0))
        query, authorization = dict(parse_qsl(url.query)), self.headers["authorization"]
        status, body = self.server.issuer.answer(url.path, query, sent, authorization)
        if url.path == "/keys" and "application/jwk-set+json" not in self.headers["accept"]:
            status, body = 406, {}  # As Kubernetes answers.
        self.send_response(status)
        if status == 302:
            self.send_header("location", body)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def issuing(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.issuer = Issuer(f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.issuer
        finally:
            server.shutdown()
