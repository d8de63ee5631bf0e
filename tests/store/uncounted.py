"""A store of format 0009, which kept no totals of bodies and no caller with a conversation.

`python -m tests.store.uncounted` wrote it, with that format's code. It is never made again.
"""

import asyncio
import gzip
import shutil
import tempfile
from pathlib import Path

from tests.store.calls import Site, asking, ended, pending, run
from toolcell.v1 import record_pb2
from toolcell_runtime.core.caller import Caller

FOLDER = Path(__file__).with_name("upgrades") / "0009"
TALKERS = Caller("ada", "Bo"), Caller("cy"), Caller("silent")
TURN = bytes(5000)


async def write(site):
    """Only ada's calls for Bo have bodies to which no row of `calls` points."""
    async with site.open() as store:
        await run(store, caller="cy")
        approved = await pending(store, end_user="Bo")
        await store.ledger.decide(approved.call_id, record_pb2.Approval(approved=True), None)
        await store.ledger.finish(ended(approved, stdout=bytes(20_000)))
        late, body = asking(end_user="bo")
        await store.ledger.begin(late, body)
        await store.ledger.recover(closing=True)
        assert not await store.ledger.finish(ended(late, stdout=bytes(10_000)))
        for caller in TALKERS:
            await store.conversations.append(caller, "chat", 0, [TURN])


def unpack(home):
    shutil.copytree(FOLDER, home)
    (home / "toolcell.db").write_bytes(gzip.decompress((home / "toolcell.db.gz").read_bytes()))
    return Site(home, f"sqlite:///{home}/toolcell.db")


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home:
        site = Site(Path(home), "")
        asyncio.run(write(site))
        data = (site.home / "toolcell.db").read_bytes()
        (FOLDER / "toolcell.db.gz").write_bytes(gzip.compress(data, mtime=0))
        shutil.copy(site.outside, FOLDER)
        shutil.copytree(site.home / "keys", FOLDER / "keys", ignore=lambda *_: ["signing.pem"])
