"""[[oidc]] in the configuration, and the rights that it gives a recorded identity."""

import tomllib

import pytest
from pydantic import ValidationError

from toolcell.v1.record_pb2 import Identity, Intent
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.policy import Policy, PolicyConfig
from toolcell_runtime.policy.config import Role
from toolcell_runtime.policy.rates import RateLimiter

URL = "https://id.example.com"
ROLES = """
roles.agent.tools = ["calculate", "run_python"]
roles.sums.tools = ["calculate"]
roles.approver.rights = ["approve"]
"""
ISSUER = f"""
[[oidc]]
issuer = "{URL}"
audience = "toolcell"
roles = {{ security = "approver", staff = "agent", interns = "sums" }}
"""
NAMED = ISSUER + 'name_claim = "sub"'


def config(text):
    return PolicyConfig.model_validate(tomllib.loads(ROLES + text))


def rebuilt(text, *groups):
    identity = Identity(issuer=URL, audience="toolcell", groups=groups)
    return Policy.of(config(text)).caller_of(
        Intent(caller="oidc:1", end_user="ana", identity=identity)
    )


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (ISSUER.replace("https", "http"), "give an https:// URL"),
        (ISSUER.replace("id.", "me:pw@id."), "no space, quote, user name"),
        (ISSUER + 'keys_url = "http://id.example.com/keys"', "give an https:// URL"),
        (ISSUER.replace('"toolcell"', "[]"), "at least one `audience`"),
        (ISSUER.replace('"toolcell"', '""'), "at least 1 character"),
        (ISSUER.replace("interns", '"*"'), "not read as a pattern"),
        (ISSUER.replace('"sums"', '"sum"'), "oidc.0.roles.interns has the role 'sum'"),
        (ISSUER * 2, "two entries have the issuer and audience"),
        (ISSUER + ISSUER.replace("toolcell", "b") + 'name_claim = "email"', "same `name_claim`"),
        (ISSUER + ISSUER.replace("toolcell", "b"), "approve their own calls"),
        (NAMED + ISSUER.replace("id.", "other."), "approve their own calls"),
        (ISSUER + 'workloads = true\nname_claim = "email"', "names nobody"),
        ('callers."oidc:1".role = "agent"' + ISSUER, "should match pattern"),
    ],
)
def test_a_setting_that_is_unsafe_or_could_not_work_is_refused(text, fault):
    with pytest.raises(ValidationError, match=fault):
        config(text)
    assert config(NAMED + NAMED.replace("toolcell", "b"))


def test_the_first_listed_group_gives_the_role_and_no_role_both_calls_and_approves():
    assert rebuilt(ISSUER, "interns", "staff").role == "agent"
    both, staff = rebuilt(ISSUER, "staff", "security"), rebuilt(ISSUER, "staff")
    assert (both.may_approve("calculate"), both.may_call("calculate")) == (True, False)
    assert (staff.may_approve("calculate"), staff.may_call("calculate")) == (False, True)


@pytest.mark.parametrize(
    ("text", "tools"),
    [
        (ISSUER, ["calculate", "run_python"]),
        (ISSUER.replace('staff = "agent",', ""), ["calculate"]),
        (ISSUER.replace('"agent"', '"approver"'), []),
        (ISSUER.replace('"toolcell"', '"other"'), []),
        (ISSUER.replace("id.", "other."), []),
        ("", []),
        ('end_users.Ana = "sums"' + ISSUER, ["calculate"]),
    ],
)
def test_a_recorded_identity_has_what_the_present_configuration_gives_it(text, tools):
    caller = rebuilt(text, "staff", "interns")
    assert list(filter(caller.may_call, ["calculate", "run_python"])) == tools


def test_the_table_of_end_users_does_not_limit_an_approver():
    assert rebuilt('end_users."*" = "sums"' + ISSUER, "security").may_approve("run_python")


def test_rate_limits_forget_idle_callers_and_no_others():
    limiter, slow = RateLimiter(), Role(tools=(), calls_per_second=0.00001, burst=1)
    limiter.spend({"slow": slow}, 0)
    for second in range(5000):
        limiter.spend({f"oidc:{second}": Role(tools=())}, second)
    assert len(limiter._buckets) < 1100
    with pytest.raises(RequestError, match="slow may make"):
        limiter.spend({"slow": slow}, 5000)
