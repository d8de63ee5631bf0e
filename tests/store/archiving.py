"""Writes, reads and verifies archives for the store's tests."""

import time

from toolcell.v1 import archives_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.server.grpc.archives import Archives
from toolcell_runtime.store.archives.reading import open_archives
from toolcell_runtime.store.verification.archives import join
from toolcell_runtime.store.verification.sources import verify_export


async def archive(store, path, before=None, when_written=None):
    """Returns the file, or None if nothing was old enough. `when_written` runs before it counts."""

    async def requests():
        yield archives_pb2.ArchiveLedgerRequest(before_unix_nano=before or time.time_ns())
        if when_written:
            await when_written()
        yield archives_pb2.ArchiveLedgerRequest(stored_as=path.name)

    async for reply in Archives(store.archiver).ArchiveLedger(requests(), Caller("root")):
        with path.open("ab") as file:
            file.write(reply.data)
    return path if path.exists() else None


def alone(site, path):
    return verify_export(path, site.public_keys, [site.outside])


def together(site, *paths, first=1, report=None):
    report = report or site.verify()
    join(report, [(path, alone(site, path)) for path in paths], first)
    return report


def reasons(report):
    return " ".join(problem.reason for problem in report.problems)


def reading(site, *paths):
    return open_archives(paths, site.config(), site.home)
