"""Edits toolcell.toml for `toolcell new` and `toolcell add`, keeping its comments and layout."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from toolcell_cli.output import CommandError
from toolcell_runtime.contracts.protos.folders import tool_folders
from toolcell_runtime.core.atomic import replacing

Table = Mapping[str, Any]


def merged(values: Table, changes: Table) -> dict[str, Any]:
    """Tables are merged key by key. None removes a key, and any other value replaces it."""
    result = dict(values)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            old = result.get(key)
            result[key] = merged(old if isinstance(old, Mapping) else {}, value)
        else:
            result[key] = value
    return result


def listing(folder: Path, config: Path, listed: Iterable[Path]) -> Table:
    """The change to `tool_folders` that serves the folder, which need not exist yet."""
    folder, base = folder.resolve(), config.parent.resolve()
    for each in map(Path.resolve, listed):
        if each == folder or (
            each == folder.parent and each.is_dir() and tool_folders(each) != [each]
        ):
            return {}
    entry = folder.relative_to(base) if folder.is_relative_to(base) else folder
    return {
        "tool_folders": [*tomllib.loads(_read(config)).get("tool_folders", ()), entry.as_posix()]
    }


def edited(config: Path, changes: Table) -> str:
    """The file's text with the changes made."""
    text = _read(config)
    plain_text = text.replace("\r\n", "\n")
    document = tomlkit.parse(plain_text)
    _apply(document, changes, depth=0)
    new = document.as_string()
    # With some layouts tomlkit moves other keys into another table.
    if tomllib.loads(new) != merged(tomllib.loads(plain_text), changes):
        raise CommandError(
            f"The layout of {config} does not allow this edit. Write its tables with [headers], "
            "rather than with dotted keys, and try again."
        )
    return new.replace("\n", "\r\n") if "\r\n" in text else new


def write(config: Path, text: str) -> None:
    with replacing(config.resolve(), 0o644) as file:
        file.write(text.encode())


def as_toml(changes: Table) -> str:
    document = tomlkit.document()
    _apply(document, changes, depth=0)
    return document.as_string().strip()


def _read(config: Path) -> str:
    text = config.read_bytes().decode("utf-8-sig") if config.exists() else ""
    return re.sub(r"\r(?!\n)", "\n", text)  # As the runtime reads it.


def _apply(table: Any, changes: Table, depth: int) -> None:
    for key, value in changes.items():
        old = table.get(key)
        if value is None:
            table.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(old, Mapping):
            _apply(old, value, depth + 1)
        elif isinstance(value, Mapping):
            is_inline = depth > 1 or isinstance(table, InlineTable)
            new = tomlkit.inline_table() if is_inline else tomlkit.table()
            _apply(new, value, depth + 1)
            table[key] = new
        elif isinstance(value, list) and isinstance(old, list) and value[: len(old)] == old:
            old.extend(value[len(old) :])
        elif isinstance(value, list) and len(str(value)) > 80 and depth < 3:
            table[key] = array = tomlkit.array().multiline(not isinstance(table, InlineTable))
            array.extend(value)
        elif old != value:
            table[key] = value
