"""Stores and calls for the store's tests."""

import asyncio
import json
import secrets
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.store import StoreConfig, open_store
from toolcell_runtime.store.drivers import driver_for

ODD = "a\x00b \\x00 %s ? ' \" é 😀 \u202e\r\n"


@dataclass
class Site:
    home: Path
    url: str

    def config(self, **settings):
        return StoreConfig(**{"url": self.url, "keys": self.home / "keys", **settings})

    def open(self, **settings):
        return open_store(self.config(**settings), self.home)

    def sql(self, statement, *values):
        with closing(driver_for(self.url).connect()) as db:
            if statement.startswith("SELECT"):
                return db.all(statement, *values)
            return db.run(statement, *values)


def asking(arguments=None, sensitive=(), **fields):
    defaults = {
        "call_id": secrets.token_hex(16),
        "tool": "calculate",
        "caller": "ada",
        "time_unix_nano": time.time_ns(),
        "trace_id": secrets.token_hex(16),
    }
    intent = record_pb2.Intent(**defaults | fields)
    request = {
        "tool": intent.tool,
        "arguments_json": json.dumps(arguments or {"expression": "6*7"}),
    }
    return intent, record_pb2.RequestBody(
        request=request, sensitive=sensitive, fingerprint=b"print"
    )


def ended(intent, outcome=call_pb2.OUTCOME_OK, **fields):
    return call_pb2.Call(call_id=intent.call_id, tool=intent.tool, outcome=outcome, **fields)


async def run(store, outcome=call_pb2.OUTCOME_OK, **fields):
    intent, body = asking(**fields)
    await store.ledger.begin(intent, body)
    assert await store.ledger.finish(ended(intent, outcome, result_json='{"value":42}'))
    return intent


async def pending(store, **fields):
    intent, body = asking(**fields)
    await store.ledger.settle(intent, body, ended(intent, call_pb2.OUTCOME_PENDING_APPROVAL))
    return intent


async def until(check):
    async with asyncio.timeout(60):
        while not (found := await check()):
            await asyncio.sleep(0.05)
    return found
