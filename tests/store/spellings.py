"""A store of format 0001, which told end users apart by how their names were spelt.

`python -m tests.store.spellings` wrote it, while 0001 was the current format.
"""

import asyncio
import gzip
import shutil
import tempfile
from pathlib import Path

from tests.store.calls import Site, pending, run
from tests.store.test_conversations import conversations_of
from toolcell.v1.conversations_pb2 import AppendConversationRequest
from toolcell_runtime.core.caller import Caller

FOLDER = Path(__file__).with_name("upgrades") / "0001"

LONG = "É" * 100
"""Too long for the table of calls to hold whole."""
CALLS = {
    "a1": ("Ana", "only"),
    "a2": ("Ana", "shared"),
    "a3": ("ana", "shared"),
    "a4": ("ANA", "shared"),
    "b1": ("Bo", "shared"),
    "b2": ("BO", "shared"),
    "j1": ("jose\u0301", "only"),
    "l1": (LONG, "only"),
    "n1": ("", "only"),
}
"""The end user and the request id of each call."""
CONVERSATIONS = [
    ("Ana", "only"),
    ("Ana", "shared"),
    ("ana", "shared"),
    (LONG, "only"),
    ("Never-Called", "only"),
]
"""The end user and the id of each. Its one entry is the end user's name."""


async def _write(site: Site) -> None:
    async with site.open() as store:
        for call_id, (end_user, request_id) in CALLS.items():
            await run(store, call_id=call_id, end_user=end_user, request_id=request_id)
        await pending(store, call_id="w1", end_user="Wen", request_id="only")
        for end_user, name in CONVERSATIONS:
            request = AppendConversationRequest(conversation_id=name, entries=[end_user.encode()])
            await conversations_of(store).AppendConversation(request, Caller("ada", end_user))


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home:
        site = Site(Path(home), "")
        asyncio.run(_write(site))
        data = (site.home / "toolcell.db").read_bytes()
        (FOLDER / "toolcell.db.gz").write_bytes(gzip.compress(data, mtime=0))
        shutil.copy(site.outside, FOLDER)
        shutil.copytree(site.home / "keys", FOLDER / "keys", ignore=lambda *_: ["signing.pem"])
