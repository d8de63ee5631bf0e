"""Who is asking, and which tools are theirs."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from toolcell.v1 import access_pb2, record_pb2
from toolcell_runtime.core.people import is_signed_in, person

WORKSPACE_FILE_TOOLS = frozenset(
    ("workspace_put", "workspace_get", "workspace_list", "workspace_remove")
)
"""No role names these. They take the right to call the tool that their workspace was opened for."""
SCRIPT_TOOL = "run_script"


def runs_any_code(tool: str) -> bool:
    return tool in ("run_shell", SCRIPT_TOOL) or tool.startswith("run_python")


def reviewed_tools(granted: Iterable[str]) -> frozenset[str]:
    """The tools that a calling role's patterns can match.

    A tool with a grant is served only if it is built in, accepted or marked `pin = false`.
    `calculate` needs no grant, since it runs no code and reaches nothing.
    """
    return frozenset({*granted, "calculate"})


class ToolSet:
    """Tool names, and patterns in which `*` stands for any text.

    If `patterns_limited_to` is given, the patterns match no tool outside it. With
    `code_by_name_only`, they match no tool that runs arbitrary code.
    """

    def __init__(
        self,
        patterns: Iterable[str],
        *,
        code_by_name_only: bool = False,
        patterns_limited_to: frozenset[str] | None = None,
    ) -> None:
        self._patterns_limited_to = patterns_limited_to
        self._names = frozenset(patterns)
        wildcards = [fnmatch.translate(name) for name in self._names if "*" in name]
        self._wildcard = re.compile("|".join(wildcards)) if wildcards else None
        self._code_by_name_only = code_by_name_only

    def __contains__(self, tool: str) -> bool:
        reached = self._patterns_limited_to is None or tool in self._patterns_limited_to
        return self.matches(tool) if reached else tool in self._names

    def matches(self, tool: str) -> bool:
        """Whether the tool would be in the set if the patterns reached it."""
        if tool in self._names:
            return True
        if self._wildcard is None or (self._code_by_name_only and runs_any_code(tool)):
            return False
        return self._wildcard.match(tool) is not None


class Origin(NamedTuple):
    """The request that a caller came with, as far as tracing needs it."""

    method: str = ""
    trace: Mapping[str, str] = MappingProxyType({})
    """Its W3C trace context headers."""
    protocol: str = "grpc"


class Account(NamedTuple):
    """Whose use something is counted as."""

    caller: str
    person: str
    role: str
    """The caller's."""


@dataclass(frozen=True, slots=True)
class Caller:
    """An authenticated caller, with the rights and tools that its roles give it."""

    name: str
    end_user: str = ""
    """As the caller spelt it. Compare `person` instead."""
    service: str = ""
    """The caller whose connection this is, when it acts for `name`."""
    rights: frozenset[access_pb2.Right.ValueType] = frozenset()
    role: str = ""
    toolsets: tuple[ToolSet, ...] = ()
    """One for each role in play (the caller's, the service's, the end user's). All must agree."""
    token_ids: tuple[str, ...] = ()
    """The tokens that it came with. Its calls end when any of them is revoked."""
    lacks_end_user: bool = False
    """It names no end user, and so has only what [end_users] gives one that it does not list."""
    host_user: str = ""
    """For the local operator: the account on the host that is using its token."""
    in_script: bool = False
    """Whether a script of the caller's is making the call."""
    identity: record_pb2.Identity | None = field(default=None, compare=False)
    """What its OIDC token proved, if it came with one."""
    service_identity: record_pb2.Identity | None = field(default=None, compare=False)
    """The same, for `service`."""
    other_names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The names that its OIDC token gives it. It cannot approve a call made for any of them."""
    table: object = field(default=None, compare=False, repr=False)
    """The CallerTable that gave these rights. They must be looked up again if it is replaced."""
    origin: Origin = field(default=Origin(), compare=False, repr=False)

    @property
    def person(self) -> str:
        """The end user, in the form that every spelling of the name shares."""
        return person(self.end_user)

    @property
    def account(self) -> Account:
        return Account(self.name, self.person, self.role)

    @property
    def is_signed_in_person(self) -> bool:
        """Whether a token proves who the end user is. A workload can name anyone."""
        return is_signed_in(self.name) and not (self.identity and self.identity.workload)

    @property
    def actor(self) -> str:
        """Who acted, as the ledger names them: "maria", "operator (ana)" or "Wen (oidc:…)"."""
        if self.end_user and self.is_signed_in_person:
            return f"{self.end_user} ({self.name})"
        return f"{self.name} ({self.host_user})" if self.host_user else self.name

    @property
    def end_user_hint(self) -> str:
        """What to add when it is refused a tool. It does not tell whether the tool exists."""
        if not self.lacks_end_user:
            return ""
        where = f"[roles.{self.role}]" if self.role else f"a role for [callers.{self.name}]"
        return (
            " This call names no end user, so it has only the tools of an unlisted one. Name one, "
            f"or have an operator add `end_user_required = false` to {where}."
        )

    def as_intent(self, **others: Any) -> record_pb2.Intent:
        """An intent that names this caller, from which `Policy.caller_of` finds it again."""
        return record_pb2.Intent(
            caller=self.name,
            end_user=self.end_user,
            acting_service=self.service,
            token_ids=self.token_ids,
            identity=self.identity,
            acting_identity=self.service_identity,
            **others,
        )

    def may_call(self, tool: str) -> bool:
        covered = tool in WORKSPACE_FILE_TOOLS or self._covers(tool)
        return access_pb2.RIGHT_CALL in self.rights and covered

    def may_call_once_accepted(self, tool: str) -> bool:
        matched = all(toolset.matches(tool) for toolset in self.toolsets)
        return access_pb2.RIGHT_CALL in self.rights and matched

    def may_approve(self, tool: str) -> bool:
        return access_pb2.RIGHT_APPROVE in self.rights and self._covers(tool)

    def _covers(self, tool: str) -> bool:
        return all(tool in toolset for toolset in self.toolsets)
