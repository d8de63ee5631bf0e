"""Stores as each format wrote them, which every later release must open whole.

`python -m tests.store.formats` adds the current schema's. A released one is never made again.
Their body keys protect only the contents below.
"""

import asyncio
import gzip
import shutil
import tempfile
from pathlib import Path

from tests.store.archiving import archive
from tests.store.calls import ODD, Site, asking, ended, exported, run
from tests.store.test_blobs import files_of
from tests.store.test_conversations import conversations_of
from tests.store.test_saved_files import save
from toolcell.v1 import call_pb2, conversations_pb2, record_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.store import SpanRow, schema

FOLDER = Path(__file__).with_name("fixtures")

FILE = record_pb2.ContractFile(digest="d1", name="pay.proto", file_descriptor=b"\n\0", source=ODD)
VERSION = record_pb2.ToolVersion(version="v1", tool="pay", files=["d1"], grant_json="{}")
APPROVAL = record_pb2.Approval(approver="grace", approved=True, comment=ODD, call_id="0a")
PAID, PAID_BODY = asking(
    {"card": "4242", "note": ODD},
    ["/card"],
    call_id="0a",
    tool="pay",
    tool_version="v1",
    end_user=ODD,
    request_id="first",
    time_unix_nano=1,
    trace_id="ab" * 16,
)
PAID_CALL = ended(PAID, result_json='{"receipt":"r"}', stdout=b"\x96\xff\x00", exit_code=0)
WAITING, WAITING_BODY = asking(call_id="0b", time_unix_nano=2, trace_id="cd" * 16)
SPAN = SpanRow("ab" * 16, "01" * 8, "", ODD, 1, 2, False, "ada", "runtime", b"\0")
FILES = {"empty": b"", "data/in.bin": bytes(range(256))}
USAGE_DAY = 100_000
"""Far ahead, so that retention never removes it."""
TURNS = [b"hello", b"\0\xff"]
ACCOUNT = "https://id.example.com", "subject", "Wen"
HOST = "example.com"


async def _write(site: Site, export: Path) -> None:
    waits = call_pb2.OUTCOME_PENDING_APPROVAL
    async with site.open() as first:
        await run(first, call_id="0d", end_user="Cy", request_id="archived")
        await archive(first, export.with_name("archive.jsonl"))
        await run(first, call_id="0e", end_user="Zelda", request_id="erased")
        await first.eraser.erase("Zelda", "root")
        account = Caller(await first.people.sign_in(*ACCOUNT), ACCOUNT[-1])
        await first.ledger.record_event("signed.in", account.actor, {})
        await first.ledger.record_versions([VERSION], [FILE])
        await first.ledger.settle(PAID, PAID_BODY, ended(PAID, waits))
        await first.ledger.settle(WAITING, WAITING_BODY, ended(WAITING, waits))
        await first.state.put("tokens", ODD, {"role": "agent"}, actor="root")
        await first.spans.add([SPAN])
        turns = conversations_pb2.AppendConversationRequest(conversation_id=ODD, entries=TURNS)
        await conversations_of(first).AppendConversation(turns, Caller("ada"))
    async with site.open() as second:
        await second.ledger.decide(PAID.call_id, APPROVAL, None)
        await second.ledger.finish(PAID_CALL, sensitive=["/receipt"])
        intent, body = asking(call_id="0c", end_user="bo")
        files = files_of(FILES)
        body.request.files.extend(files.describe(content=False))
        body.blob_id = await second.blobs.put(Caller("ada", "bo"), files)
        await second.ledger.begin(intent, body)
        reached = [{"host": HOST, "port": 443}]
        await second.ledger.finish(ended(intent, usage={"wall_seconds": 1.5}, connections=reached))
        await save(second, "w", expires=2**62)
        await second.saved_files.let_go("w")
        second.usage.totals(USAGE_DAY, Caller("ada", "bo").account, "pay").calls += 2
        await second.usage.flush()
        await second.tidy()
        await exported(second, export, bodies=True)


if __name__ == "__main__":
    target = FOLDER / schema.REVISION
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home:
        site = Site(Path(home), "")
        asyncio.run(_write(site, target / "export.jsonl"))
        data = (site.home / "toolcell.db").read_bytes()
        (target / "toolcell.db.gz").write_bytes(gzip.compress(data, mtime=0))
        shutil.copy(site.outside, target)
        shutil.copytree(site.home / "keys", target / "keys", ignore=lambda *_: ["signing.pem"])
        shutil.copytree(site.home / "blobs", target / "blobs", ignore=lambda *_: ["drafts"])
