"""The policy in force: one configuration, and what operators have done by command since."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc

from toolcell.v1 import record_pb2
from toolcell.v1.record_pb2 import Decision
from toolcell_runtime.calls.webhook import Webhook, configured_secret, webhook_url
from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.credentials.expiry import DAY_SECONDS, Expiry
from toolcell_runtime.credentials.tokens import TokenIssuer, token_expiries
from toolcell_runtime.policy.authentication import REVOKED, AccessState, Authenticator, Records
from toolcell_runtime.policy.callers import CallerTable
from toolcell_runtime.policy.rates import Rates
from toolcell_runtime.policy.rules.evaluation import PolicyResult, Rulebook
from toolcell_runtime.policy.tokens import operator_token, token_hash
from toolcell_runtime.server.grpc.admin import Admin
from toolcell_runtime.server.grpc.approvals import Approvals
from toolcell_runtime.server.grpc.tcp_port import TcpPort

if TYPE_CHECKING:
    from toolcell_runtime.calls import CallRunner
    from toolcell_runtime.catalog import Catalog, Tool
    from toolcell_runtime.contracts import Values
    from toolcell_runtime.store import Store

log = logging.getLogger(__name__)

_EXPIRY_CHECK_SECONDS = 300


class Policy:
    config: CatalogConfig
    gate: Authenticator
    _approvals: Approvals
    _rulebook: Rulebook
    _webhook_url: str | None
    _webhook_secret: bytes | None

    def __init__(self, config: CatalogConfig, home: Path, store: "Store") -> None:
        self._store = store
        self._listener = TcpPort(config.server)
        self._rates = Rates()
        self._webhook = Webhook(self.webhook_secret)
        self._credentials_changed = asyncio.Event()
        self.tokens = TokenIssuer(store.state)
        self._pipeline: CallRunner | None = None
        self.gate = Authenticator(
            CallerTable(config, config.grants), AccessState(), token_hash(operator_token(home))
        )
        self.prepare(config)()
        store.state.watch(self._on_state)

    def prepare(self, config: CatalogConfig) -> Callable[[], None]:
        """Check `config`, and return the function that puts it in force, which cannot fail."""
        roster, rulebook = CallerTable(config, config.grants), Rulebook(config.rules)
        url, secret = webhook_url(config.approvals), configured_secret(config.approvals)
        apply_certificates = self._listener.prepare(config.server)

        def apply() -> None:
            self.config, self._rulebook, self._webhook_url = config, rulebook, url
            self.gate = replace(self.gate, roster=roster)
            self._webhook_secret = secret
            apply_certificates()
            self._credentials_changed.set()

        return apply

    @property
    def approval_seconds(self) -> float:
        return self.config.approvals.expire_seconds

    def webhook_secret(self) -> bytes:
        return self._webhook_secret or self._store.keyring.derive_secret("approvals webhook")

    async def revoke_unknown_callers(self) -> None:
        """For start-up: revoke the tokens of callers that were removed while nothing served."""
        await self.tokens.revoke_removed(lambda name: name not in self.config.callers)

    async def revoke_callers_removed_by(self, config: CatalogConfig) -> None:
        """For a reload. A caller that neither configuration has may be new on another replica."""
        if removed := self.config.callers.keys() - config.callers.keys():
            await self.tokens.revoke_removed(removed.__contains__)

    def certificate_expiries(self) -> list[Expiry]:
        return self._listener.expiries()

    def token_expiries(self) -> list[Expiry]:
        return list(token_expiries(self.gate.standing.tokens.values(), time.time()))

    async def warn_of_expiries(self) -> None:
        """Log each coming expiry as soon as it is near, and then once a day. Never returns."""
        logged: dict[str, float] = {}
        while True:
            self._credentials_changed.clear()
            now = time.time()
            logged = {warning: at for warning, at in logged.items() if now - at < DAY_SECONDS}
            for expiry in (*self.certificate_expiries(), *self.token_expiries()):
                if (warning := expiry.warning(now)) and warning not in logged:
                    log.warning("%s", warning)
                    logged[warning] = now
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._credentials_changed.wait(), _EXPIRY_CHECK_SECONDS)

    def watched_files(self) -> list[Path]:
        return self._listener.files()

    def listen(self, server: grpc.aio.Server) -> str | None:
        return self._listener.open(server)

    def authenticate(
        self, context: "grpc.aio.ServicerContext[Any, Any]", metadata: Mapping[str, str]
    ) -> Caller:
        private = context.peer().startswith("unix:")
        return self.gate.admit(metadata, private=private, certificate_names=context.peer_identities)

    def throttle(self, caller: Caller) -> None:
        roles = self.gate.roster.roles
        limited = {name: roles[name] for name in (caller.name, caller.service) if name in roles}
        if limited:
            self._rates.spend(limited, time.monotonic())

    def caller_of(self, intent: record_pb2.Intent) -> Caller:
        """The caller of a call as things stand now. One that is gone or disabled has no rights."""
        name, service, end_user = intent.caller, intent.acting_service, intent.end_user
        tokens = tuple(intent.token_ids)
        caller = self.gate.roster.caller(name, service=service, end_user=end_user, token_ids=tokens)
        if caller is None or self.gate.standing.bars(name, service):
            return Caller(name, end_user, service, token_ids=tokens)
        return caller

    async def revoked(self, token_ids: Sequence[str]) -> bool:
        """A call from another replica may bear a token that is only too new to be known here."""
        if self.gate.standing.token_ids.issuperset(token_ids):
            return False
        await self._store.state.refresh()
        return not self.gate.standing.token_ids.issuperset(token_ids)

    def decide(self, caller: Caller, tool: "Tool", arguments: "Values") -> Decision:
        return self.explain(caller, tool, arguments).decision

    def explain(self, caller: Caller, tool: "Tool", arguments: "Values") -> PolicyResult:
        """The names of the rules that Toolcell brings are in brackets, as no operator's can be."""
        standing = self.gate.standing
        if not caller.may_call(tool.name):
            reason = f"{tool.name} is not among this caller's tools.{caller.end_user_hint}"
            return _denial("(role)", reason)
        if standing.bars(caller.name, caller.service):
            return _denial("(disabled)", "An operator has disabled this caller.")
        if tool.name in standing.disabled_tools:
            return _denial("(disabled)", f"An operator has disabled {tool.name}.")
        verdict = self._rulebook.first_match(caller, tool.name, arguments)
        if verdict and verdict.decision.effect != record_pb2.EFFECT_ALLOW:
            return verdict
        # Only the grant waives approval, so that a broad allow rule cannot do it by accident.
        waits, source = tool.grant.requires_approval, "(grant)"
        if waits is None:
            waits, source = tool.contract.options.requires_approval, "(contract)"
        if waits:
            reason = f"Every call of {tool.name} needs a person's approval."
            effect = record_pb2.EFFECT_REQUIRE_APPROVAL
            return PolicyResult(Decision(effect=effect, rule=source, reason=reason))
        return verdict or PolicyResult(Decision(effect=record_pb2.EFFECT_ALLOW, rule="(role)"))

    def announce(self, intent: record_pb2.Intent) -> None:
        self._approvals.sweep_by(intent.expire_unix_nano)
        if self._webhook_url:
            self._webhook.announce(self._webhook_url, intent)

    @contextlib.asynccontextmanager
    async def running(self, catalog: "Catalog", pipeline: "CallRunner") -> AsyncIterator[list[Any]]:
        """Do policy's background work, and give its gRPC services."""
        self._pipeline = pipeline
        self._approvals = Approvals(self._store.ledger, pipeline)
        expiry = asyncio.create_task(self._approvals.expire_forever())
        try:
            async with self._webhook.running():
                yield [self._approvals, Admin(self, catalog, self._store)]
        finally:
            expiry.cancel()
            await asyncio.wait([expiry])

    def _on_state(self, state: Mapping[str, Records]) -> None:
        standing = AccessState.of(state)
        revoked = self.gate.standing.token_ids - standing.token_ids
        self.gate = replace(self.gate, standing=standing)
        self._credentials_changed.set()
        if self._pipeline and revoked:
            self._pipeline.cancel_matching(
                lambda intent: not revoked.isdisjoint(intent.token_ids), REVOKED
            )
            self._pipeline.workspaces.drop_revoked(revoked)
            self._approvals.sweep_by(0)
        if self._pipeline and (standing.disabled_tools or standing.disabled_callers):
            self._pipeline.cancel_matching(
                lambda intent: (
                    intent.tool in standing.disabled_tools
                    or standing.bars(intent.caller, intent.acting_service)
                ),
                "An operator disabled the tool or its caller.",
            )


def _denial(rule: str, reason: str) -> PolicyResult:
    return PolicyResult(Decision(effect=record_pb2.EFFECT_DENY, rule=rule, reason=reason))
