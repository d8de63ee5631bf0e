"""Checkpoints: signed chain heads, kept outside the store so that a rewrite can be detected."""

import asyncio
import fcntl
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.store import keys
from toolcell_runtime.store.audit import lines
from toolcell_runtime.store.database.chain import CLOSING_SIGNER, WAS_CLOSED, Head
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.database.keyring import Keyring

_UNSIGNED_DEAD = (
    "SELECT id, sequence, head FROM instances"
    f" WHERE live = 0 AND checkpointed < sequence AND NOT {WAS_CLOSED} AND id <> ?"
)

_log = logging.getLogger(__name__)


class Checkpoints:
    """Signs checkpoints, exports and archives. Checkpoints go to the log, the file and sinks."""

    def __init__(self, database: Database, keyring: Keyring, file: Path | None) -> None:
        self._database = database
        self._keyring = keyring
        self._file = file
        self._sinks: list[Callable[[str], object]] = []
        self._signed = database.chain.head
        self._publishing = asyncio.Lock()

    def send_to(self, sink: Callable[[str], object]) -> None:
        self._sinks.append(sink)

    async def close_chain(self) -> None:
        """Signs that this chain has ended, so that `verify` can tell an addition from a crash."""
        # Through the writer, so that every earlier entry is committed and in the chain's head.
        chain = self._database.chain
        await self._database.write(lambda db: setattr(chain, "closed", True))
        await self.publish(closing=chain.head.sequence > 0)

    async def publish(self, *, closing: bool = False) -> None:
        """Signs this chain if it has grown, and the unsigned chains of instances that died."""
        async with self._publishing:
            chain = self._database.chain
            # Our own head comes from memory, so that an edited store is never signed.
            own = chain.head
            heads = {} if own == self._signed and not closing else {chain.id: own}
            # Our own is published even while the store cannot be read.
            with suppress(RequestError):
                dead = await self._database.query(_UNSIGNED_DEAD, chain.id)
                heads |= {chain_id: Head(*head) for chain_id, *head in dead}
            if not heads:
                return
            signers = {chain.id: CLOSING_SIGNER} if closing else {}
            signed = [
                (self._sign(id_, head, signers.get(id_, chain.id)), head.sequence, id_)
                for id_, head in heads.items()
            ]
            # Sent before it is stored, since a stored checkpoint is never sent again.
            await self._send([line for line, *_ in signed])
            sql = "UPDATE instances SET checkpoint = ?, checkpointed = ? WHERE id = ?"
            await self._database.write(lambda db: db.run_many(sql, signed))
            self._signed = own
            chain.record_heads_next = True

    async def check_file(self) -> None:
        await self._send([])

    def sign_export(self, digest: bytes) -> lines.End:
        key = self._keyring.signing
        end = lines.End(time=int(time.time()), key=keys.key_id(key.public_key()))
        end.signature = key.sign(end.message(digest)).hex()
        return end

    def sign_archive(
        self, number: int, before: int, entries: int, digest: str, remains: str
    ) -> lines.Summary:
        key = self._keyring.signing
        summary = lines.Summary(
            *(self._database.store_id, number, str(before), entries, digest, remains),
            *(int(time.time()), keys.key_id(key.public_key()), ""),
        )
        summary.signature = key.sign(summary.message).hex()
        return summary

    def _sign(self, chain_id: str, head: Head, signer: str) -> str:
        key = self._keyring.signing
        checkpoint = lines.Checkpoint(
            store=self._database.store_id,
            chain=chain_id,
            sequence=head.sequence,
            hash=head.hash.hex(),
            time=int(time.time()),
            signer=signer,
            key=keys.key_id(key.public_key()),
            signature="",
        )
        checkpoint.signature = key.sign(checkpoint.message).hex()
        return lines.encode(checkpoint).decode()

    async def _send(self, checkpoints: list[str]) -> None:
        for line in checkpoints:
            _log.info("checkpoint", extra={"fields": {"checkpoint": line}})
            for sink in self._sinks:
                sink(line)
        if not self._file:
            return
        try:
            await asyncio.to_thread(_append, self._file, "".join(f"{c}\n" for c in checkpoints))
        except OSError as error:
            message = f"Cannot write store.checkpoint_file {self._file}: {error.strerror}."
            if checkpoints:
                _log.error("%s", message)
            raise unavailable("CHECKPOINT_NOT_SENT", message) from None


def _append(path: Path, text: str) -> None:
    with open(path, "ab", buffering=0, opener=keys.private) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size, data = os.fstat(file.fileno()).st_size, text.encode()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)  # Half a line would spoil the next one too.
            raise
        os.fsync(file.fileno())
