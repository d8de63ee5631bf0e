"""The Identities service."""

from toolcell.v1 import identities_pb2 as api
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.core.caller import Caller


class Identities:
    descriptor = api.DESCRIPTOR.services_by_name["Identities"]

    def __init__(self, live: LiveSnapshot) -> None:
        self._live = live

    async def GetCaller(
        self, request: api.GetCallerRequest, caller: Caller
    ) -> api.GetCallerResponse:
        rights = sorted(caller.rights)
        return api.GetCallerResponse(
            caller=caller.name, end_user=caller.end_user, role=caller.role, rights=rights
        )

    async def ListIssuers(
        self, request: api.ListIssuersRequest, caller: Caller
    ) -> api.ListIssuersResponse:
        config, reply = self._live.current.policy.config, api.ListIssuersResponse()
        for each in config.oidc:
            if any("call" in config.roles[role].rights for role in each.roles.values()):
                reply.issuers.add(
                    issuer=each.issuer, audiences=each.audiences, workloads=each.workloads
                )
        return reply
