"""Stores and calls for the store's tests."""

import asyncio
import json
import secrets
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from toolcell.v1 import audit_pb2, call_pb2, record_pb2
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.store import StoreConfig, keys, open_store
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.verification.sources import verify_store

ODD = "a\x00b \\x00 %s ? ' \" é 😀 \u202e\r\n"


@dataclass
class Site:
    home: Path
    url: str

    def config(self, **settings):
        return StoreConfig(
            **{
                "url": self.url,
                "keys": self.home / "keys",
                "checkpoint_file": self.outside,
                # Longer than any test, so that neither timer decides a result.
                "checkpoint_seconds": 3600,
                "lease_seconds": 3600,
                **settings,
            }
        )

    def open(self, **settings):
        return open_store(self.config(**settings), self.home)

    @property
    def public_keys(self):
        return keys.trusted_keys(self.home / "keys")

    @property
    def outside(self):
        return self.home / "checkpoints.jsonl"

    def verify(self, outside=True, **options):
        body_keys = keys.BodyKeys(self.home / "keys")
        files = [self.outside] if outside else []
        return verify_store(driver_for(self.url), self.public_keys, files, body_keys, **options)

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


async def exported(store, path, bodies=False, **wanted):
    request = audit_pb2.ExportLedgerRequest(filter=wanted, bodies=bodies)
    path.write_bytes(
        b"".join([part.data async for part in Audit(store.audit).ExportLedger(request, None)])
    )
    return path


def first_problem(report):
    assert report.problems, "it verified"
    return report.problems[0].chain, report.problems[0].sequence


async def until(check):
    async with asyncio.timeout(60):
        while not (found := await check()):
            await asyncio.sleep(0.05)
    return found
