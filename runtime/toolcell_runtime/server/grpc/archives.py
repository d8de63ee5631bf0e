"""The Archives service, which streams an archive to the operator who will keep it."""

from collections.abc import AsyncIterator

from toolcell.v1 import archives_pb2 as api
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.store.archives.archiver import Archiver

_MAX_NAME_CHARACTERS = 255


class Archives:
    descriptor = api.DESCRIPTOR.services_by_name["Archives"]

    def __init__(self, archiver: Archiver) -> None:
        self._archiver = archiver

    async def ArchiveLedger(
        self, requests: AsyncIterator[api.ArchiveLedgerRequest], caller: Caller
    ) -> AsyncIterator[api.ArchiveLedgerResponse]:
        before = (await anext(requests, api.ArchiveLedgerRequest())).before_unix_nano
        if not before:
            raise malformed("The first message must give before_unix_nano.")
        async with self._archiver.planned(before) as archive:
            if not archive:
                return
            async for text in archive.contents():
                for start in range(0, len(text), CHUNK_BYTES):
                    yield api.ArchiveLedgerResponse(data=text[start : start + CHUNK_BYTES])
            written = api.WrittenArchive(number=archive.plan.number, entries=archive.plan.entries)
            yield api.ArchiveLedgerResponse(written=written)
            if not (name := (await anext(requests, api.ArchiveLedgerRequest())).stored_as):
                raise malformed("The second message must give stored_as. Nothing was archived.")
            await self._archiver.put_in_effect(archive, caller.actor, name[:_MAX_NAME_CHARACTERS])
