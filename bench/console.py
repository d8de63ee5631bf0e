"""Fills a store with four weeks of calls, then times the console's pages on it.

    python -m bench.console [--calls 1000000] [--home FOLDER] [--url POSTGRES_URL]

One tool turns slow with a new version, and another fails for an hour. With --home the store is
kept, so that `TOOLCELL_HOME=FOLDER toolcell console` shows it.
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import statistics
import tempfile
import time
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from bench import ledger
from bench.interfaces import console
from bench.timing import timed
from tests.harness import serving
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.store import Store

HOUR = 3600 * 10**9
DAY = 24 * HOUR
LENGTH = 28 * DAY
SLOW_TOOL, SLOW_FOR = "search_orders", 3 * DAY + 7 * HOUR
FAILING_TOOL, FAILED_AGO = "send_email", 9 * HOUR
CALLS_IN_CONVERSATION = 9
# Each tool's median seconds and the host that it reaches, busiest first.
TOOLS = {
    "run_python": (0.18, ""),
    SLOW_TOOL: (0.09, "orders.example.com"),
    "calculate": (0.002, ""),
    "fetch_page": (0.6, "docs.example.com"),
    "query_database": (0.04, "db.example.com"),
    FAILING_TOOL: (0.35, "smtp.example.com"),
    **{
        f"{system}_{action}": (0.03 * (1 + len(system + action) % 7), f"{system}.example.com")
        for system in ("crm", "tickets", "billing", "wiki", "calendar", "drive", "chat")
        for action in ("search", "get", "list", "create", "update")
    },
}
CALLERS = ["support-agent", "sales-agent", "analyst", *(f"service-{n}" for n in range(17))]
_NAMES = ("maria", "chen", "amir", "olga", "tomas", "noor", "kofi", "yuki", "lena", "ravi")


class Weeks:
    """Adds the calls, in the order of time and more of them by day than by night."""

    def __init__(self, calls: int) -> None:
        self._calls = calls
        self._first = 0
        self._begun = asyncio.Lock()

    async def add(self, store: Store, number: int, chance: random.Random) -> None:
        if not self._first:
            await self._begin(store)
        even = self._first + number * LENGTH // self._calls
        arrived = even + _wave(even) - _wave(self._first)
        ago = self._first + LENGTH - arrived
        tool = [*TOOLS][ledger.skewed(chance, len(TOOLS))]
        median, host = TOOLS[tool]
        is_slow = tool == SLOW_TOOL and ago < SLOW_FOR
        intent = record_pb2.Intent(
            call_id=chance.randbytes(16).hex(),
            tool=tool,
            **_conversation(number // CALLS_IN_CONVERSATION),
            time_unix_nano=arrived,
            trace_id=ledger.trace(number),
            span_id=chance.randbytes(8).hex(),
            request_id=f"request-{number}",
            tool_version=_version(tool, is_slow).version,
            limits=ledger.LIMITS,
            decision=record_pb2.Decision(effect=record_pb2.EFFECT_ALLOW),
        )
        body = record_pb2.RequestBody()
        body.request.arguments_json = f'{{"query":"order {number}"}}'
        call = call_pb2.Call(call_id=intent.call_id, tool=tool, outcome=call_pb2.OUTCOME_DENIED)
        if chance.random() > 0.005:
            is_down = tool == FAILING_TOOL and 0 < FAILED_AGO - ago < HOUR
            if chance.random() < (0.8 if is_down else 0.004):
                call.outcome, call.error = call_pb2.OUTCOME_TOOL_ERROR, "The server answered 503."
            else:
                call.outcome, call.result_json = call_pb2.OUTCOME_OK, f'{{"found":{number % 7}}}'
            call.sandbox_id = chance.randbytes(32).hex()
            call.usage.wall_seconds = (
                median * (12 if is_slow else 1) * chance.lognormvariate(0, 0.5)
            )
            call.usage.warm = chance.random() > 0.02
            if host:
                call.connections.add(host=host, port=443, allowed=True)
        await store.ledger.settle(intent, body, call)

    async def _begin(self, store: Store) -> None:
        async with self._begun:
            if self._first:
                return
            versions = [*(_version(tool, False) for tool in TOOLS), _version(SLOW_TOOL, True)]
            await store.ledger.record_versions(versions)
            [(first,)] = await store.database.query("SELECT min(time) FROM calls")
            self._first = first or time.time_ns() - LENGTH


def _wave(at: int) -> int:
    """How far a call is moved from an even spacing, so that most arrive around noon, UTC."""
    return int(0.6 * DAY / math.tau * math.sin(at % DAY / DAY * math.tau))


def _person(number: int) -> str:
    return f"{_NAMES[number % 10]}{number // 10 or ''}@example.com"


@lru_cache(1)
def _conversation(number: int) -> dict[str, str]:
    chance = random.Random(number)
    return {
        "caller": CALLERS[ledger.skewed(chance, len(CALLERS))],
        "end_user": _person(chance.randrange(2000)),
        "conversation_id": chance.randbytes(16).hex(),
    }


@cache
def _version(tool: str, is_slow: bool) -> record_pb2.ToolVersion:
    version = random.Random(f"{tool} {is_slow}").randbytes(32).hex()
    return record_pb2.ToolVersion(version=version, tool=tool, code_digest=version, grant_json="{}")


def _searches() -> list[dict[str, str]]:
    """Every combination of the filters, and then broad filters that no call has together."""
    common = {
        "end_user": _person(0),
        "caller": CALLERS[0],
        "tool": SLOW_TOOL,
        "outcome": "failed",
        "period": "yesterday",
        "slower": "1s",
        "host": "orders.example.com",
    }
    return [
        *(
            {name: common[name] for name in names}
            for size in range(len(common) + 1)
            for names in itertools.combinations(common, size)
        ),
        {"tool": "run_python", "host": "orders.example.com"},
        {"tool": "calculate", "slower": "100ms"},
        {"host": "db.example.com", "slower": "500ms"},
        {"host": "orders.example.com", "outcome": "DENIED"},
        {"outcome": "refused", "slower": "1ms"},
    ]


def time_pages(runtime: Any) -> dict[str, dict[str, float]]:
    """The median milliseconds of three loads of each page, by the kind of page."""
    periods = ("hour", "day", "yesterday", "week", "month")
    conversation = _conversation(0)["conversation_id"]
    person = urlencode({"end_user": _person(0), "caller": CALLERS[0]})
    pages = {
        "overview": [(f"/overview?period={period}", "Overview") for period in periods],
        "a tool": [(f"/tools/{SLOW_TOOL}?period={period}", SLOW_TOOL) for period in periods],
        "calls": [(f"/calls?{urlencode(search)}", "Calls") for search in _searches()],
        "conversations": [
            (f"/conversations?{query}", "Conversations")
            for query in ("", person, f"{person}&period=yesterday")
        ],
        "a timeline": [(f"/timeline?conversation={conversation}", "order 0")],
        "events": [("/events", "Events"), ("/events?kind=token", "Events")],
    }
    with console(runtime) as load:
        return {
            kind: {
                path: round(statistics.median(timed(partial(load, path, shown)) for _ in "123"), 1)
                for path, shown in paths
            }
            for kind, paths in pages.items()
        }


def measure(calls: int, home: Path | None = None, url: str = "") -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory(prefix="toolcell-console-") as folder:
        home = (home or Path(folder) / "home").absolute()
        asyncio.run(ledger.build(home, calls, url, Weeks(calls).add))
        store = f'[store]\nurl = "{url}"\nkeys = "{home / "keys"}"\n' if url else ""
        with serving(folder, f"{store}[sandbox]\nwarm = 1\n", home=home) as runtime:
            return time_pages(runtime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--url", default="", help="an empty PostgreSQL database; default SQLite")
    options = parser.parse_args()
    print(json.dumps(measure(options.calls, options.home, options.url), indent=2))


if __name__ == "__main__":
    main()
