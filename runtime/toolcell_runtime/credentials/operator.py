"""Makes token secrets, and keeps the local operator's in the state folder."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from toolcell_runtime.core.errors import SetupError

_PREFIX = "toolcell_"
_LENGTH = len(_PREFIX) + 64


def new_token() -> str:
    return _PREFIX + secrets.token_hex(32)


def operator_token(home: Path) -> str:
    """The local operator's token, made on first use."""
    path = home / "operator.token"
    if not path.exists():
        # Linked into place whole, since several runtimes can start at once.
        with tempfile.NamedTemporaryFile("w", dir=home) as draft:
            draft.write(new_token() + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    token = path.read_text("utf-8-sig", errors="replace").strip()
    if len(token) != _LENGTH:
        raise SetupError(f"{path} does not hold a token. Delete it, and a new one will be made.")
    return token
