"""Builds an operation's request from a call's arguments. No argument can change its structure."""

import re
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from exchange import Request
from payloads import encode_body
from styles import escape, joined, pairs
from toolcell_tool import ToolError

_VARIABLE = re.compile(r"\{([^{}/]+)\}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")

_Given = list[tuple[str, dict[str, Any], Any]]
"""Arguments, each with its name, its parameter and its value."""


def build_request(operation: dict[str, Any], arguments: dict[str, Any], base_path: str) -> Request:
    given: dict[str, _Given] = {"path": [], "query": [], "header": [], "cookie": []}
    for argument, parameter in operation["parameters"].items():
        if (value := arguments.get(argument)) is not None or parameter["in"] == "path":
            given[parameter["in"]].append((argument, parameter, value))
    target = base_path + _path(operation, given["path"])
    if query := _query(operation, given["query"]):
        target += f"?{query}"
    headers = {"Accept": operation["response"]["accept"], "User-Agent": "toolcell"}
    headers |= _headers(given["header"], given["cookie"])
    body = None
    if "body" in operation and "body" in arguments:
        headers["Content-Type"], body = encode_body(operation["body"], arguments["body"])
    return Request(operation["method"], target, headers, body)


def _path(operation: dict[str, Any], given: _Given) -> str:
    values = {}
    for argument, parameter, value in given:
        values[parameter["name"]] = written = joined(parameter, value, escape)
        if any(not part.strip(". ") for part in re.split(r"[/\\]", unquote(written))):
            raise ToolError(f'{argument} goes in the path, so it cannot be empty, "." or "..".')
    path: str = _VARIABLE.sub(lambda match: values[unquote(match[1])], operation["path"])
    segments = [unquote(segment) for segment in path.split("/")]
    for other in operation.get("other_paths", ()):
        if all(map(fnmatchcase, segments, unquote(_VARIABLE.sub("?*", other)).split("/"))):
            raise ToolError(f"These arguments make the path of another operation, {other}.")
    return path


def _query(operation: dict[str, Any], given: _Given) -> str:
    names = {each["name"] for each in operation["parameters"].values() if each["in"] == "query"}
    parts = [operation["query"]] if "query" in operation else []
    for argument, parameter, value in given:
        for name, text in pairs(parameter, value):
            # Otherwise an object's key could get around a rule about another argument.
            if name in names and name != parameter["name"]:
                raise ToolError(f"{argument} cannot have the key {name}, which is a parameter.")
            parts.append(f"{escape(name)}={text}")
    return "&".join(parts)


def _headers(given: _Given, cookies: _Given) -> dict[str, str]:
    headers = {}
    for argument, parameter, value in given:
        if _CONTROL.search(text := joined(parameter, value, str)):
            raise ToolError(f"{argument} goes in a header, so it cannot hold a control character.")
        headers[parameter["name"]] = text.encode().decode("latin-1")  # so that UTF-8 is sent
    if cookies:
        headers["Cookie"] = "; ".join(
            f"{parameter['name']}={joined(parameter, value, escape)}"
            for _, parameter, value in cookies
        )
    return headers
