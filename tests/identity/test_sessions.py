"""When a console session ends."""

import time
from dataclasses import replace

from toolcell.v1.identities_pb2 import GetCallerResponse
from toolcell_cli.console.code_flow import Tokens
from toolcell_cli.console.sessions import MAX_SESSIONS_OF_ONE_PERSON, SESSION_SECONDS, Sessions
from toolcell_runtime.credentials.issuer_client import IssuerError

ANA = GetCallerResponse(caller="oidc:1")


class Flow:
    async def refresh(self, old):
        if old.refresh_token == "revoked":
            raise IssuerError("It answered 400.")
        return replace(old, expires=time.time() + 300)


async def test_a_session_lasts_while_its_token_is_renewed_and_at_most_twelve_hours(monkeypatch):
    sessions, now = Sessions(Flow()), time.time()
    secrets = [
        sessions.start(ANA, Tokens("", each, "", now + 300)) for each in ("", "revoked", "ok")
    ]
    for later, alive in [(290, [1, 1, 1]), (301, [0, 0, 1]), (SESSION_SECONDS + 60, [0, 0, 0])]:
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        assert [bool(await sessions.find(secret)) for secret in secrets] == alive


async def test_one_person_cannot_crowd_out_the_sessions_of_others():
    sessions, tokens = Sessions(Flow()), Tokens("", "", "", time.time() + 3600)
    other = sessions.start(GetCallerResponse(caller="oidc:2"), tokens)
    first, second, *_ = (sessions.start(ANA, tokens) for _ in range(MAX_SESSIONS_OF_ONE_PERSON + 1))
    assert [bool(await sessions.find(each)) for each in (other, first, second)] == [1, 0, 1]
