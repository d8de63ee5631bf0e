"""Keeps the keys folder and the store in step, so that nothing is written that cannot be read."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store import keys
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection


def used_body_keys(db: Connection) -> set[str]:
    return {key_id for (key_id,) in db.all("SELECT id FROM used_keys WHERE purpose = 'body'")}


def missing_keys(path: Path, missing: Collection[str]) -> SetupError:
    ids = ", ".join(f'"{key_id}"' for key_id in sorted(missing))
    return SetupError(
        f"The store holds data encrypted with a body key that is not in {path}. Point store.keys "
        "at the folder that the other replicas use, or restore it from a backup. If that data is "
        f"meant to be gone, add to [store]: retired_body_keys = [{ids}]"
    )


class Keyring:
    """Holds the keys in use. It refuses a keys folder that cannot decrypt the stored data."""

    signing: Ed25519PrivateKey

    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder
        self._in_use: tuple[object, ...] = ()

    def derive_secret(self, purpose: str) -> bytes:
        """32 bytes that replicas with this signing key share, and that do not reveal the key."""
        derivation = HKDF(SHA256(), 32, salt=None, info=f"toolcell {purpose}".encode())
        return derivation.derive(self.signing.private_bytes_raw())

    async def refresh(self) -> None:
        """Loads rotated keys. The ledger records each new key before it is used."""
        body_keys = self._database.keys
        body, signing = await asyncio.to_thread(
            lambda: (body_keys.read(), keys.read_signing_key(self._folder))
        )
        signing_id = keys.key_id(signing.public_key())
        if self._in_use == (found := (signing_id, *body)):
            return
        current_keys = [
            ("body", next(iter(body)), {}),
            ("signing", signing_id, {"public_key": keys.public_pem(signing.public_key())}),
        ]

        def work(db: Connection) -> set[str]:
            # The row lock stops two replicas with different keys from both being first.
            db.run("UPDATE store SET state_version = state_version")
            if missing := used_body_keys(db) - {*body, *body_keys.retired}:
                return missing
            for purpose, key_id, details in current_keys:
                sql = "INSERT INTO used_keys VALUES (?, ?) ON CONFLICT DO NOTHING"
                if db.run(sql, key_id, purpose):
                    event = {"key": key_id, **details}
                    self._database.chain.append_event(db, f"key.{purpose}", event)
            return set()

        if missing := await self._database.write(work):
            raise missing_keys(body_keys.path, missing)
        body_keys.use(body)
        self.signing, self._in_use = signing, found
