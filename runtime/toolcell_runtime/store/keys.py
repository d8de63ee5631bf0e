"""The keys folder: body keys that encrypt, and a signing key for checkpoints."""

import fcntl
import hmac
import itertools
import os
import re
import secrets
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from toolcell_runtime.core.errors import ErrorCode, RequestError, SetupError

BODY_KEYS = "body.keys"
SIGNING_KEY = "signing.pem"
PUBLIC_KEYS = "public.pem"

PublicKeys = Mapping[str, Ed25519PublicKey]
"""By id."""

_FORMAT = b"\x01"
_ID_BYTES = 8
_SEED_BYTES = 16
_HEADER_BYTES = len(_FORMAT) + _ID_BYTES + _SEED_BYTES
_NONCE_BYTES = 12
# GCM with random nonces is safe for 2^32 messages under one key, which a busy store would pass.
_MESSAGES_PER_SEED = 2**24
_PUBLIC_PEM = re.compile("-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")


def damaged(what: str) -> RequestError:
    return RequestError(ErrorCode.DATA_LOSS, "RECORD_DAMAGED", f"Stored data {what}.")


@lru_cache(256)
def _cipher(key: bytes, header: bytes) -> AESGCM:
    return AESGCM(hmac.digest(key, header, "sha256"))


class BodyKeys:
    """Encrypts stored data with the first key in body.keys, and decrypts with any of them."""

    def __init__(self, folder: Path, retired: Collection[str] = ()) -> None:
        self.path = folder / BODY_KEYS
        self.retired = retired
        self.use(self.read())

    def read(self) -> dict[str, bytes]:
        lines = _read_text(self.path).split()
        if not lines or not all(re.fullmatch("[0-9a-fA-F]{64}", line) for line in lines):
            raise SetupError(f"{self.path} must hold keys of 64 hex digits, one on each line.")
        keys = map(bytes.fromhex, lines)
        return {hmac.digest(key, b"id", "sha256")[:_ID_BYTES].hex(): key for key in keys}

    def use(self, keys: dict[str, bytes]) -> None:
        first = next(iter(keys))
        header = _FORMAT + bytes.fromhex(first) + secrets.token_bytes(_SEED_BYTES)
        self.keys = keys
        self._sealing = header, _cipher(keys[first], header), itertools.count()

    def derive(self, purpose: str) -> bytes:
        """A secret that changes with the first key, and does not reveal it."""
        return hmac.digest(next(iter(self.keys.values())), f"derive {purpose}".encode(), "sha256")

    def seal(self, plain: bytes, context: bytes) -> bytes:
        header, cipher, count = self._sealing
        if next(count) == _MESSAGES_PER_SEED:
            self.use(self.keys)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return b"".join((header, nonce, cipher.encrypt(nonce, plain, context)))

    def open(self, sealed: bytes, context: bytes) -> bytes | None:
        """None if its key has been retired."""
        header = sealed[:_HEADER_BYTES]
        key_id = header[len(_FORMAT) :][:_ID_BYTES].hex()
        # Another replica may have started to use a rotated key before we loaded it.
        if not (key := self.keys.get(key_id) or self.read().get(key_id)):
            if key_id in self.retired:
                return None
            raise damaged(f"is encrypted with the body key {key_id}, which is not in {BODY_KEYS}")
        rest = memoryview(sealed)[_HEADER_BYTES:]
        try:
            return _cipher(key, header).decrypt(rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], context)
        except (InvalidTag, ValueError):
            raise damaged("has been changed since it was written") from None


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw()).digest()[:_ID_BYTES].hex()


def public_pem(key: Ed25519PublicKey) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, form).decode()


def signature_flaw(keys: PublicKeys, key: str, signature: str, message: bytes) -> str:
    """What is wrong with the signature, or "" if nothing is."""
    if key not in keys:
        return f"is signed by the key {key}, which is not among the public keys given"
    try:
        keys[key].verify(bytes.fromhex(signature), message)
    except InvalidSignature:
        return "has a wrong signature"
    return ""


def read_signing_key(folder: Path) -> Ed25519PrivateKey:
    path = folder / SIGNING_KEY
    try:
        key = serialization.load_pem_private_key(_read_text(path).encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise SetupError(f"{path} must be an Ed25519 private key in PEM, with no passphrase.")
    return key


def read_public_keys(path: Path) -> dict[str, Ed25519PublicKey]:
    try:
        blocks = _PUBLIC_PEM.findall(_read_text(path))
        found = [serialization.load_pem_public_key(block.encode()) for block in blocks]
    except (ValueError, UnsupportedAlgorithm):
        found = []
    keys = [key for key in found if isinstance(key, Ed25519PublicKey)]
    if not keys or len(keys) < len(found):
        raise SetupError(f"{path} must hold Ed25519 public keys in PEM.")
    return {key_id(key): key for key in keys}


def trusted_keys(folder: Path) -> dict[str, Ed25519PublicKey]:
    return read_public_keys(folder / PUBLIC_KEYS)


def make_missing(folder: Path) -> None:
    """Leaves a complete folder untouched, since it may be a read-only mount."""
    if (folder / BODY_KEYS).exists() and (folder / SIGNING_KEY).exists():
        return
    with _locked(folder):
        if not (folder / BODY_KEYS).exists():
            _add_body_key(folder)
        if not (folder / SIGNING_KEY).exists():
            _replace_signing_key(folder)


def rotate_body_key(folder: Path) -> str:
    """Returns the new key's id."""
    BodyKeys(folder)  # Raises if the present file is missing or damaged.
    with _locked(folder):
        _add_body_key(folder)
    return next(iter(BodyKeys(folder).keys))


def rotate_signing_key(folder: Path) -> str:
    """Returns the new key's id. The old private key is destroyed, and its public key kept."""
    old = read_signing_key(folder).public_key()
    with _locked(folder):
        _add_public_key(folder, old)
        return _replace_signing_key(folder)


def _add_body_key(folder: Path) -> None:
    path = folder / BODY_KEYS
    _write(path, f"{secrets.token_hex(32)}\n{_read_text(path) if path.exists() else ''}")


def _replace_signing_key(folder: Path) -> str:
    key = Ed25519PrivateKey.generate()
    _add_public_key(folder, key.public_key())
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    _write(folder / SIGNING_KEY, pem.decode())
    return key_id(key.public_key())


def _add_public_key(folder: Path, key: Ed25519PublicKey) -> None:
    path = folder / PUBLIC_KEYS
    keys = (read_public_keys(path) if path.exists() else {}) | {key_id(key): key}
    _write(path, "".join(map(public_pem, keys.values())))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise SetupError(f"Cannot write keys to {folder}: {error.strerror}.") from None


def private(path: str, flags: int) -> int:
    """An opener for files that only this user may read."""
    return os.open(path, flags, 0o600)


def _write(path: Path, text: str) -> None:
    """Not `atomic.replacing`, which would give a new key the old file's permissions."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)  # With "x", so that a link left here is never followed.
    with open(draft, "x", opener=private) as file:
        if os.geteuid() == 0:
            _keep_readable(file.fileno(), path)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _keep_readable(draft: int, path: Path) -> None:
    """Gives a file that root writes to the owner of the one it replaces, or else of its folder."""
    old = (path if path.exists() else path.parent).stat()
    os.fchown(draft, old.st_uid, old.st_gid)
    if old.st_uid == 0 and old.st_gid != 0:  # The runtime reads root's keys through its group.
        os.fchmod(draft, 0o600 | old.st_mode & stat.S_IRGRP)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text.") from None
