"""Signing in through other people's issuers: oidc-provider-mock and Gitea."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.actions import refusal, tool_names
from tests.gitea import answers, running_gitea
from tests.harness import eventually, free_port, serving
from tests.identity.company import Browser, console, record, waiting, who
from tests.installs import python_environment

pytestmark = pytest.mark.integration

CONFIG = """
sandbox.warm = 1
roles.agent.tools = ["calculate"]
roles.approver.rights = ["approve"]
rules = [{{ name = "review", effect = "require_approval" }}]

[[oidc]]
issuer = "{issuer}"
audience = "{app}"
name_claim = "email"
roles."{staff}" = "agent"

[[oidc]]
issuer = "{issuer}"
audience = "{console}"
name_claim = "email"
roles."{staff}" = "approver"
"""
PASSWORD = "Made-up-for-the-test-1"


@contextmanager
def mock_provider(python, port):
    command = [python.with_name("oidc-provider-mock"), "--port", str(port)]
    for name, group in [("ben", "staff"), ("omar", "staff"), ("eve", "sales")]:
        claims = {"sub": name, "email": f"{name}@example.com", "groups": [group]}
        command += ["--user-claims", json.dumps(claims)]
    with subprocess.Popen(command) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            eventually(lambda: answers(f"{url}/.well-known/openid-configuration"))
            yield url
        finally:
            server.kill()


def mock_token(url, name, client_id="app"):
    asked = {"client_id": client_id, "redirect_uri": url, "response_type": "code"}
    with httpx2.Client(base_url=url, trust_env=False) as http:
        query = asked | {"scope": "openid email"}
        back = http.post("/oauth2/authorize", params=query, data={"sub": name})
        form = dict(parse_qsl(urlsplit(back.headers["location"]).query))
        form |= {"grant_type": "authorization_code", "redirect_uri": url}
        return http.post("/oauth2/token", data=form, auth=(client_id, "any")).json()["id_token"]


def test_oidc_provider_mock(tmp_path):
    packages = "oidc-provider-mock==0.3.4", "authlib==1.6.12"
    python, port = python_environment(tmp_path / "mock", *packages), free_port()
    issuer = f"http://127.0.0.1:{port}"
    config = CONFIG.format(issuer=issuer, app="app", console="console", staff="staff")
    with serving(tmp_path / "site", config) as rt:  # It starts while its issuer is down.
        with mock_provider(python, port), console(rt, issuer, secret="any") as url:
            ben = rt.client(token=mock_token(issuer, "ben"))
            assert refusal(rt.client(token=mock_token(issuer, "eve")).list_tools) == "NO_ROLE"
            elsewhere = rt.client(token=mock_token(issuer, "ben", "wiki"))
            assert refusal(elsewhere.list_tools) == "WRONG_AUDIENCE"
            call_id = waiting(ben)
            for name, status in [("ben", 403), ("omar", 200)]:
                with Browser(url) as browser:
                    page = browser.post(browser.get(url).url, data={"sub": name})
                    assert browser.submit(page, call_id, decision="approved").status_code == status
        assert ben.wait_call(call_id).outcome == "OK"
        assert record(rt, call_id).approval.approver.startswith("omar@example.com (oidc:")

        caller = who(ben).caller
        with mock_provider(python, port):  # It makes a new key each time that it starts.
            assert who(rt.client(token=mock_token(issuer, "ben"))).caller == caller
            assert refusal(ben.list_tools) == "BAD_CREDENTIAL"


def set_up_gitea(url, token, app_uri, console_uri):
    """Makes ben and omar members of the team acme:staff. Returns two OAuth clients."""
    headers = {"authorization": f"token {token}"}
    with httpx2.Client(base_url=f"{url}/api/v1", headers=headers, trust_env=False) as api:

        def post(path, **fields):
            return api.post(path, json=fields, timeout=60).raise_for_status().json()

        post("/orgs", username="acme")
        team = post("/orgs/acme/teams", name="staff", permission="read", units=["repo.code"])
        for name in ("ben", "omar"):
            account = {"username": name, "email": f"{name}@example.com", "password": PASSWORD}
            post("/admin/users", **account, must_change_password=False)
            api.put(f"/teams/{team['id']}/members/{name}").raise_for_status()
        path = "/user/applications/oauth2"
        return [
            post(path, name=name, redirect_uris=[uri], confidential_client=True)
            for name, uri in [("app", app_uri), ("console", console_uri)]
        ]


def gitea_page(chromium, url, name):
    """A new browser that has followed `url` through Gitea's sign-in and consent."""
    page = chromium.new_page()
    page.set_default_timeout(60_000)
    page.goto(url)
    page.fill("#user_name", name)
    page.fill("#password", PASSWORD)
    page.get_by_role("button", name="Sign In", exact=True).click()
    page.get_by_role("button", name="Authorize Application").click()
    return page


def test_gitea(tmp_path):
    expect.set_options(timeout=60_000)
    with running_gitea() as (url, admin_token), sync_playwright() as playwright:
        port, app_uri = free_port(), f"{url}/api/v1/version"
        app, web = set_up_gitea(url, admin_token, app_uri, f"http://127.0.0.1:{port}/callback")
        found = httpx2.get(f"{url}/.well-known/openid-configuration", trust_env=False).json()
        issuer, ids = found["issuer"], {"app": app["client_id"], "console": web["client_id"]}
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        asked = {"client_id": ids["app"], "redirect_uri": app_uri, "response_type": "code"}
        asked |= {"scope": "openid email groups", "state": "any"}
        page = gitea_page(
            chromium, str(httpx2.URL(found["authorization_endpoint"], params=asked)), "ben"
        )
        page.wait_for_url(f"{app_uri}?*")
        form = asked | dict(parse_qsl(urlsplit(page.url).query))
        form |= {"grant_type": "authorization_code", "client_secret": app["client_secret"]}
        tokens = httpx2.post(found["token_endpoint"], data=form, trust_env=False).json()

        client = {"client_id": ids["console"], "secret": web["client_secret"]}
        with (
            serving(tmp_path, CONFIG.format(issuer=issuer, staff="acme:staff", **ids)) as rt,
            console(rt, issuer, "--port", str(port), **client) as console_url,
        ):
            ben = rt.client(token=tokens["id_token"])
            assert tool_names(ben) == {"calculate"}
            # Gitea signs its access tokens with the same key, but they are for its own API.
            assert refusal(rt.client(token=tokens["access_token"]).list_tools) == "WRONG_ISSUER"
            call_id = waiting(ben)
            for name, told in [("ben", "someone else must"), ("omar", "The call was approved")]:
                page = gitea_page(chromium, console_url, name)
                page.get_by_role("button", name="Approve").click()
                expect(page.locator("main")).to_contain_text(told)
            assert ben.wait_call(call_id).outcome == "OK"
            assert record(rt, call_id).approval.approver.startswith("omar@example.com (oidc:")
        chromium.close()
