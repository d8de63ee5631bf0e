"""Builds a large ledger, then times filtered pages and measures what verifying it costs.

    python -m bench.ledger [--calls 1000000] [--home FOLDER] [--url POSTGRES_URL]

With --home the store is kept, as a state folder that a runtime can serve, and a later run only
tops it up.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil

from tests.harness import TOOLCELL, Site, serving
from toolcell.v1 import audit_pb2, audit_pb2_grpc, call_pb2, record_pb2
from toolcell_runtime.core.limits import Limits
from toolcell_runtime.store import Store, StoreConfig, filing, open_store

PAGE = 50
BATCH = 5000
SPACING_NS = 10**9
FIRST_NS = 1_750_000_000 * 10**9
OUTCOMES = (
    [call_pb2.OUTCOME_OK] * 90 + [call_pb2.OUTCOME_TOOL_ERROR] * 9 + [call_pb2.OUTCOME_DENIED]
)
LIMITS = Limits().to_proto()

Adder = Callable[[Store, int, random.Random], Awaitable[None]]


def skewed(chance: random.Random, count: int) -> int:
    """Half are 0, a sixth are 1, and so on."""
    return min(int(chance.paretovariate(1)) - 1, count - 1)


def trace(number: int) -> str:
    return f"{(number // 3 + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}"


async def _add_call(store: Store, number: int, chance: random.Random) -> None:
    caller, tool = skewed(chance, 50), skewed(chance, 40)
    outcome = chance.choice(OUTCOMES)
    # The busiest caller and end user never use the second busiest tool. A search for both must
    # not read all the calls of either.
    tool = 0 if (caller, tool) == (0, 1) else tool
    intent = record_pb2.Intent(
        call_id=chance.randbytes(16).hex(),
        tool=f"tool-{tool}",
        caller=f"caller-{caller}",
        end_user="user-0" if caller == 0 else f"user-{chance.randrange(1, 5000)}",
        time_unix_nano=FIRST_NS + number * SPACING_NS,
        trace_id=trace(number),
        span_id=chance.randbytes(8).hex(),
        request_id=f"request-{number}",
        conversation_id=f"conversation-{number // 30}",
        tool_version="1" * 64,
        contract_digest="2" * 64,
        code_digest="3" * 64,
        image="sha256:" + "4" * 64,
        limits=LIMITS,
        decision=record_pb2.Decision(effect=record_pb2.EFFECT_ALLOW),
    )
    body = record_pb2.RequestBody()
    body.request.arguments_json = f'{{"code":"print({number} * 7)"}}'
    call = call_pb2.Call(
        call_id=intent.call_id,
        tool=intent.tool,
        outcome=outcome,
        stdout=b"%d\n" % (number * 7),
        sandbox_id=chance.randbytes(32).hex(),
    )
    await store.ledger.settle(intent, body, call)


async def build(home: Path, calls: int, url: str = "", add: Adder = _add_call) -> None:
    """Tops the store in `home` up to this many calls, through the ledger's own writes."""
    async with open_store(StoreConfig(url=url, keys=home / "keys"), home) as store:
        database = store.database
        stored = await database.read(lambda db: db.value("SELECT count(*) FROM calls"))
        chance = random.Random(stored)
        if not url:
            await database.write(lambda db: db.run("PRAGMA cache_size = -500000"))
        for start in range(stored, calls, BATCH):
            numbers = range(start, min(start + BATCH, calls))
            await asyncio.gather(*(add(store, number, chance) for number in numbers))
            await filing.file_ended_calls(database, BATCH)
            print(f"\r{numbers.stop:,} of {calls:,} calls", end="", file=sys.stderr)
        if url:
            await database.read(lambda db: db.run("ANALYZE"))
        print(file=sys.stderr)


def _searches(calls: int) -> dict[str, dict[str, Any]]:
    """Each filter alone, with a common, a rare and an absent value, and then in combination."""
    middle = FIRST_NS + calls // 2 * SPACING_NS
    common = {
        "caller": "caller-0",
        "end_user": "user-0",
        "tool": "tool-1",
        "outcome": call_pb2.OUTCOME_OK,
        "since_unix_nano": FIRST_NS + SPACING_NS,
        "until_unix_nano": middle,
        "trace_id": trace(calls // 4),
        "conversation_id": f"conversation-{calls // 120}",
    }
    others = [
        ("caller", "caller-48"),
        ("caller", "nobody"),
        ("end_user", "user-7"),
        ("tool", "tool-38"),
        ("tool", "nothing"),
        ("outcome", call_pb2.OUTCOME_DENIED),
        ("outcome", call_pb2.OUTCOME_UNKNOWN),
    ]
    searches: dict[str, dict[str, Any]] = {
        f"{name}={value}": {name: value} for name, value in others
    }
    for size in (0, 1, 2, 3, len(common)):
        for names in itertools.combinations(common, size):
            searches[" + ".join(names) or "no filter"] = {name: common[name] for name in names}
    return searches


def time_pages(site: Site, calls: int) -> dict[str, float]:
    """The median milliseconds of a page, through gRPC, over each search's first five pages."""
    audit, times = site.operator().service(audit_pb2_grpc.AuditStub), {}
    for label, wanted in _searches(calls).items():
        request, samples = audit_pb2.ListRecordsRequest(filter=wanted, page_size=PAGE), []
        for _ in range(5):
            start = time.perf_counter()
            page = audit.ListRecords(request)
            samples.append((time.perf_counter() - start) * 1000)
            request.page_token = page.next_page_token
            for record, name in itertools.product(page.records, ("caller", "tool", "trace_id")):
                assert wanted.get(name) in (None, getattr(record.intent, name)), label
        times[label] = round(statistics.median(samples), 2)
    return times


def measure_verify(site: Site) -> dict[str, Any]:
    """Its resident memory at each quarter of its run shows whether that grows."""
    start, samples = time.perf_counter(), []
    with tempfile.TemporaryFile() as output:
        command = [TOOLCELL, "audit", "verify", "--json"]
        process = psutil.Popen(command, env=site.env, cwd=site.folder, stdout=output)
        while process.poll() is None:
            samples.append(process.memory_info().rss / 2**20)
            time.sleep(0.05)
        output.seek(0)
        report = json.load(output)
    assert report["ok"], report["problems"]
    peaks = [max(samples[: max(1, len(samples) * quarter // 4)]) for quarter in (1, 2, 3, 4)]
    return {
        "entries": report["entries"],
        "seconds": round(time.perf_counter() - start, 1),
        "peak_mib_by_quarter": [round(peak, 1) for peak in peaks],
    }


def measure(calls: int, home: Path | None = None, url: str = "") -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="toolcell-ledger-") as folder:
        home = (home or Path(folder) / "home").absolute()
        start = time.perf_counter()
        asyncio.run(build(home, calls, url))
        built = round(time.perf_counter() - start, 1)
        config = f'[store]\nurl = "{url}"\nkeys = "{home / "keys"}"\n[sandbox]\nwarm = 1\n'
        with serving(folder, config, home=home) as site:
            pages = time_pages(site, calls)
        return {
            "calls": calls,
            "build_seconds": built,
            "file_mib": None if url else round((home / "toolcell.db").stat().st_size / 2**20),
            "page_ms": pages,
            "slowest_page_ms": max(pages.values()),
            "verify": measure_verify(site),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--url", default="", help="an empty PostgreSQL database; default SQLite")
    options = parser.parse_args()
    print(json.dumps(measure(options.calls, options.home, options.url), indent=2))


if __name__ == "__main__":
    main()
