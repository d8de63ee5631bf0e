"""Says whose quotas a call counts toward, and what those quotas are."""

from functools import lru_cache
from typing import Literal, NamedTuple

from toolcell_runtime.core.caller import Account
from toolcell_runtime.core.people import person
from toolcell_runtime.policy.config import PolicyConfig
from toolcell_runtime.policy.quota_config import Quota

Scope = Literal["caller", "end_user", "role"]


class Subject(NamedTuple):
    """A caller, an end user or a role. An end user's name is in the form that `person` gives."""

    scope: Scope
    name: str


class QuotaTable:
    """The quotas of one configuration. It never changes.

    Each key of a caller's or an end user's quota comes from the first of these that sets it: their
    own entry, their role's `each`, and the entry "*".
    """

    def __init__(self, config: PolicyConfig) -> None:
        quotas = config.quotas
        self.store_mib = quotas.store_mib
        self._roles = quotas.roles
        self._callers = {name.casefold(): quota for name, quota in quotas.callers.items()}
        self._end_users = {person(name): quota for name, quota in quotas.end_users.items()}
        self._caller_roles = {name: entry.role for name, entry in config.callers.items()}
        self._end_user_roles = {person(name): role for name, role in config.end_users.items()}
        every = [*self._callers.values(), *self._end_users.values(), *self._roles.values()]
        every += [role.each for role in self._roles.values()]
        self.keys_in_use = {key for quota in every for key in _values(quota)}
        self.of = lru_cache(10_000)(self._of)
        """Everyone that an account's use counts toward, each with their quota."""

    def named(self) -> dict[Subject, Quota]:
        """The quotas of the roles, callers and end users that the configuration names."""
        found = {Subject("role", name): _overlaid(q) for name, q in self._roles.items()}
        for name in self._caller_roles:
            found[Subject("caller", name)] = self._caller(name, self._caller_roles[name])
        for name in (self._end_users.keys() | self._end_user_roles.keys()) - {"*"}:
            found[Subject("end_user", name)] = self._end_user(name)
        return {subject: quota for subject, quota in found.items() if _values(quota)}

    def _of(self, account: Account) -> dict[Subject, Quota]:
        # The configuration's role, so that a caller who is given another takes its use along.
        roles = [self._caller_roles.get(account.caller, account.role)]
        found = {Subject("caller", account.caller): self._caller(account.caller, roles[0])}
        if account.person:
            found[Subject("end_user", account.person)] = self._end_user(account.person)
            roles.append(self._role_of_end_user(account.person))
        for role in filter(None, roles):
            found[Subject("role", role)] = self._roles.get(role, _NONE)
        return found

    def _caller(self, name: str, role: str) -> Quota:
        return self._combined(self._callers, name.casefold(), role)

    def _end_user(self, name: str) -> Quota:
        return self._combined(self._end_users, name, self._role_of_end_user(name))

    def _role_of_end_user(self, name: str) -> str:
        return self._end_user_roles.get(name) or self._end_user_roles.get("*", "")

    def _combined(self, entries: dict[str, Quota], name: str, role: str) -> Quota:
        each = self._roles[role].each if role in self._roles else _NONE
        return _overlaid(entries.get("*", _NONE), each, entries.get(name, _NONE))


_NONE = Quota()


def _values(quota: Quota) -> dict[str, float]:
    return {key: value for key in Quota.model_fields if (value := getattr(quota, key)) is not None}


@lru_cache(1024)
def _overlaid(*quotas: Quota) -> Quota:
    return _NONE.model_copy(update={k: v for quota in quotas for k, v in _values(quota).items()})
