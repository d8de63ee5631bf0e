"""The parts of toolcell.toml that say who may call what."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from toolcell_runtime.core.addresses import check_secure_url, is_loopback, split_address
from toolcell_runtime.core.caller import ToolSet
from toolcell_runtime.core.people import is_signed_in, person
from toolcell_runtime.core.sections import ConfigPath, Name, Section, VariableName
from toolcell_runtime.policy.quota_config import QuotasConfig

LOCAL_AGENT = "local"
LOCAL_OPERATOR = "operator"

ToolPattern = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_*-]{1,64}$")]
CallerName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,127}$")]
SecureUrl = Annotated[str, AfterValidator(check_secure_url)]
Text = Annotated[str, StringConstraints(min_length=1, max_length=1000)]


class Server(Section):
    listen: str | None = None
    """The TCP address to serve gRPC on, as `HOST:PORT`. If unset, gRPC is served only on the
    private socket. A change needs a restart."""
    http: str | None = None
    """The TCP address to serve HTTP and JSON on, as `HOST:PORT`, with the same tokens and TLS
    settings as `listen`. If unset, HTTP is not served. A change needs a restart."""
    certificate: ConfigPath | None = None
    """A PEM file with the server's TLS certificate. Required unless the host is loopback."""
    key: ConfigPath | None = None
    """A PEM file with the certificate's private key."""
    client_ca: ConfigPath | None = None
    """Turns on mutual TLS: every TCP client must show a certificate signed by an authority in this
    PEM file."""

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("`certificate` and `key` go together")
        if self.client_ca and not self.certificate:
            raise ValueError("`client_ca` needs the server's own `certificate` and `key`")
        addresses = [split_address(each) for each in (self.listen, self.http) if each is not None]
        if len(addresses) > len(set(addresses)) and addresses[0][1]:
            raise ValueError("`listen` and `http` each need a port of their own")
        for host, _ in addresses:
            if not self.certificate and not is_loopback(host):
                raise ValueError(
                    f"{host} is not loopback, so tokens would cross the network in the clear. "
                    "Add `certificate` and `key`"
                )
        return self


class Role(Section):
    rights: frozenset[Literal["call", "approve", "audit", "operate"]] = frozenset({"call"})
    """What callers with this role may do."""
    tools: tuple[ToolPattern, ...] | None = None
    """The tools that the role's callers see and call, or approve. `*` matches any text. Required
    with the right `call`. Otherwise it defaults to all tools."""
    calls_per_second: float = Field(1000, gt=0, le=1_000_000)
    """The rate limit of each caller, on each replica. Only for a role with the right `call`."""
    burst: int | None = Field(None, ge=1, le=10_000_000)
    """How many calls a caller may make at once after a pause. If unset, two seconds' worth."""
    end_user_required: bool = True
    """Whether `[end_users]` also restricts calls that name no end user. Set it to `false` for a
    caller that acts for itself."""

    @model_validator(mode="after")
    def _limits_take_effect(self) -> Self:
        unlimited = sorted(self.rights & {"audit", "operate"})
        if unlimited and self.tools is not None and "*" not in self.tools:
            raise ValueError(
                f'the right "{unlimited[0]}" covers every tool, so `tools` would not limit it. '
                'Move that right to a role of its own, or write tools = ["*"]'
            )
        if "call" not in self.rights and self.model_fields_set & {"calls_per_second", "burst"}:
            raise ValueError(
                '`calls_per_second` and `burst` limit only the right "call", which this role does '
                "not have. Remove them"
            )
        return self

    @model_validator(mode="after")
    def _keeps_agents_from_approving(self) -> Self:
        if "call" not in self.rights:
            return self
        if self.rights & {"approve", "operate"}:
            raise ValueError(
                'a role with "call" cannot also have "approve", nor "operate", which makes '
                "approvers' tokens: an agent could then approve. Split it into two roles"
            )
        if self.tools is None:
            raise ValueError('say which tools it may call, such as tools = ["calculate"]')
        return self


class CallerEntry(Section):
    role: Name
    """The name of the caller's role."""
    certificate_name: str | None = Field(None, min_length=1)
    """Under mutual TLS, a client that sends no token is this caller if its certificate has this
    subject alternative name. If the certificate has none, its common name is compared."""


class KeySource(NamedTuple):
    """Where an issuer's keys are fetched from, and how."""

    issuer: str
    keys_url: str | None
    ca: Path | None
    token_file: Path | None


class IssuerConfig(Section):
    issuer: SecureUrl
    """The issuer's URL, exactly as its tokens give it in `iss`."""
    audience: Text | tuple[Text, ...]
    """What a token must have in `aud`: this value, or one of these."""
    roles: dict[Text, Name] = Field(min_length=1)
    """The role of each group, in order. The first group that a token has gives its role, and a
    token with none of them is refused."""
    groups_claim: Text = "groups"
    """The claim that holds the groups, as a list or as one text. A dotted path, such as
    `realm_access.roles`, reads a nested claim."""
    name_claim: Text = "sub"
    """The claim that gives the end user's name, such as `email`. A token without it is refused.
    Choose one that people cannot set for themselves."""
    workloads: bool = False
    """Whether the tokens are programs', and so name no end user. Such a caller may name one in each
    request, as a configured caller may."""
    keys_url: SecureUrl | None = None
    """The URL of the issuer's JSON Web Key Set. If unset, it is found by OIDC discovery."""
    ca: ConfigPath | None = None
    """A PEM file with the authorities that sign the issuer's TLS certificate. If unset, the
    system's are trusted."""
    token_file: ConfigPath | None = None
    """A file with a bearer token to send when fetching the keys, as Kubernetes requires."""

    @property
    def audiences(self) -> tuple[str, ...]:
        return (self.audience,) if isinstance(self.audience, str) else self.audience

    @property
    def key_source(self) -> KeySource:
        return KeySource(self.issuer, self.keys_url, self.ca, self.token_file)

    @model_validator(mode="after")
    def _can_take_effect(self) -> Self:
        if not self.audiences:
            raise ValueError("give at least one `audience`")
        if pattern := next((group for group in self.roles if "*" in group), None):
            raise ValueError(f"{pattern!r} in `roles` is not read as a pattern. List each group")
        if self.workloads and "name_claim" in self.model_fields_set:
            raise ValueError("with `workloads = true` a token names nobody. Remove `name_claim`")
        return self


class Rule(Section):
    name: Name
    """The rule's name, which is recorded with each decision."""
    tools: tuple[ToolPattern, ...] = Field(("*",), min_length=1)
    """The tools that the rule applies to. `*` matches any text."""
    when: str = Field("true", max_length=10_000)
    """A CEL expression, with the strings extension. The rule decides a call for which it is
    true."""
    effect: Literal["allow", "deny", "require_approval"]
    """What happens to a call that the rule matches."""
    reason: str = Field("", max_length=1000)
    """What the model or the approver is told. If empty, they are told the rule's name."""


class ApprovalsConfig(Section):
    expire_seconds: float = Field(86_400, gt=0, le=30 * 86_400)
    """A call that nobody decides in this time ends as `DENIED`. A change does not affect calls that
    are already waiting."""
    max_per_caller: int = Field(1000, ge=1)
    """The most calls of one caller that wait for approval. The next gets `RESOURCE_EXHAUSTED`."""
    webhook: str | None = None
    """A URL that is sent a POST for each call that starts to wait."""
    webhook_env: VariableName | None = None
    """The environment variable that holds the webhook's URL. Use it instead of `webhook` when the
    URL is a secret."""
    webhook_secret_env: VariableName | None = None
    """The environment variable that holds the webhook's signing secret: at least 24 random bytes in
    base64, with or without `whsec_`. If unset, one is derived from the ledger's signing key."""

    @model_validator(mode="after")
    def _has_one_webhook(self) -> Self:
        if self.webhook and self.webhook_env:
            raise ValueError("give `webhook` or `webhook_env`, not both")
        if self.webhook_secret_env and not (self.webhook or self.webhook_env):
            raise ValueError("`webhook_secret_env` needs `webhook` or `webhook_env`")
        return self


class PolicyConfig(Section):
    server: Server = Server()
    """Serves the runtime over TCP, as well as on its private socket."""
    roles: dict[Name, Role] = Field(default_factory=dict)
    """A named set of rights, tools and rate limits."""
    callers: dict[CallerName, CallerEntry] = Field(default_factory=dict)
    """A service or person that may connect, with a token or a client certificate."""
    oidc: tuple[IssuerConfig, ...] = Field((), max_length=100)
    """An OIDC issuer whose tokens are accepted. An issuer may be listed again with another
    `audience`, to give its tokens for that audience other roles."""
    end_users: dict[str, Name] = Field(default_factory=dict)
    """The role of each end user, by name. `"*"` stands for everyone who is not listed."""
    rules: tuple[Rule, ...] = Field((), max_length=1000)
    """Rules on a call's arguments. They are tried in order, and the first that matches decides."""
    approvals: ApprovalsConfig = ApprovalsConfig()
    """Calls that wait for a person's approval."""
    quotas: QuotasConfig = QuotasConfig()
    """What callers, end users and roles may use on all replicas together, and a cap on the
    store."""

    @property
    def callers_roles(self) -> set[str]:
        """The roles that a configured caller or a group has."""
        of_groups = (role for issuer in self.oidc for role in issuer.roles.values())
        return {*of_groups, *(entry.role for entry in self.callers.values())}

    @model_validator(mode="after")
    def _names_are_sound(self) -> Self:
        holders = {f"callers.{name}": entry.role for name, entry in self.callers.items()}
        for index, issuer in enumerate(self.oidc):
            holders |= {f"oidc.{index}.roles.{name}": role for name, role in issuer.roles.items()}
        holders |= {f"end_users.{name}": role for name, role in self.end_users.items()}
        for holder, role in holders.items():
            if role not in self.roles:
                raise ValueError(f"{holder} has the role {role!r}, but there is no [roles.{role}]")
        if LOCAL_OPERATOR in self.callers:
            raise ValueError(f"callers.{LOCAL_OPERATOR} is the local operator; choose another name")
        local = self.callers.get(LOCAL_AGENT)
        if local and (local.certificate_name or self.roles[local.role].rights != {"call"}):
            raise ValueError(
                f"callers.{LOCAL_AGENT} is whoever uses the private socket with no token. Its "
                'role can have only the right "call", and it has no certificate'
            )
        certified = [e.certificate_name for e in self.callers.values() if e.certificate_name]
        if certified and not self.server.client_ca:
            raise ValueError("a caller's `certificate_name` needs `client_ca` under [server]")
        _refuse_repeats("callers have the certificate_name", certified)
        _refuse_repeats("callers are named", [name.casefold() for name in self.callers])
        _refuse_repeats("end users are named", [person(name) for name in self.end_users])
        _refuse_repeats("rules are named", [rule.name for rule in self.rules])
        return self

    @field_validator("oidc")
    @classmethod
    def _issuers_agree(cls, issuers: tuple[IssuerConfig, ...]) -> tuple[IssuerConfig, ...]:
        """One person must have one name, or rules and the check on approvers would see two."""
        name_claims: dict[str, str] = {}
        for each in issuers:
            claim = each.name_claim
            if not each.workloads and name_claims.setdefault(each.issuer, claim) != claim:
                raise ValueError(f"every entry for {each.issuer} needs the same `name_claim`")
        pairs = [f"{each.issuer} {audience}" for each in issuers for audience in each.audiences]
        _refuse_repeats("entries have the issuer and audience", pairs)
        return issuers

    @model_validator(mode="after")
    def _approvers_are_recognised(self) -> Self:
        of_people = [each for each in self.oidc if not each.workloads]
        roles = (self.roles[role] for each in of_people for role in each.roles.values())
        if len(of_people) > 1 and any("approve" in role.rights for role in roles):
            for each in of_people:
                if "name_claim" not in each.model_fields_set:
                    raise ValueError(
                        f"the [[oidc]] entry for {each.audiences[0]} needs a `name_claim` that is "
                        'the same in all of a person\'s tokens, such as "email". Their `sub` can '
                        "differ by issuer and client, which would let them approve their own calls"
                    )
        return self

    @field_validator("end_users")
    @classmethod
    def _end_users_can_be_matched(cls, end_users: dict[str, str]) -> dict[str, str]:
        """An entry that matched nobody would leave its person with the role of "*"."""
        _refuse_unmatchable(end_users)
        return end_users

    @model_validator(mode="after")
    def _quotas_take_effect(self) -> Self:
        callers = {"*", LOCAL_AGENT, *map(str.casefold, self.callers)}
        for name in self.quotas.callers:
            if name.casefold() not in callers and not is_signed_in(name):
                raise ValueError(
                    f"quotas.callers.{name} limits nobody: there is no [callers.{name}]"
                )
        for name in self.quotas.roles.keys() - self.roles.keys():
            raise ValueError(f"quotas.roles.{name} limits nobody: there is no [roles.{name}]")
        _refuse_unmatchable(self.quotas.end_users)
        _refuse_repeats("quotas are for the caller", [*map(str.casefold, self.quotas.callers)])
        _refuse_repeats("quotas are for the end user", [*map(person, self.quotas.end_users)])
        return self

    @model_validator(mode="after")
    def _roles_take_effect(self) -> Self:
        held = self.callers_roles
        for name in self.callers:
            if name != name.lower() and name.lower() in (LOCAL_AGENT, LOCAL_OPERATOR):
                raise ValueError(
                    f"callers.{name} is not the built-in caller {name.lower()}, though it looks "
                    "like it. Write it in lower case, or choose another name"
                )
        in_use = held | set(self.end_users.values())
        if LOCAL_AGENT in self.roles.keys() - in_use and LOCAL_AGENT not in self.callers:
            raise ValueError(
                f"nobody has [roles.{LOCAL_AGENT}], so the caller {LOCAL_AGENT} still has every "
                f'tool. Add [callers.{LOCAL_AGENT}] with role = "{LOCAL_AGENT}"'
            )
        for name in in_use - held:
            keys = self.roles[name].model_fields_set - {"rights", "tools"}
            if keys:
                raise ValueError(
                    f"only end users have [roles.{name}], and `{min(keys)}` applies only to "
                    "callers. Move it to the caller's role"
                )
        return self

    @model_validator(mode="after")
    def _rules_can_be_reached(self) -> Self:
        effects = ["allow", "require_approval", "deny"]
        unconditional: list[tuple[Rule, ToolSet]] = []
        for rule in self.rules:
            for earlier, tools in unconditional:
                is_weaker = effects.index(earlier.effect) < effects.index(rule.effect)
                if is_weaker and all(entry in tools for entry in rule.tools):
                    raise ValueError(
                        f"the rule {rule.name} is never reached, as {earlier.name} comes first and "
                        f"matches every call of its tools. Give {earlier.name} a `when`, or move "
                        "it down"
                    )
            if rule.when.strip() == "true":
                unconditional.append((rule, ToolSet(rule.tools)))
        return self


def _refuse_unmatchable(end_users: Iterable[str]) -> None:
    for name in end_users:
        if "*" in person(name) and name != "*":
            raise ValueError(f'{name!r} is not read as a pattern. List each name, or use "*"')
        if not name or not name.isprintable() or name != name.strip():
            raise ValueError(
                f"{name!r} is nobody's name, which is printable and has no space at either end"
            )


def _refuse_repeats(what: str, names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"two {what} {name!r}")
        seen.add(name)
