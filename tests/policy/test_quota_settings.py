"""Which quotas a configuration gives to whom."""

import tomllib
from pathlib import Path

import pytest

from toolcell_runtime.app.config import from_values
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.quotas import QuotaTable

PEOPLE = """
roles.apps.tools = ["calculate"]
roles.staff.tools = ["calculate"]
roles.guests.tools = ["calculate"]
callers.Chat.role = "apps"
callers.batch.role = "apps"
end_users = {"Zoë" = "staff", "*" = "guests"}
"""


def quotas(text, *caller, **fields):
    table = QuotaTable(from_values(tomllib.loads(PEOPLE + text), Path("toolcell.toml")))
    return {
        " ".join(subject): values
        for subject, quota in table.of(Caller(*caller, **fields).account).items()
        if (values := quota.model_dump(exclude_none=True, exclude={"each"}))
    }


def test_each_key_comes_from_the_own_entry_then_the_role_then_the_default():
    text = """
    quotas.callers."*" = {concurrent_calls = 1, workspaces = 1, stored_mib = 1}
    quotas.roles.apps.each = {concurrent_calls = 2, workspaces = 2}
    quotas.callers.batch.concurrent_calls = 3
    """
    expected = {"concurrent_calls": 3, "workspaces": 2, "stored_mib": 1}
    assert quotas(text, "batch") == {"caller batch": expected}
    assert quotas(text, "Chat") == {"caller Chat": expected | {"concurrent_calls": 2}}
    assert quotas(text, "local")["caller local"]["workspaces"] == 1


def test_a_role_is_shared_by_its_callers_its_end_users_and_those_who_sign_in():
    text = "quotas.roles.apps.workspaces = 1\nquotas.roles.guests.workspaces = 2"
    assert quotas(text, "batch", "zoë") == {"role apps": {"workspaces": 1}}
    assert list(quotas(text, "batch", "anyone")) == ["role apps", "role guests"]
    assert list(quotas(text, "oidc:1f", role="apps")) == ["role apps"]
    assert quotas(text, "local") == {}


@pytest.mark.parametrize("spelling", ["zoë", "ZOË", "Zoe\u0308"])
def test_names_match_in_any_letter_case(spelling):
    text = 'quotas.end_users."zOë".workspaces = 1\nquotas.callers.CHAT.workspaces = 2'
    found = quotas(text, "Chat", spelling)
    assert found == {"caller Chat": {"workspaces": 2}, "end_user zoë": {"workspaces": 1}}


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("callers.bacth.workspaces = 1", r"there is no \[callers.bacth\]"),
        ("roles.Apps.workspaces = 1", r"there is no \[roles.Apps\]"),
        ('end_users."*@example.com".workspaces = 1', "not read as a pattern"),
        ('end_users." bo".workspaces = 1', "nobody's name"),
        ("end_users = {bo = {}, BO = {}}", "two quotas are for the end user 'bo'"),
        ("callers = {chat = {}, Chat = {}}", "two quotas are for the caller 'chat'"),
        ("callers.batch.cpu_seconds = 1", "Did you mean cpu_seconds_per_day"),
        ("callers.batch.concurrent_calls = 0", "greater than or equal to 1"),
        ("callers.batch.workspaces = true", "write a number"),
    ],
)
def test_a_quota_that_would_hold_nobody_is_refused(line, fault):
    with pytest.raises(SetupError, match=fault):
        quotas(f"quotas.{line}", "batch")
