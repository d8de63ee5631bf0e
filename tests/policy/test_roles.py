import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell.v1 import access_pb2
from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.policy.callers import CallerTable
from toolcell_runtime.policy.config import Role
from toolcell_runtime.policy.rates import RateLimiter

TOOLS = ["calculate", "search_a", "search_b", "run_python", "run_python_data", "run_shell"]


def caller_table(end_users=None, **roles):
    """One caller for each role, of the same name."""
    callers = {name: {"role": name} for name in roles}
    grants = {tool: {"pin": False} for tool in TOOLS}
    config = CatalogConfig(roles=roles, callers=callers, end_users=end_users or {}, grants=grants)
    return CallerTable(config, config.grants)


def callable_by(caller):
    return {tool for tool in TOOLS if caller.may_call(tool)}


@pytest.mark.parametrize("pattern", ["*", "run_*", "run_python*", "*shell"])
def test_no_wildcard_gives_a_tool_that_runs_any_code(pattern):
    callers = caller_table(wild={"tools": [pattern]}, named={"tools": [pattern, "run_python"]})
    assert not any(tool.startswith("run_") for tool in callable_by(callers.caller("wild")))
    assert callable_by(callers.caller("named")) - callable_by(callers.caller("wild")) == {
        "run_python"
    }


def test_the_local_agent_has_every_tool_unless_it_is_given_a_role():
    assert callable_by(caller_table().caller("local")) == set(TOOLS)
    narrowed = caller_table(local={"tools": ["search_*"]})
    assert callable_by(narrowed.caller("local")) == {"search_a", "search_b"}


def test_an_approver_calls_nothing_and_approves_the_roles_tools():
    callers = caller_table(
        any={"rights": ["approve"]}, few={"rights": ["approve"], "tools": ["calc*"]}
    )
    assert callable_by(callers.caller("any")) == set()
    assert [callers.caller(name).may_approve("run_shell") for name in ("any", "few")] == [
        True,
        False,
    ]


def test_an_end_user_has_their_own_role_in_any_case_else_the_default_else_nothing():
    roles = {"all": {"tools": ["*"]}, "one": {"tools": ["calculate"]}}
    listed = caller_table({"Ana": "one"}, **roles)
    assert callable_by(listed.caller("all", end_user="aNA")) == {"calculate"}
    assert callable_by(listed.caller("all", end_user="bo")) == set()
    assert callable_by(caller_table({"*": "one"}, **roles).caller("all", end_user="bo")) == {
        "calculate"
    }
    assert len(callable_by(caller_table(**roles).caller("all", end_user="bo"))) == 3


def test_a_call_that_names_no_end_user_is_an_unlisted_ones_unless_the_role_opts_out():
    roles = {
        "all": {"tools": ["*"]},
        "batch": {"tools": ["*"], "end_user_required": False},
        "one": {"tools": ["calculate"]},
        "reviewer": {"rights": ["approve"]},
    }
    callers = caller_table({"*": "one"}, **roles)
    for name in ("all", "local"):
        assert callable_by(callers.caller(name)) == {"calculate"}
    assert callable_by(callers.caller("all", service="batch")) == {"calculate"}
    assert callable_by(caller_table({"ana": "one"}, **roles).caller("all")) == set()
    assert len(callable_by(callers.caller("batch"))) == 3
    assert len(callable_by(callers.caller("batch", service="all"))) == 3
    assert callable_by(callers.caller("batch", end_user="bo")) == {"calculate"}
    assert callers.caller("reviewer").may_approve("search_a")


def _with_every_tool_if_needed(role):
    return role | {"tools": [*role["tools"], "*"]} if "audit" in role["rights"] else role


roles = st.fixed_dictionaries(
    {
        "tools": st.lists(st.sampled_from([*TOOLS, "*", "search_*"]), max_size=4),
        "rights": st.sampled_from(
            [["call"], ["call", "audit"], ["approve"], ["approve", "audit", "operate"]]
        ),
    }
).map(_with_every_tool_if_needed)


@given(roles, roles, roles)
def test_acting_for_someone_gives_only_what_all_of_them_have(named, service, user):
    callers = caller_table({"ana": "user"}, named=named, service=service, user=user)
    acting = callers.caller("named", service="service", end_user="ana")
    if "call" not in service["rights"]:
        assert acting is None
        return
    without_end_users = caller_table(named=named, service=service, user=user)
    alone = [without_end_users.caller(name) for name in ("named", "service", "user")]
    assert callable_by(acting) == set.intersection(*map(callable_by, alone))
    assert acting.rights == alone[0].rights & alone[1].rights
    assert access_pb2.RIGHT_APPROVE not in acting.rights


def test_a_caller_past_its_rate_is_told_when_to_retry_and_costs_its_service_nothing():
    rates = RateLimiter()
    slow, service = (Role(tools=[], calls_per_second=2, burst=burst) for burst in (1, 2))
    rates.spend({"service": service, "a": slow}, now=0)
    with pytest.raises(RequestError) as refused:
        rates.spend({"service": service, "a": slow}, now=0.25)
    assert refused.value.retry_after == 0.25
    rates.spend({"service": service, "b": slow}, now=0.25)
    with pytest.raises(RequestError, match="service may make"):
        rates.spend({"service": service, "c": slow}, now=0.25)
    rates.spend({"service": service, "a": slow}, now=0.5)
