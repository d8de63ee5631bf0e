"""The Admin service: tokens, disabling, open calls and the dry run."""

import time

from toolcell.v1 import admin_pb2 as api
from toolcell.v1.record_pb2 import Identity
from toolcell_runtime.calls.request import Arguments
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.calls.webhook import Webhook, format_secret
from toolcell_runtime.contracts import Invalid
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import (
    ErrorCode,
    RequestError,
    denied,
    failed_precondition,
    malformed,
    not_found,
)
from toolcell_runtime.core.limits import MAX_ARGUMENT_BYTES, MIB, is_too_large
from toolcell_runtime.core.paging import name_after, page_size, to_token
from toolcell_runtime.core.people import SIGNED_IN
from toolcell_runtime.credentials.tokens import (
    DEFAULT_LIFETIME_SECONDS,
    DEFAULT_OVERLAP_SECONDS,
    TokenIssuer,
    TokenRecord,
)
from toolcell_runtime.policy.access import DISABLED_CALLER, DISABLED_TOOL
from toolcell_runtime.policy.callers import check_end_user
from toolcell_runtime.policy.config import LOCAL_AGENT, LOCAL_OPERATOR, PolicyConfig
from toolcell_runtime.server.grpc.approvals import check_remark
from toolcell_runtime.store import Store

MAX_LIFETIME_SECONDS = 100 * 365 * 86_400

_KINDS = {"tool": DISABLED_TOOL, "caller": DISABLED_CALLER}


class Admin:
    descriptor = api.DESCRIPTOR.services_by_name["Admin"]

    def __init__(self, live: LiveSnapshot, store: Store, webhook: Webhook) -> None:
        self._live = live
        self._store = store
        self._webhook = webhook
        self._tokens = TokenIssuer(store.state)

    async def CreateToken(
        self, request: api.CreateTokenRequest, caller: Caller
    ) -> api.CreateTokenResponse:
        lifetime = _lifetime(request, DEFAULT_LIFETIME_SECONDS)
        token, secret = await self._issue(request.caller, lifetime, caller)
        return api.CreateTokenResponse(token=_token(token), secret=secret)

    async def RotateToken(
        self, request: api.RotateTokenRequest, caller: Caller
    ) -> api.RotateTokenResponse:
        given = request.HasField("overlap_seconds")
        overlap = request.overlap_seconds if given else DEFAULT_OVERLAP_SECONDS
        if not 0 <= overlap <= MAX_LIFETIME_SECONDS:
            raise malformed("The overlap is from 0 to 100 years.")
        old = await self._tokens.get(request.token_id)
        if successor := old.get("replaced_by"):
            message = f"This token was already replaced by the token {successor}. Rotate that one."
            raise failed_precondition("ALREADY_ROTATED", message)
        as_before = (old["expire_unix_nano"] - old["create_unix_nano"]) / 1e9
        lifetime = _lifetime(request, as_before if as_before > 0 else DEFAULT_LIFETIME_SECONDS)
        new, secret = await self._issue(old["caller"], lifetime, caller)
        old = await self._tokens.retire(old, new["token_id"], overlap, caller.actor)
        return api.RotateTokenResponse(token=_token(new), secret=secret, replaced=_token(old))

    async def ListTokens(
        self, request: api.ListTokensRequest, caller: Caller
    ) -> api.ListTokensResponse:
        size, after = page_size(request.page_size), name_after(request.page_token)
        records = await self._tokens.all()
        ids = sorted(token_id for token_id in records if token_id > after)
        tokens = [_token(records[token_id]) for token_id in ids[:size]]
        for token in tokens:
            token.creator = await self._store.people.actor(token.creator)
        return api.ListTokensResponse(
            tokens=tokens,
            next_page_token=to_token(ids[size - 1]) if len(ids) > size else "",
        )

    async def RevokeToken(
        self, request: api.RevokeTokenRequest, caller: Caller
    ) -> api.RevokeTokenResponse:
        token = await self._tokens.get(request.token_id)
        # Counted first, since the calls begin to end as soon as the token is revoked.
        reply = api.RevokeTokenResponse(
            running_calls=await self._count_open_calls(request.token_id, pending=False),
            waiting_calls=await self._count_open_calls(request.token_id, pending=True),
        )
        await self._tokens.revoke(token, caller.actor)
        return reply

    async def ReinstateToken(
        self, request: api.ReinstateTokenRequest, caller: Caller
    ) -> api.ReinstateTokenResponse:
        token = await self._tokens.get(request.token_id)
        if token["caller"] not in self._live.current.policy.config.callers:
            raise _no_caller(token["caller"])
        await self._tokens.reinstate(token, caller.actor)
        return api.ReinstateTokenResponse(token=_token(await self._tokens.get(request.token_id)))

    async def GetWebhookSecret(
        self, request: api.GetWebhookSecretRequest, caller: Caller
    ) -> api.GetWebhookSecretResponse:
        secret = self._webhook.secret(self._live.current.webhook)
        return api.GetWebhookSecretResponse(secret=format_secret(secret))

    async def Disable(self, request: api.DisableRequest, caller: Caller) -> api.DisableResponse:
        kind, name = _subject(request.subject)
        policy, catalog = self._live.current.policy, self._live.current.catalog
        if kind == "tool":
            if name not in catalog.tools and name not in catalog.problems:
                raise not_found("tool", name)
        elif name in (LOCAL_OPERATOR, caller.name):
            message = f"Disabling {name} could leave nobody to undo it."
            raise failed_precondition("LOCKOUT", message)
        elif name not in policy.callers and not await self._store.people.has_account(name):
            raise _no_caller(name)
        record = {
            "reason": check_remark("reason", request.reason),
            "actor": caller.actor,
            "time_unix_nano": time.time_ns(),
        }
        await self._store.state.put(_KINDS[kind], name, record, actor=caller.actor)
        return api.DisableResponse()

    async def Enable(self, request: api.EnableRequest, caller: Caller) -> api.EnableResponse:
        kind, name = _subject(request.subject)
        if not await self._store.state.delete(_KINDS[kind], name, actor=caller.actor):
            message = f"No {kind} {name[:100]!r} is disabled."
            raise RequestError(ErrorCode.NOT_FOUND, "NOT_DISABLED", message)
        return api.EnableResponse()

    async def ListDisabled(
        self, request: api.ListDisabledRequest, caller: Caller
    ) -> api.ListDisabledResponse:
        reply = api.ListDisabledResponse()
        state = await self._store.state.all()  # Another replica may have just changed it.
        for kind, stored_kind in _KINDS.items():
            for name, record in sorted(state.get(stored_kind, {}).items()):
                actor = await self._store.people.actor(record["actor"])
                reply.disabled.add(subject={kind: name}, **record | {"actor": actor})
        return reply

    async def ListOpenCalls(
        self, request: api.ListOpenCallsRequest, caller: Caller
    ) -> api.ListOpenCallsResponse:
        size, after = page_size(request.page_size), name_after(request.page_token)
        found = await self._store.ledger.list_open(request.pending, after, size, bodies=False)
        return api.ListOpenCallsResponse(
            calls=[stored.intent for stored in found],
            next_page_token=to_token(found[-1].intent.call_id) if len(found) == size else "",
        )

    async def ExplainCall(
        self, request: api.ExplainCallRequest, caller: Caller
    ) -> api.ExplainCallResponse:
        name, service = request.caller or LOCAL_AGENT, request.acting_service
        now = self._live.current
        catalog, callers, identity = now.catalog, now.policy.callers, None
        if request.group:
            if request.caller:
                raise malformed("Give a caller or a group, not both.")
            name, identity = SIGNED_IN, _member_of(request.group, now.policy.config)
        end_user = check_end_user(request.end_user)
        subject = callers.caller(name, service=service, end_user=end_user, identity=identity)
        if subject is None:
            is_known = bool(identity) or name in callers
            if service in callers and is_known:
                raise malformed(f"{service} cannot call tools, so it acts for nobody.")
            raise _no_caller(service if is_known else name)
        tool = catalog.tools.get(request.tool)
        if tool is None:
            if problem := catalog.problems.get(request.tool):
                raise failed_precondition("NOT_SERVED", problem)
            raise not_found("tool", request.tool)
        if is_too_large(request.arguments_json.encode(), MAX_ARGUMENT_BYTES):
            raise malformed(f"The arguments are larger than {MAX_ARGUMENT_BYTES // MIB} MiB.")
        try:
            arguments = await Arguments(request.arguments_json).validate(tool.contract)
        except Invalid as invalid:
            return api.ExplainCallResponse(violations=invalid.violations)
        decision, fault = await now.decide(subject, tool, arguments)
        return api.ExplainCallResponse(
            decision=decision, rule_error="" if arguments.sensitive else fault
        )

    async def _issue(
        self, name: str, lifetime_seconds: float | None, operator: Caller
    ) -> tuple[TokenRecord, str]:
        if name in (LOCAL_AGENT, LOCAL_OPERATOR):
            raise malformed(f"{name} exists on the private socket alone.")
        config = self._live.current.policy.config
        if name not in config.callers:
            raise _no_caller(name)
        rights = config.roles[config.callers[name].role].rights
        if operator.is_signed_in_person and rights & {"approve", "operate"}:
            raise denied(
                "SIGNED_IN_OPERATOR",
                f"Someone who has signed in cannot make a token for {name}, whose role has "
                '"approve" or "operate": with it they could approve their own calls. Make it on '
                "the runtime's host.",
            )
        token, secret = await self._tokens.create(name, lifetime_seconds, operator.actor)
        if name not in self._live.current.policy.config.callers:  # A reload removed it meanwhile.
            await self._tokens.revoke(token, operator.actor)
            raise _no_caller(name)
        return token, secret

    async def _count_open_calls(self, token_id: str, *, pending: bool) -> int:
        count, after = 0, ""
        while page := await self._store.ledger.list_open(pending, after, 1000, bodies=False):
            count += sum(token_id in stored.intent.token_ids for stored in page)
            after = page[-1].intent.call_id
        return count


def _lifetime(
    request: api.CreateTokenRequest | api.RotateTokenRequest, default: float
) -> float | None:
    if not 0 <= request.lifetime_seconds <= MAX_LIFETIME_SECONDS:
        raise malformed("A token's lifetime is above 0 and at most 100 years.")
    if request.never_expires and request.lifetime_seconds:
        raise malformed("Give a token a lifetime or no expiry, not both.")
    return None if request.never_expires else request.lifetime_seconds or default


def _token(record: TokenRecord) -> api.Token:
    return api.Token(**{key: value for key, value in record.items() if key != "sha256"})


def _subject(subject: api.Subject) -> tuple[str, str]:
    kind = subject.WhichOneof("kind")
    if kind is None:
        raise malformed("Name a tool or a caller.")
    return kind, getattr(subject, kind)


def _member_of(group: str, config: PolicyConfig) -> Identity:
    for each in config.oidc:
        if group in each.roles and "call" in config.roles[each.roles[group]].rights:
            return Identity(
                issuer=each.issuer,
                audience=each.audiences[0],
                groups=[group],
                workload=group if each.workloads else "",
            )
    message = f"No [[oidc]] entry lets the group {group[:100]!r} call tools."
    raise RequestError(ErrorCode.NOT_FOUND, "GROUP_NOT_FOUND", message)


def _no_caller(name: str) -> RequestError:
    message = (
        f"There is no caller {name[:100]!r}. Name it under [callers] in toolcell.toml. To disable "
        "someone who signs in, give the id, oidc:…, that `toolcell audit list` shows as the caller."
    )
    return RequestError(ErrorCode.NOT_FOUND, "CALLER_NOT_FOUND", message)
