"""The callers that one configuration names, and what each may do for whom."""

from collections.abc import Iterable
from dataclasses import replace

from toolcell.v1 import access_pb2
from toolcell.v1.record_pb2 import Identity
from toolcell_runtime.core.caller import Caller, ToolSet, reviewed_tools
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.people import person
from toolcell_runtime.policy.config import LOCAL_AGENT, LOCAL_OPERATOR, PolicyConfig, Role

MAX_END_USER_BYTES = 256

_RIGHTS = {
    "call": access_pb2.RIGHT_CALL,
    "approve": access_pb2.RIGHT_APPROVE,
    "audit": access_pb2.RIGHT_AUDIT,
    "operate": access_pb2.RIGHT_OPERATE,
}
_NO_TOOLS = ToolSet(())


def check_end_user(end_user: str) -> str:
    if (
        not end_user.isprintable()
        or end_user != end_user.strip()
        or len(end_user.encode()) > MAX_END_USER_BYTES
    ):
        raise malformed(
            f"An end user is printable UTF-8 of at most {MAX_END_USER_BYTES} bytes, with no "
            "space at either end."
        )
    return end_user


def _toolset(role: Role, reviewed: frozenset[str]) -> ToolSet:
    patterns = ("*",) if role.tools is None else role.tools
    if "call" in role.rights:
        return ToolSet(patterns, code_by_name_only=True, patterns_limited_to=reviewed)
    return ToolSet(patterns)


class CallerTable:
    """The rights and tools of one configuration's callers and OIDC groups. It never changes."""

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
        self._roles = config.roles
        self._by_role = {
            name: Caller(
                "",
                rights=frozenset(_RIGHTS[right] for right in role.rights),
                role=name,
                toolsets=(toolsets[name],),
                table=self,
            )
            for name, role in config.roles.items()
        }
        for name, entry in config.callers.items():
            self._callers[name] = replace(self._by_role[entry.role], name=name)
        self._groups = {
            (each.issuer, audience): each.roles
            for each in config.oidc
            for audience in each.audiences
        }
        self._end_users = {
            person(name): toolsets[role] if "call" in config.roles[role].rights else _NO_TOOLS
            for name, role in config.end_users.items()
        }
        self.by_certificate_name = {
            entry.certificate_name.encode(): name
            for name, entry in config.callers.items()
            if entry.certificate_name
        }

    def __contains__(self, name: str) -> bool:
        return name in self._callers

    def caller(
        self,
        name: str,
        *,
        service: str = "",
        end_user: str = "",
        token_ids: tuple[str, ...] = (),
        identity: Identity | None = None,
        service_identity: Identity | None = None,
    ) -> Caller | None:
        """Each of `service` and `end_user` can only take away from what `name` may do."""
        if not (caller := self._find(name, identity)):
            return None
        if token_ids:
            caller = replace(caller, token_ids=token_ids)
        if service:
            acting = self._find(service, service_identity)
            if acting is None or access_pb2.RIGHT_CALL not in acting.rights:
                return None
            caller = replace(
                caller,
                service=service,
                service_identity=service_identity,
                rights=caller.rights & acting.rights,
                toolsets=caller.toolsets + acting.toolsets,
            )
        if end_user:
            caller = replace(caller, end_user=end_user)
        if identity and access_pb2.RIGHT_CALL not in caller.rights:
            return caller  # [end_users] limits what is called for a person, not what they approve.
        if self._end_users and (end_user or self._requires_end_user(caller)):
            tools = self._end_users.get(caller.person, self._end_users.get("*", _NO_TOOLS))
            toolsets = (*caller.toolsets, tools)
            caller = replace(caller, toolsets=toolsets, lacks_end_user=not end_user)
        return caller

    def roles_of(self, caller: Caller) -> dict[str, Role]:
        """By name, the present roles of the caller and of the service that acts for it."""
        parties = (caller.name, caller.identity), (caller.service, caller.service_identity)
        return {
            name: role
            for name, identity in parties
            if (role := self._roles.get(self._role_name(name, identity)))
        }

    def _find(self, name: str, identity: Identity | None) -> Caller | None:
        if identity is None:
            return self._callers.get(name)
        role = self._role_name(name, identity)
        return replace(self._by_role[role], name=name, identity=identity) if role else None

    def _role_name(self, name: str, identity: Identity | None) -> str:
        if identity is None:
            return self._callers[name].role if name in self._callers else ""
        roles = self._groups.get((identity.issuer, identity.audience), {})
        groups = set(identity.groups)
        return next((role for group, role in roles.items() if group in groups), "")

    def _requires_end_user(self, caller: Caller) -> bool:
        role = self._roles.get(caller.role)
        return access_pb2.RIGHT_CALL in caller.rights and (not role or role.end_user_required)
