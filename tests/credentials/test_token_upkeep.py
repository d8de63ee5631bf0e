"""What becomes of tokens at the limit on their number, and in a restore."""

import asyncio
import copy

import pytest

from tests.new_stores import write_empty_store
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.credentials import tokens as issuing
from toolcell_runtime.credentials.tokens import TokenIssuer, reapply
from toolcell_runtime.policy.access import ROTATION, TOKEN
from toolcell_runtime.store import StoreConfig, open_store


@pytest.fixture(autouse=True)
def _store(tmp_path):
    write_empty_store(tmp_path)


def test_only_a_long_expired_token_makes_room_for_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(issuing, "MAX_TOKENS", 2)

    async def scenario():
        async with open_store(StoreConfig(), tmp_path) as store:
            tokens = TokenIssuer(store.state)
            await store.state.put(TOKEN, "ancient", {"expire_unix_nano": 1}, actor="")
            just_expired, _ = await tokens.create("svc", 1e-6, "")
            endless, _ = await tokens.create("svc", None, "")
            with pytest.raises(RequestError, match="Revoke some"):
                await tokens.create("svc", 60, "")
            assert set(await tokens.all()) == {just_expired["token_id"], endless["token_id"]}

    asyncio.run(scenario())


def test_a_restore_does_not_undo_a_rotation(tmp_path):
    async def scenario():
        async with open_store(StoreConfig(), tmp_path) as store:
            tokens = TokenIssuer(store.state)
            (old, _), (other, _) = [await tokens.create("svc", None, "") for _ in range(2)]
            retired = await tokens.retire(old, "successor", 0, "")
            later = copy.deepcopy(await store.state.all())
            await store.state.delete(ROTATION, old["token_id"], actor="")
            assert await tokens.get(old["token_id"]) == old

            await reapply(store.state, later)
            assert await tokens.all() == {old["token_id"]: retired, other["token_id"]: other}

    asyncio.run(scenario())
