"""The variables that a rule's `when` can read, besides `args`. To add one, add a row to VARIABLES.

Compiling, evaluating and checking a rule all follow that table.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from toolcell.v1.record_pb2 import Identity
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.policy.config import LOCAL_AGENT, PolicyConfig

_NO_IDENTITY = Identity()


class RuleInput(NamedTuple):
    caller: Caller
    tool: str


class Variable(NamedTuple):
    name: str
    python_type: type
    """One of str, int, float, bool, list and dict."""
    value: Callable[[RuleInput], Any]
    choices: Callable[[PolicyConfig, str], Sequence[Any]] = lambda config, tool: ()
    """Every value that it can have, if those are known. A test for another is reported."""


def _callers(config: PolicyConfig, tool: str) -> list[str]:
    return sorted({LOCAL_AGENT, *config.callers, *(["oidc:…"] if config.oidc else [])})


def _services(config: PolicyConfig, tool: str) -> list[str]:
    return ["", *_callers(config, tool)]


def _roles(config: PolicyConfig, tool: str) -> list[str]:
    held = config.callers_roles
    # An end user's role is never caller.role. One that nobody holds may be given to a caller later.
    return ["", *sorted(held | (config.roles.keys() - config.end_users.values()))]


def _issuers(config: PolicyConfig, tool: str) -> list[str]:
    return ["", *sorted({each.issuer for each in config.oidc})]


def _identity(call: RuleInput) -> Identity:
    return call.caller.identity or _NO_IDENTITY


# `caller` is declared field by field, so that a misspelt field fails when the configuration loads.
VARIABLES = (
    Variable("caller.name", str, lambda call: call.caller.name, _callers),
    Variable("caller.role", str, lambda call: call.caller.role, _roles),
    Variable("caller.service", str, lambda call: call.caller.service, _services),
    Variable("caller.end_user", str, lambda call: call.caller.end_user),
    Variable("caller.issuer", str, lambda call: _identity(call).issuer, _issuers),
    Variable("caller.workload", str, lambda call: _identity(call).workload),
    Variable("caller.in_script", bool, lambda call: call.caller.in_script),
    Variable("tool.name", str, lambda call: call.tool, lambda config, tool: [tool]),
)
