"""A store with two archives of format 3, which every later release must verify and read.

`python -m tests.store.archived_store` made it. It is never made again.
"""

import asyncio
import gzip
import shutil
import tempfile
from pathlib import Path

from tests.store.archiving import archive
from tests.store.calls import Site, pending, run
from tests.store.test_blobs import call_with

FOLDER = Path(__file__).with_name("exports") / "format-3"
FILES = {"in.bin": bytes(range(256))}


async def _write(site: Site) -> None:
    async with site.open() as store:
        await store.state.put("tokens", "t", {"role": "agent"}, actor="root")
        await run(store, call_id="0a", end_user="Maria", request_id="once")
        await pending(store, call_id="0b")
        await archive(store, FOLDER / "1.jsonl")
        await call_with(store, FILES)
        await archive(store, FOLDER / "2.jsonl")
        await store.blobs.delete_unused()


if __name__ == "__main__":
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as home:
        site = Site(Path(home), "")
        asyncio.run(_write(site))
        data = (site.home / "toolcell.db").read_bytes()
        (FOLDER / "toolcell.db.gz").write_bytes(gzip.compress(data, mtime=0))
        shutil.copy(site.outside, FOLDER)
        shutil.copytree(site.home / "keys", FOLDER / "keys", ignore=lambda *_: ["signing.pem"])
