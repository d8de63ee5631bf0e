"""The blocking steps of storing one blob: cutting it into chunks, and writing those it lacks."""

import hmac
import json
from collections.abc import Iterator, Mapping, Sequence

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store.blobs import index
from toolcell_runtime.store.blobs.backends import Backend
from toolcell_runtime.store.blobs.chunking import chunks_of
from toolcell_runtime.store.blobs.reading import context_of
from toolcell_runtime.store.drivers import indexed
from toolcell_runtime.store.keys import BodyKeys

BATCH_BYTES = 8 * MIB


class Upload:
    """The blocking steps of one `put`: cutting each batch of chunks, in order, and writing it."""

    def __init__(self, files: Files, caller: Caller, keys: BodyKeys, backend: Backend) -> None:
        self.cut_bytes = 0
        self._files = files
        self._keys = keys
        self._backend = backend
        # From the owner, so that nobody shares another's chunks or learns what they hold. From the
        # current key, so that new data never depends on a key that may be retired.
        owner = indexed(caller.name), indexed(caller.person)
        self._secret = keys.derive(f"chunks of {json.dumps(owner)}")
        self._gmac = AESGCM(hmac.digest(self._secret, b"gmac", "sha256"))
        self._uncut = chunks_of(files, int.from_bytes(hmac.digest(self._secret, b"", "sha256")[:7]))

    def cut_batch(self) -> list[tuple[int, index.Chunk]]:
        """Each chunk, with its offset in the files."""
        batch, enough = [], self.cut_bytes + BATCH_BYTES
        for data in self._uncut:
            chunk = index.Chunk(index.new_id(), self._digest(data), len(data))
            batch.append((self.cut_bytes, chunk))
            self.cut_bytes += len(data)
            if self.cut_bytes >= enough:
                break
        return batch

    def write_batch(self, batch: Sequence[tuple[int, index.Chunk]], ids: Sequence[str]) -> None:
        """`ids` are those that the index gave, which differ for the chunks that it had already."""
        places = {id_: (at, chunk.size) for id_, (at, chunk) in zip(ids, batch, strict=True)}
        # A listed chunk may be absent: its writer may be slow or dead, or the store restored.
        listed = places.keys() - {chunk.id for _, chunk in batch}
        for chunk_id in self._backend.present(list(listed)) if listed else ():
            del places[chunk_id]
        if places:
            self._backend.write(_SealedChunks(self._files, places, self._keys))

    def _digest(self, data: memoryview) -> bytes:
        """A keyed hash that is ten times as quick as an HMAC of all the bytes.

        Without the key, two chunks get the same GMAC with a chance below 2**-110. The nonce can be
        fixed because no GMAC is ever stored or shown, only its HMAC.
        """
        return hmac.digest(self._secret, self._gmac.encrypt(bytes(12), b"", data), "sha256")


class _SealedChunks(Mapping[str, bytes]):
    """Reads and encrypts each chunk when it is asked for, so that a batch need not be in memory."""

    def __init__(self, files: Files, places: dict[str, tuple[int, int]], keys: BodyKeys) -> None:
        self._files = files
        self._places = places
        self._keys = keys

    def __getitem__(self, chunk_id: str) -> bytes:
        return self._keys.seal(self._files.read(*self._places[chunk_id]), context_of(chunk_id))

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
