"""Encrypts the bodies and files in an archive, so that they stay erasable outside the store.

A body stays encrypted with its body key, as in the store, and is encrypted again with the key of
the call's end user and the archive's secret, where those exist. Its files are encrypted with the
body's salt. So erasing the person, the secret or the body key destroys the body and its files.
"""

import hmac
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from toolcell_runtime.store.database.chain import SALT_BYTES
from toolcell_runtime.store.keys import damaged

SECRET_CONTEXT = b"archive secret"

_NONCE_BYTES = 12


def body_cipher(person_key: bytes, secret: bytes, commitment: bytes) -> AESGCM:
    return AESGCM(hmac.digest(person_key + secret, b"archived body" + commitment, "sha256"))


def file_cipher(salted_body: bytes) -> AESGCM:
    return AESGCM(hmac.digest(salted_body[:SALT_BYTES], b"archived files", "sha256"))


def seal(cipher: AESGCM, plain: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + cipher.encrypt(nonce, plain, None)


def unseal(cipher: AESGCM, sealed: bytes) -> bytes:
    try:
        return cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        raise damaged("in the archive does not open with this store's keys") from None
