"""Signing in to the console."""

import re
import shutil
import ssl
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
import trustme
from playwright.sync_api import expect, sync_playwright

from tests.identity.company import Browser, company, console, pod_token, record, waiting
from tests.postgres import postgres
from toolcell_runtime.store import keys


@pytest.fixture(scope="module")
def https(rt, issuer, tmp_path_factory):
    """The URL of a console that serves TLS, and a context that trusts it."""
    pem, authority = tmp_path_factory.mktemp("tls") / "console.pem", trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust := ssl.create_default_context())
    options = ["--listen", "127.0.0.1:0", "--certificate", pem, "--key", pem]
    issuer.client_secret = "hush"
    with console(rt, issuer.url, *options, secret="hush") as url:
        yield url, trust


@pytest.fixture
def browser(https, issuer):
    issuer.sign_in_as("omar", "security")
    with Browser(https[0], base_url=https[0], verify=https[1]) as client:
        yield client


def is_signed_in(browser):
    return browser.get("/approvals", follow_redirects=False).status_code == 200


def callback_url(browser):
    """Goes as far as the issuer's redirect back to the console."""
    to_issuer = browser.get("/approvals", follow_redirects=False).headers["location"]
    return browser.get(to_issuer, follow_redirects=False).headers["location"]


def test_sign_in_call_and_approve_as_another_person_in_a_browser(rt, issuer, https):
    caller = rt.client(token=issuer.token("ben", "staff"))
    call_id = waiting(caller)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = chromium.new_page(ignore_https_errors=True)
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)

        issuer.sign_in_as("ben", "staff")
        page.goto(f"{https[0]}/approvals/{call_id}")
        page.get_by_role("button", name="Approve").click()
        expect(page.locator("main")).to_contain_text("someone else must approve it")
        page.get_by_role("button", name="Sign out").click()

        issuer.sign_in_as("omar", "security")
        page.get_by_role("link", name="Sign in").click()
        expect(page.locator(".account")).to_contain_text("omar@example.com")
        expect(page.locator(f'[id="{call_id}"]')).to_contain_text("ben@example.com")
        page.locator(f'[id="{call_id}"]').get_by_role("button", name="Approve").click()
        expect(page.locator("main")).to_contain_text("The call was approved")
        chromium.close()
    assert caller.wait_call(call_id).outcome == "OK"
    assert record(rt, call_id).approval.approver.startswith("omar@example.com (oidc:")


def test_sign_in_call_and_approve_as_another_person_on_postgresql_replicas(issuer, tmp_path):
    keys.make_missing(tmp_path / "keys")
    with postgres() as server:
        store = f'store = {{ url = "{server.create_database()}", keys = "{tmp_path}/keys" }}'
        with (
            company(tmp_path / "a", issuer.url, store) as one,
            company(tmp_path / "b", issuer.url, store) as other,
            console(other, issuer.url, secret="hush") as url,
            Browser(url) as omar,
        ):
            token = issuer.token("ben", "staff")
            with one.client(token=token).workspace() as workspace:
                workspace.call("run_python", {"code": "x = 42"})
                forwarded = other.client(token=token).workspace(id=workspace.id)
                assert forwarded.call("run_python", {"code": "print(x)"}).stdout == b"42\n"
                namesake = other.client(token=issuer.token("ben", "staff", sub="another"))
                attempt = namesake.workspace(id=workspace.id).call("run_python", {"code": "x"})
                assert attempt.workspace_ended

            call_id = waiting(one.client(token=token))
            issuer.sign_in_as("omar", "security")
            page = omar.get(url)
            # Without HTTPS, no other port of this host is sent the session's cookie.
            [cookie] = omar.cookies.jar
            assert len(cookie.path) > 12 and page.url.path == f"{cookie.path}/approvals"
            assert omar.submit(page, call_id, decision="approved").status_code == 200
            assert one.client(token=token).wait_call(call_id).outcome == "OK"
            assert record(one, call_id).approval.approver.startswith("omar@example.com (oidc:")


def test_the_browser_gets_only_safe_cookies_and_the_page_that_it_asked_for(browser, issuer):
    page = browser.get("/approvals?page=")
    assert (page.status_code, page.url.raw_path) == (200, b"/approvals?page=")
    cookies = [each for step in page.history for each in step.headers.get_list("set-cookie")]
    assert len(cookies) == 3
    for cookie in cookies:
        assert cookie.startswith("__Host-")
        assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/"} <= set(cookie.split("; "))
    [session] = browser.cookies.jar
    assert "." not in session.value and "eyJ" not in page.text
    assert "max-age" in page.headers["strict-transport-security"]
    assert issuer.authorizations[-1]["scope"] == "openid email groups"


def test_a_form_sent_after_the_session_ended_reaches_the_issuer_without_a_redirect(browser, issuer):
    page = browser.get("/approvals", headers={"sec-fetch-site": "same-origin"})
    assert page.headers["refresh"].startswith(f"0;url={issuer.url}/authorize?")
    assert browser.get("/approvals", headers={"sec-fetch-dest": "image"}).status_code == 401
    assert browser.get(page.headers["refresh"].removeprefix("0;url=")).url.path == "/approvals"


def test_approvers_and_auditors_see_which_workload_asked(rt, browser, issuer):
    call_id = waiting(rt.client(token=pod_token(issuer)))
    issuer.sign_in_as("ben", "staff")
    for page in ("approvals", "calls"):
        assert "system:serviceaccount:shop:bot" in browser.get(f"/{page}/{call_id}").text


def test_signing_in_leads_to_no_other_site(browser):
    back = browser.get(f"{browser.origin}//elsewhere.invalid/", follow_redirects=False)
    for _ in range(2):
        back = browser.get(back.headers["location"], follow_redirects=False)
    assert back.headers["location"].startswith(f"{browser.origin}/")


def test_each_person_has_their_own_rights_and_a_stranger_has_none(browser, issuer, https):
    assert browser.get("/calls").status_code == 403
    issuer.sign_in_as("<b>ben</b>", "staff")
    with Browser(https[0], base_url=https[0], verify=https[1]) as auditor:
        assert not is_signed_in(auditor)
        page = auditor.get("/calls")
    assert page.status_code == 200 and "&lt;b&gt;ben" in page.text
    assert browser.get("/calls").status_code == 403


def test_only_the_browser_that_began_a_sign_in_can_finish_it_and_only_once(browser, https):
    first, second = callback_url(browser), callback_url(browser)
    with Browser(https[0], base_url=https[0], verify=https[1]) as victim:
        callback_url(victim)
        assert victim.get(first).status_code == 400 and not is_signed_in(victim)
    assert browser.get(first + "x").status_code == 400
    assert browser.get(first).status_code == browser.get(second).status_code == 200
    assert browser.get(first).status_code == 400


def test_a_code_from_another_attempt_fails_the_proof_key(browser):
    stolen = dict(parse_qsl(urlsplit(callback_url(browser)).query))["code"]
    page = browser.get(re.sub("code=[^&]*", f"code={stolen}", callback_url(browser)))
    assert "invalid_grant" in page.text and not is_signed_in(browser)


@pytest.mark.parametrize(
    ("group", "claims", "cause"),
    [
        ("security", {"nonce": "other"}, "from another sign-in"),
        ("security", {"nonce": None}, "from another sign-in"),
        ("security", {"aud": ["console", "wiki"], "azp": "wiki"}, "from another sign-in"),
        ("security", {"aud": "toolcell"}, "no ID token for this console"),
        ("sales", {}, "names no group that has a role"),
    ],
)
def test_a_wrong_id_token_starts_no_session(browser, issuer, group, claims, cause):
    issuer.sign_in_as("omar", group, **claims)
    assert cause in browser.get("/").text
    assert not is_signed_in(browser)


def test_another_site_cannot_approve_and_signing_out_ends_the_session(rt, browser, issuer):
    call_id = waiting(rt.client(token=issuer.token("ben", "staff")))
    page = browser.get(f"/approvals/{call_id}")
    for origin in ("https://elsewhere.invalid", "null"):
        assert browser.submit(page, call_id, origin, decision="approved").status_code == 403
        assert browser.submit(page, "sign-out", origin).status_code == 403
    copied = dict(browser.cookies)
    assert browser.submit(page, "sign-out").status_code == 200
    browser.cookies.update(copied)
    assert browser.submit(page, call_id, decision="approved").status_code == 401
    assert not record(rt, call_id).HasField("approval")


def test_a_session_follows_the_issuer_when_its_token_is_renewed(browser, issuer):
    soon = {"exp": int(time.time()) + 29}
    issuer.sign_in_as("omar", "security", **soon)
    assert browser.get("/calls").status_code == 403
    issuer.sign_in_as("someone-else", "staff", **soon)
    assert browser.get("/calls").status_code == 403

    browser.cookies.clear()
    issuer.sign_in_as("omar", "security", **soon)
    assert browser.get("/calls").status_code == 403
    issuer.sign_in_as("omar", "staff")
    assert browser.get("/calls").status_code == 200


def test_a_shared_address_needs_sign_in_and_tls(rt, issuer):
    assert "--issuer" in rt.cli("console", "--listen", "127.0.0.1:0").stderr
    options = ["--issuer", issuer.url, "--client-id", "console", "--listen", "0.0.0.0:0"]
    assert "in the clear" in rt.cli("console", *options).stderr
