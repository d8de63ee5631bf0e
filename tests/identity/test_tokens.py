"""Which OIDC tokens are accepted, and as whom. Nothing here uses a network."""

import base64
import hmac
import json
import time
from contextlib import suppress

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.identity.issuer import Key, claims_for
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.policy.config import IssuerConfig
from toolcell_runtime.policy.jwts import NoMatchingKey, UnverifiedToken, signing_keys

URL = "https://id.example.com"
KEY = Key()
RSA = rsa.generate_private_key(65537, 2048)
ROLES = {"security": "approver", "staff": "agent"}


def verify(token, published=(KEY.public(),), **settings):  # noqa: B008
    config = IssuerConfig(**{"issuer": URL, "audience": "toolcell", "roles": ROLES} | settings)
    principal = UnverifiedToken(token, [config]).verify(signing_keys(published))
    principal.require_unexpired(time.time())
    return principal


def token(key=KEY, **claims):
    return key.sign(claims_for(URL, "ana", "staff") | claims)


def refusal(*args, **settings):
    with pytest.raises(RequestError) as raised:
        verify(*args, **settings)
    return f"{raised.value.reason}: {raised.value}"


def encoded(part):
    data = part if isinstance(part, bytes) else json.dumps(part).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@pytest.mark.parametrize(
    "key",
    [
        *(Key(RSA, algorithm) for algorithm in ("RS256", "RS512", "PS256")),
        KEY,
        Key(ec.generate_private_key(ec.SECP384R1()), "ES384"),
        Key(ed25519.Ed25519PrivateKey.generate(), "EdDSA"),
    ],
    ids=lambda key: key.algorithm,
)
def test_each_public_key_algorithm_is_accepted(key):
    assert verify(token(key=key), [Key().public(), key.public()]).subject == "id-of-ana"


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"iss": f"{URL}/"}, f"WRONG_ISSUER: The token's issuer, '{URL}/', is not"),
        ({"iss": None}, "WRONG_ISSUER"),
        ({"aud": "wiki"}, "WRONG_AUDIENCE: The token is for ['wiki']"),
        ({"aud": "toolcell-2"}, "WRONG_AUDIENCE"),
        ({"aud": None}, "WRONG_AUDIENCE"),
        ({"exp": 1}, "EXPIRED_CREDENTIAL"),
        ({"exp": int(time.time()) - 1}, "EXPIRED_CREDENTIAL"),
        ({"exp": None}, '"exp"'),
        ({"exp": float("inf")}, "(exp)"),
        ({"nbf": 2**33}, "not valid yet"),
        ({"iat": 2**33}, "not valid yet"),
        ({"sub": None}, '"sub"'),
        ({"sub": ""}, "no text in its claim 'sub'"),
        ({"sub": "ana\nroot"}, "no usable name"),
        ({"sub": "\ud800"}, "no usable name"),
        ({"groups": ["Staff", "staff ", "sales"]}, "NO_ROLE: The token's claim 'groups' names no"),
        ({"groups": None}, "NO_ROLE: The token's claim 'groups' is missing"),
        ({"groups": None, "sub": "staff"}, "NO_ROLE"),
        ({"groups": {"staff": False}}, "NO_ROLE"),
        ({"groups": ["x" * 16_000]}, "longer than 16,000"),
    ],
)
def test_a_wrong_claim_is_refused_with_its_cause(claims, cause):
    assert cause in refusal(token(**claims))
    assert verify(token())


def test_a_token_that_says_it_is_of_another_kind_is_refused():
    claims = claims_for(URL, "ana", "staff")
    for kind in ("logout+jwt", "application/SECEVENT+JWT", "oauth-id-jag+jwt"):
        assert "is of the type" in refusal(KEY.sign(claims, typ=kind))
    for kind in ("JWT", "at+jwt", "application/at+JWT", "id_token+jwt"):
        assert verify(KEY.sign(claims, typ=kind))


def test_a_clock_a_little_ahead_and_further_audiences_do_no_harm():
    soon = int(time.time()) + 30
    assert verify(token(iat=soon, nbf=soon, aud=["wiki", "toolcell"]))
    assert verify(token(aud="b"), audience=["a", "b"]).identity.audience == "b"


@pytest.mark.parametrize("algorithm", ["none", "None", "HS256", "HS512", None, ["RS256"]])
def test_no_signature_or_one_made_with_the_public_key_is_refused(algorithm):
    key = Key(RSA, "RS256")
    secret = RSA.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    published = [key.public(), {"kty": "oct", "k": encoded(secret), "kid": key.id}]
    signed = f"{encoded({'alg': algorithm, 'kid': key.id})}.{token().split('.')[1]}"
    for signature in (b"", hmac.digest(secret, signed.encode(), "sha256")):
        assert "has the algorithm" in refusal(f"{signed}.{encoded(signature)}", published)
    assert verify(token(key=key), published)


def test_only_a_published_signing_key_counts():
    claims, other, short = (
        claims_for(URL, "ana", "staff"),
        Key(),
        rsa.generate_private_key(65537, 1024),
    )
    with pytest.warns(match="1024"):
        weak = (weak_key := Key(short, "RS256")).sign(claims)
    head, _, signature = token().split(".")
    for text, published in [
        (other.sign(claims, kid=KEY.id), KEY.public()),
        (other.sign(claims, kid=None, jwk=other.public()), KEY.public()),
        (f"{head}.{encoded(claims | {'groups': ['security']})}.{signature}", KEY.public()),
        (token(), KEY.public() | {"use": "enc"}),
        (token(), KEY.public() | {"key_ops": ["deriveKey"]}),
        (token(), KEY.public() | {"alg": "ES384"}),
        (weak, weak_key.public()),
    ]:
        with pytest.raises(NoMatchingKey):
            verify(text, [published])
    assert verify(KEY.sign(claims, kid=None), [other.public(), "junk", {}, KEY.public()])
    assert verify(token(), [KEY.public() | {"key_ops": ["verify"]}])


def test_groups_are_kept_in_the_order_of_the_table():
    found = verify(token(groups=["sales", "staff", "security"]))
    assert list(found.identity.groups) == ["security", "staff"]


@pytest.mark.parametrize(
    ("claim", "claims"),
    [
        ("realm_access.roles", {"realm_access": {"roles": ["staff"]}}),
        ("https://example.com/groups", {"https://example.com/groups": ["staff"]}),
        ("repository", {"repository": "staff"}),
    ],
)
def test_another_claim_can_hold_the_groups(claim, claims):
    found = verify(token(groups=["security"], **claims), groups_claim=claim)
    assert list(found.identity.groups) == ["staff"]


def test_the_name_is_the_chosen_claim_and_never_falls_back():
    assert verify(token()).name == "id-of-ana"
    assert verify(token(email_verified=True), name_claim="email").name == "ana@example.com"
    assert "claim 'email'" in refusal(token(email=None), name_claim="email")
    assert "not verified" in refusal(token(email_verified=False), name_claim="email")


@pytest.mark.parametrize(
    "group",
    ["system:serviceaccount:shop:bot", "system:serviceaccounts:shop", "system:serviceaccounts"],
)
def test_a_service_account_has_the_groups_that_kubernetes_gives_it(group):
    account = {"sub": "system:serviceaccount:shop:bot", "aud": ["toolcell"], "groups": None}
    bound = token(**account, **{"kubernetes.io": {"namespace": "shop"}})
    found = verify(bound, roles={group: "agent"}, workloads=True)
    assert (found.name, found.identity.workload) == ("", account["sub"])
    assert "NO_ROLE" in refusal(bound, roles={"system:serviceaccounts:sho": "agent"})
    assert "NO_ROLE" in refusal(token(**account), roles={group: "agent"})


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def changes(*names):
    return st.dictionaries(st.sampled_from(names), JSON, max_size=2)


@settings(max_examples=300)
@given(changes("iss", "aud", "sub", "exp", "nbf", "iat", "jti", "groups", "email", "kubernetes.io"))
def test_any_signed_claims_are_accepted_or_refused_cleanly(claims):
    with suppress(RequestError):
        assert verify(token(**claims), name_claim="email").name


@settings(max_examples=200)
@given(changes("alg", "kid", "crit", "b64", "typ"), st.binary(max_size=70))
def test_no_header_makes_a_false_signature_good(fields, signature):
    text = f"{encoded({'alg': 'ES256'} | fields)}.{token().split('.')[1]}.{encoded(signature)}"
    with pytest.raises((RequestError, NoMatchingKey)):
        verify(text)


@settings(max_examples=300)
@given(st.integers(0, 300), st.integers(0, 5), st.text(max_size=4))
def test_an_altered_token_is_refused(start, length, inserted):
    good = token()
    if (altered := good[:start] + inserted + good[start + length :]) != good:
        with pytest.raises((RequestError, NoMatchingKey)):
            verify(altered)


@pytest.mark.parametrize("payload", [b"[" * 9000, b"1" * 9000, b"\xff", b"[]", b""])
def test_a_payload_that_is_no_json_object_is_refused(payload):
    assert "not a well-formed JWT" in refusal(f"{encoded({'alg': 'ES256'})}.{encoded(payload)}.")


@settings(max_examples=300)
@given(
    st.sampled_from([KEY, Key(RSA, "RS256"), Key(ed25519.Ed25519PrivateKey.generate(), "EdDSA")]),
    changes("kty", "crv", "alg", "use", "kid", "x", "y", "n", "e"),
)
def test_a_damaged_key_does_not_spoil_the_others(key, damage):
    assert verify(token(), [key.public() | damage, KEY.public()])
