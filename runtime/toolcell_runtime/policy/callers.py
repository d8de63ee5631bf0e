"""The callers that one configuration names, and what each may do for whom."""

from collections.abc import Iterable
from dataclasses import replace

from toolcell.v1 import access_pb2
from toolcell_runtime.core.caller import Caller, ToolSet, reviewed_tools
from toolcell_runtime.core.people import person
from toolcell_runtime.policy.config import LOCAL_AGENT, LOCAL_OPERATOR, PolicyConfig, Role

_RIGHTS = {
    "call": access_pb2.RIGHT_CALL,
    "approve": access_pb2.RIGHT_APPROVE,
    "audit": access_pb2.RIGHT_AUDIT,
    "operate": access_pb2.RIGHT_OPERATE,
}
_NO_TOOLS = ToolSet(())


def _toolset(role: Role, reviewed: frozenset[str]) -> ToolSet:
    patterns = ("*",) if role.tools is None else role.tools
    if "call" in role.rights:
        return ToolSet(patterns, code_by_name_only=True, patterns_limited_to=reviewed)
    return ToolSet(patterns)


class CallerTable:
    """Each caller that one configuration names, with its rights and tools. It never changes."""

    def __init__(self, config: PolicyConfig, granted: Iterable[str] = ()) -> None:
        """`granted` names the tools that have a grant."""
        reviewed = reviewed_tools(granted)
        toolsets = {name: _toolset(role, reviewed) for name, role in config.roles.items()}
        calling = frozenset({access_pb2.RIGHT_CALL})
        self._callers = {
            LOCAL_AGENT: Caller(LOCAL_AGENT, rights=calling, table=self),
            LOCAL_OPERATOR: Caller(
                LOCAL_OPERATOR, rights=frozenset(_RIGHTS.values()) - calling, table=self
            ),
        }
        for name, entry in config.callers.items():
            self._callers[name] = Caller(
                name,
                rights=frozenset(_RIGHTS[right] for right in config.roles[entry.role].rights),
                role=entry.role,
                toolsets=(toolsets[entry.role],),
                table=self,
            )
        self._end_users = {
            person(name): toolsets[role] if "call" in config.roles[role].rights else _NO_TOOLS
            for name, role in config.end_users.items()
        }
        self.roles = {name: config.roles[entry.role] for name, entry in config.callers.items()}
        self.by_certificate_name = {
            entry.certificate_name.encode(): name
            for name, entry in config.callers.items()
            if entry.certificate_name
        }

    def __contains__(self, name: str) -> bool:
        return name in self._callers

    def caller(
        self, name: str, *, service: str = "", end_user: str = "", token_ids: tuple[str, ...] = ()
    ) -> Caller | None:
        """Each of `service` and `end_user` can only take away from what `name` may do."""
        if not (caller := self._callers.get(name)):
            return None
        if token_ids:
            caller = replace(caller, token_ids=token_ids)
        if service:
            acting = self._callers.get(service)
            if acting is None or access_pb2.RIGHT_CALL not in acting.rights:
                return None
            caller = replace(
                caller,
                service=service,
                rights=caller.rights & acting.rights,
                toolsets=caller.toolsets + acting.toolsets,
            )
        if end_user:
            caller = replace(caller, end_user=end_user)
        if self._end_users and (end_user or self._requires_end_user(caller)):
            tools = self._end_users.get(caller.person, self._end_users.get("*", _NO_TOOLS))
            toolsets = (*caller.toolsets, tools)
            caller = replace(caller, toolsets=toolsets, lacks_end_user=not end_user)
        return caller

    def _requires_end_user(self, caller: Caller) -> bool:
        role = self.roles.get(caller.name)
        return access_pb2.RIGHT_CALL in caller.rights and (not role or role.end_user_required)
