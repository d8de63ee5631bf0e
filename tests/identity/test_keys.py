"""Fetching an issuer's keys: rotation, outages, and how often it is asked."""

import asyncio
import ssl
import time
from contextlib import asynccontextmanager

import pytest
import trustme

from tests.identity.issuer import Key, issuing
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.credentials import issuers as module
from toolcell_runtime.credentials.issuers import Issuers
from toolcell_runtime.policy.config import IssuerConfig
from toolcell_runtime.policy.jwts import UnverifiedToken

DISCOVERY = "/.well-known/openid-configuration"


@pytest.fixture
def issuer(monkeypatch):
    monkeypatch.setattr(module, "MIN_FETCH_SECONDS", 0.01)
    with issuing() as running:
        yield running


def settings(issuer, **more):
    return [
        IssuerConfig(
            **{"issuer": issuer.url, "audience": "toolcell", "roles": {"staff": "agent"}} | more
        )
    ]


@asynccontextmanager
async def trusting(issuer, **more):
    issuers = Issuers()
    issuers.configure(settings(issuer, **more))
    try:
        yield issuers
    finally:
        await issuers.close()


async def verdict(issuers, token):
    try:
        await issuers.verify(token)
    except RequestError as error:
        return error.reason
    return "ACCEPTED"


async def until(predicate):
    async with asyncio.timeout(60):
        while not predicate():
            await asyncio.sleep(0.01)


async def test_a_new_key_works_at_its_first_use(issuer):
    async with trusting(issuer) as issuers:
        assert await verdict(issuers, old := issuer.token("ana", "staff")) == "ACCEPTED"
        issuer.keys.append(Key())
        assert await verdict(issuers, issuer.token("ana", "staff")) == "ACCEPTED"
        assert await verdict(issuers, old) == "ACCEPTED"
        assert await verdict(issuers, issuer.token("ana", "staff", key=Key())) == "BAD_CREDENTIAL"


async def test_a_withdrawn_key_stops_working_unprompted_even_for_a_known_token(issuer, monkeypatch):
    monkeypatch.setattr(module, "REFRESH_SECONDS", 0.01)
    async with trusting(issuer) as issuers:
        assert await verdict(issuers, token := issuer.token("ana", "staff")) == "ACCEPTED"
        issuer.keys, before = [Key()], issuer.key_fetches
        await until(lambda: issuer.key_fetches > before + 2)
        assert await verdict(issuers, token) == "BAD_CREDENTIAL"


async def test_a_signature_is_checked_once_and_the_expiry_each_time(issuer, monkeypatch):
    async with trusting(issuer) as issuers:
        await issuers.verify(token := issuer.token("ana", "staff"))
        fetches, later = issuer.key_fetches, time.time() + 3601
        await issuers.verify(issuer.token("ben", "staff"))
        monkeypatch.delattr(UnverifiedToken, "verify")
        assert await verdict(issuers, token) == "ACCEPTED"
        monkeypatch.setattr(time, "time", lambda: later)
        assert await verdict(issuers, token) == "EXPIRED_CREDENTIAL"
        assert issuer.key_fetches == fetches


async def test_forged_tokens_share_fetches_and_hold_up_no_good_one(issuer, monkeypatch):
    monkeypatch.setattr(module, "MIN_FETCH_SECONDS", 3600)
    monkeypatch.setattr(module, "MAX_WAITING_REQUESTS", 40)
    async with trusting(issuer, keys_url=f"{issuer.url}/keys") as issuers:
        [keys] = issuers._keys.values()
        await until(lambda: keys.keys)
        forged = [issuer.token("eve", "staff", key=Key()) for _ in range(50)]
        attempts = [asyncio.create_task(verdict(issuers, token)) for token in forged]
        assert await asyncio.gather(*attempts[40:]) == ["ISSUER_UNAVAILABLE"] * 10
        assert await verdict(issuers, issuer.token("ana", "staff")) == "ACCEPTED"
        assert issuer.key_fetches == 1
        issuers.configure([])
        assert set(await asyncio.gather(*attempts[:40])) == {"WRONG_ISSUER"}


@pytest.mark.parametrize(
    ("path", "answer", "cause"),
    [
        ("/keys", (503, b"busy"), "answered 503"),
        ("/keys", (302, "/elsewhere"), "answered 302"),
        ("/keys", (200, b"<html>"), "did not answer with a JSON object"),
        ("/keys", (200, {"keys": None}), "is not a JSON Web Key Set"),
        ("/keys", (200, b" " * 2**21), "more than 1 MiB"),
        (DISCOVERY, (200, {"issuer": "https://other"}), "says that the issuer is 'https://other'"),
        (DISCOVERY, None, "no usable jwks_uri"),
    ],
    ids=["503", "redirect", "html", "no keys", "large", "other issuer", "insecure"],
)
async def test_the_last_keys_outlast_an_outage_and_a_reload(issuer, path, answer, cause):
    async with trusting(issuer) as issuers:
        await issuers.verify(issuer.token("ana", "staff"))
        issuer.answers[path] = answer or (200, issuer.discovery() | {"jwks_uri": "file:///keys"})
        issuer.keys.append(Key())
        assert await verdict(issuers, new := issuer.token("ana", "staff")) == "ISSUER_UNAVAILABLE"
        assert cause in dict(issuers.problems())[issuer.url]
        issuers.configure(settings(issuer, name_claim="email"))
        assert await verdict(issuers, issuer.token("bo", "staff", key=issuer.keys[0])) == "ACCEPTED"
        issuer.answers.clear()
        assert await verdict(issuers, new) == "ACCEPTED"
        assert issuers.problems() == [(issuer.url, "")]


async def test_a_reload_applies_to_a_token_that_is_already_known(issuer):
    async with trusting(issuer) as issuers:
        assert await verdict(issuers, token := issuer.token("ana", "staff")) == "ACCEPTED"
        issuers.configure(settings(issuer, audience="other"))
        assert await verdict(issuers, token) == "WRONG_AUDIENCE"


@pytest.mark.usefixtures("issuer")
async def test_a_cluster_with_its_own_authority_that_wants_a_token(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    files = {"ca": tmp_path / "ca.crt", "token_file": tmp_path / "token"}
    files["ca"].write_bytes(b"\xef\xbb\xbf" + authority.cert_pem.bytes().replace(b"\n", b"\r\n"))
    files["token_file"].write_text("stale\r\n", "utf-8-sig")
    with issuing(tls) as cluster:
        cluster.required_token, token = "renewed", cluster.token("bot", "staff")
        async with trusting(cluster, token_file=files["token_file"]) as issuers:
            assert await verdict(issuers, token) == "ISSUER_UNAVAILABLE"
            assert "CERTIFICATE_VERIFY_FAILED" in issuers.problems()[0][1]
            issuers.configure(settings(cluster, **files))
            assert await verdict(issuers, token) == "ISSUER_UNAVAILABLE"
            assert "answered 401" in issuers.problems()[0][1]
            files["token_file"].write_text("renewed\r\n", "utf-8-sig")
            assert await verdict(issuers, token) == "ACCEPTED"
