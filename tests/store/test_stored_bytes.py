"""Bodies and conversations count toward `stored_mib` for as long as they are stored."""

from tests.store import uncounted


async def test_a_store_from_before_the_totals_opens_whole(tmp_path):
    site = uncounted.unpack(tmp_path / "home")
    async with site.open() as store:
        for caller in uncounted.TALKERS:
            assert await store.conversations.read(caller, "chat", 0, 9) == ([uncounted.TURN], 1)
    assert site.verify().problems == []
