"""Reads the `mcpServers` file that desktop clients use."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from toolcell_cli.add.mcp_servers.source import VARIABLE, Source, expand, without_launcher
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB

MAX_BYTES = 16 * MIB

# A string is matched too, so that nothing inside it is taken for a comment or a comma.
_STRING = r'(?P<string>"(?:[^"\\]++|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[]}}])", re.DOTALL)


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    type: str = ""
    command: str = ""
    args: list[str] = []
    env: dict[str, str | bool] = {}
    env_file: str = Field("", validation_alias="envFile")
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    disabled: bool = False


def read_servers(path: Path) -> dict[str, Source | SetupError | None]:
    """By name: each server, or why it cannot be imported, or None if it is disabled."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SetupError(f"{path} is over {MAX_BYTES // MIB} MiB.")
        document = json.loads(_as_plain_json(data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not JSON: {error}.") from None
    entries = isinstance(document, dict) and (document.get("mcpServers") or document.get("servers"))
    if not (entries and isinstance(entries, dict)):
        raise SetupError(f'{path} has no "mcpServers" object with a server in it.')

    servers: dict[str, Source | SetupError | None] = {}
    for label, entry in entries.items():
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", label).strip("_-")
        if name in servers:
            raise SetupError(f"Two servers in {path} would both be named {name}. Rename one.")
        try:
            servers[name] = _source(name, entry)
        except SetupError as error:
            servers[name] = error
    return servers


def _as_plain_json(text: str) -> str:
    """Turns the comments and trailing commas that VS Code allows into spaces."""
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda found: found["string"] or re.sub(r"\S", " ", found[0]), text)
    return text


def _source(name: str, values: Any) -> Source | None:
    try:
        entry = _Entry.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise SetupError(f"{'.'.join(map(str, error['loc']))} {error['msg']}.".strip()) from None
    if entry.disabled:
        return None
    if entry.type == "sse":
        raise SetupError("It uses the older HTTP+SSE transport. Import its Streamable HTTP URL.")
    if entry.env_file:
        raise SetupError(
            'Its "envFile" is not read. Set those variables in your shell, and list each under '
            '"env" instead, as "NAME": "${NAME}".'
        )
    source = _described_by(name, entry)
    texts = (entry.url, entry.command, *entry.args, *entry.headers.values(), *entry.env.values())
    asked = {found["name"] for text in texts for found in VARIABLE.finditer(str(text))}
    asked |= source.environment.keys() - entry.env.keys()  # docker run -e NAME
    return replace(source, shell_variables=tuple(sorted(asked & os.environ.keys())))


def _described_by(name: str, entry: _Entry) -> Source:
    if entry.url:
        headers = {header: expand(value, {}) for header, value in entry.headers.items()}
        return Source(name, url=expand(entry.url, {}), headers=headers)
    if not entry.command:
        raise SetupError('It has neither a "command" nor a "url".')
    environment = {
        variable: expand(value, {}) if isinstance(value, str) else json.dumps(value)
        for variable, value in entry.env.items()
    }
    command = tuple(expand(word, environment) for word in (entry.command, *entry.args))
    source = without_launcher(Source(name, command, environment=environment))
    if not (source.pip or source.npm or source.image or source.url):
        raise SetupError(
            f"It runs {entry.command} from this machine, which a sandbox cannot see. Name its "
            f"packages instead: toolcell add mcp {name} --pip PACKAGE -- COMMAND."
        )
    return source
