"""What an operator reviews before pinning a tool, and the edit that pins it."""

import difflib
import hashlib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from google.protobuf import text_format
from tomlkit.items import InlineTable

from toolcell_runtime.catalog.config import Pin
from toolcell_runtime.contracts import Contract
from toolcell_runtime.contracts.protos.standard import standard_file
from toolcell_runtime.core.atomic import replacing
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.images.recipe import read_program_files

MAX_SHOWN_BYTES = MIB // 4

Snapshot = Mapping[str, str]
"""One version of a tool as named texts: its contract, its build and its code."""


def snapshot(contract: Contract) -> Snapshot:
    """All that the pin covers of an author's work, and nothing else in the folder."""
    texts = {"(description)": contract.description}
    sources = contract.sources
    for file in contract.files:
        if not standard_file(file.name):
            text = sources.get(file.name) or text_format.MessageToString(file, as_utf8=True)
            texts[f"(contract) {file.name}"] = text
    files = read_program_files(contract.folder, contract.options)
    return texts | {f"./{path}": shown(file.data) for path, file in files.items()}


def shown(data: bytes) -> str:
    if len(data) <= MAX_SHOWN_BYTES and b"\0" not in data:
        return data.decode(errors="backslashreplace")
    digest = hashlib.sha256(data).hexdigest()
    return f"NOT SHOWN, being binary or large: {len(data):,} bytes with SHA-256 {digest}"


def differences(old: Snapshot, new: Snapshot) -> Iterator[tuple[str, str]]:
    """The name and unified diff of each text that differs."""
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            before, after = (side[name].split("\n") if name in side else [] for side in (old, new))
            yield name, "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])


def write_pin(config: Path, tool: str, pin: Pin) -> None:
    """Atomically sets the tool's `pin`, and keeps the file's comments and layout."""
    path = config.resolve()
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = _with_pin(stream.read(), tool, pin)
            newline = "\r\n" if stream.newlines == "\r\n" else "\n"
        with replacing(path) as out:
            out.write(text.replace("\n", newline).encode())
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot edit {path}: {error}. Put this under [grants.{tool}] yourself:\n"
            f"pin = {_inline(pin).as_string()}"
        ) from None


def _with_pin(text: str, tool: str, pin: Pin) -> str:
    document, intended = tomlkit.parse(text), tomllib.loads(text)
    grants: Any = document.get("grants", {})
    if tool in grants:
        grants[tool]["pin"] = _inline(pin)
        text = document.as_string()
    elif isinstance(grants, InlineTable):
        grants[tool] = {"pin": _inline(pin)}
        text = document.as_string()
    else:
        text += f"\n[grants.{tool}]\npin = {_inline(pin).as_string()}\n"
    # With some layouts tomlkit moves other keys into another table.
    intended.setdefault("grants", {}).setdefault(tool, {})["pin"] = pin.model_dump()
    if tomllib.loads(text) != intended:
        raise ValueError("its layout does not allow it")
    return text


def _inline(pin: Pin) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(pin.model_dump())
    return table
