"""A store of format 0004, which had no index of hosts, with calls that reached some.

`python -m tests.store.reached` wrote it, with that format's code. It is never made again.
"""

import asyncio
import gzip
import shutil
import tempfile
from pathlib import Path

from tests.store.calls import Site, asking, ended
from toolcell.v1 import call_pb2

FOLDER = Path(__file__).with_name("upgrades") / "0004-hosts"
HOSTS = {
    "01": ["api.example.com", "api.example.com", "::1"],
    "02": [],
    "03": ["refused.example.com", "", "api.example.com"],
}
LATE_CALL, LATE_HOST = "04", "late.example.com"


def reaching(intent, hosts, outcome=call_pb2.OUTCOME_OK):
    return ended(intent, outcome, connections=[{"host": host, "port": 443} for host in hosts])


async def _write(site):
    async with site.open() as store:
        for call_id, hosts in HOSTS.items():
            intent, body = asking(call_id=call_id)
            await store.ledger.begin(intent, body)
            await store.ledger.finish(reaching(intent, hosts))
        intent, body = asking(call_id=LATE_CALL)
        await store.ledger.begin(intent, body)
        await store.ledger.recover(closing=True)
        assert not await store.ledger.finish(reaching(intent, [LATE_HOST]))


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home:
        site = Site(Path(home), "")
        asyncio.run(_write(site))
        data = (site.home / "toolcell.db").read_bytes()
        (FOLDER / "toolcell.db.gz").write_bytes(gzip.compress(data, mtime=0))
        shutil.copy(site.outside, FOLDER)
        shutil.copytree(site.home / "keys", FOLDER / "keys", ignore=lambda *_: ["signing.pem"])
