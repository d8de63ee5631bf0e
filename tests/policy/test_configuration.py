import re
import tomllib
from pathlib import Path

import pytest
from pydantic import ValidationError

from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.catalog.grants import unmatched
from toolcell_runtime.core.errors import SetupError

TLS = 'certificate = "c.pem"\nkey = "k.pem"\n'
AGENT = '[roles.r]\ntools = ["*"]\n'
RULE = '[[rules]]\neffect = "deny"\nname = '
ALLOW = '[[rules]]\nname = "a"\neffect = "allow"\n'


def load(text):
    return CatalogConfig.model_validate(tomllib.loads(text), context={"folder": Path("/etc/site")})


@pytest.mark.parametrize(
    ("template", "bad", "good", "cause"),
    [
        ('[server]\nlisten = "{}"', "0.0.0.0:7443", "127.0.0.1:7443", "in the clear"),
        ('[server]\nlisten = "{}"', "[::]:7443", "[::1]:7443", "in the clear"),
        ('[server]\nlisten = "{}"', "localhost.example.com:1", "localhost:1", "in the clear"),
        ('[server]\nlisten = "0.0.0.0:7443"\n{}', "", TLS, "in the clear"),
        ('[server]\nlisten = "{}"\n' + TLS, "unix:7443", "example.com:7443", "host and a port"),
        ('[server]\nlisten = "{}"', "7443", "localhost:7443", "host and a port"),
        ("[server]\n{}", 'certificate = "c.pem"', TLS, "go together"),
        ('[server]\nclient_ca = "ca.pem"\n{}', "", TLS, "server's own"),
        (AGENT + 'rights = ["call", "{}"]', "approve", "audit", "could then approve"),
        (AGENT + 'rights = ["call", "{}"]', "operate", "audit", "could then approve"),
        ('[roles.r]\nrights = ["{}"]', "call", "approve", "which tools"),
        (AGENT + '[callers.a]\nrole = "{}"', "typo", "r", "no [roles.typo]"),
        (AGENT + '[end_users]\nana = "{}"', "typo", "r", "no [roles.typo]"),
        (AGENT + '[end_users]\nana = "r"\n{} = "r"', "Ana", "bo", "two end users"),
        (AGENT + '[callers.{}]\nrole = "r"', "operator", "ops", "local operator"),
        ('[roles.r]\nrights = ["approve"]\n[callers.{}]\nrole = "r"', "local", "a", "only the"),
        (
            AGENT + '[callers.a]\nrole = "r"\ncertificate_name = "a"\n[server]\n' + TLS + "{}",
            "",
            'client_ca = "ca.pem"',
            "needs `client_ca`",
        ),
        (AGENT + '[end_users]\n"{}" = "r"', "*@example.com", "*", "not read as a pattern"),
        (AGENT + '[end_users]\n"{}" = "r"', "ana ", "ana", "nobody's name"),
        (AGENT + '[end_users]\n"{}" = "r"', "", "a", "nobody's name"),
        (AGENT + '[end_users]\n"é" = "r"\n"{}" = "r"', "E\u0301", "e", "two end users"),
        (AGENT + '{}\n[end_users]\nana = "r"', "burst = 1", "", "applies only to callers"),
        (AGENT + '[callers.{}]\nrole = "r"', "Local", "local", "not the built-in caller"),
        ("[roles.local]\ntools = []\n{}", "", '[callers.local]\nrole = "local"', "every tool"),
        (ALLOW + "{}\n" + RULE + '"b"', "", 'when = "args.a"', "b is never reached"),
        (ALLOW + 'tools = ["{}"]\n' + RULE + '"b"\ntools = ["ab*"]', "a*", "ab", "never reached"),
        (RULE + '"a"\n' + RULE + '"{}"', "a", "b", "two rules"),
        ("[grants.t]\npin = {}", "true", "false", "toolcell accept"),
        ('[grants.t]\nenvironment.{} = "x"', "https_proxy", "REGION", "for Toolcell to set"),
        ('[grants.t]\nfolders."{}" = "x"', "../etc", "etc", "pattern"),
        ("[grants.t]\n{} = true", "require_approval", "requires_approval", "not permitted"),
    ],
)
def test_an_unsafe_setting_is_refused_and_its_safe_twin_is_taken(template, bad, good, cause):
    load(template.format(good))
    with pytest.raises(ValidationError, match=re.escape(cause)):
        load(template.format(bad))


def test_a_granted_folder_is_taken_from_beside_the_file():
    grant = load('[grants.t]\nfolders = {a = "data", b = "/srv/b", c = "claim:c"}').grants["t"]
    assert grant.folders == {"a": "/etc/site/data", "b": "/srv/b", "c": "claim:c"}


def test_a_misspelt_tool_in_a_grant_is_reported():
    config = load("[grants.refnd]\n[grants.refund]\n")
    assert unmatched(config, {"refund"}) == {
        "refnd": "[grants.refnd] names the tool refnd, and there is none.",
    }


@pytest.mark.parametrize("name", ["SendEmail", "send-email", "SEND_EMAIL"])
def test_a_grant_for_another_spelling_of_a_tool_is_refused(name):
    with pytest.raises(SetupError, match="Write send_email"):
        unmatched(load(f"[grants.{name}]"), {"send_email"})
    assert not unmatched(load("[grants.send_email]"), {"send_email"})


@pytest.mark.parametrize("page", ["policy.md", "approvals.md"])
def test_the_documented_settings_load(page):
    text = (Path(__file__).parents[2] / "docs/guides" / page).read_text()
    examples = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        assert load(example).model_fields_set
