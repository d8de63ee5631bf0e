"""Reads secrets from the runtime's environment and files."""

import json
import os

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.config import MIN_SECRET_CHARACTERS, SecretSource

MAX_SECRET_BYTES = 8 * 1024


def read_secret(name: str, source: SecretSource) -> str:
    where = f"secrets.{name}"
    if source.file is not None:
        try:
            with source.file.open("rb") as file:
                data = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            raise SetupError(f"{where}: cannot read {source.file}: {error.strerror}.") from None
    elif (found := os.environb.get(os.fsencode(source.env or ""))) is not None:
        data = found
    else:
        raise SetupError(f"{where}: the environment variable {source.env} is not set.")
    if len(data) > MAX_SECRET_BYTES:
        raise SetupError(f"{where} is longer than {MAX_SECRET_BYTES} bytes.")
    try:
        value = data.decode(json.detect_encoding(data)).strip()  # PowerShell saves UTF-16
    except UnicodeDecodeError:
        raise SetupError(f"{where} is not UTF-8 text.") from None
    if "\0" in value:
        raise SetupError(f"{where} is not UTF-8 text: it holds a NUL byte.")
    if len(value) < MIN_SECRET_CHARACTERS:
        raise SetupError(
            f"{where} is shorter than {MIN_SECRET_CHARACTERS} characters, so masking it would "
            "garble ordinary output. Use a longer value."
        )
    return value
