"""Parses a tool's requirements.txt. Allows only names and versions, since pip runs on the host."""

import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from toolcell_runtime.core.errors import SetupError

MAX_REQUIREMENTS = 1000
MAX_LINE = 1000

_COMMENT = re.compile(r"(?:^|\s)#.*")
_HASH = re.compile(r"\s--hash[= ](sha(?:256|384|512):[0-9a-fA-F]{64,128})(?!\S)")
# pip takes a name that ends like this for a file, and builds it.
_ARCHIVE = re.compile(
    r"\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.(gz|bz2|xz|lz|lzma))(?![\w.-])", re.IGNORECASE
)


def parse(text: str, path: Path) -> tuple[str, ...]:
    """Returns the requirements, normalised and sorted."""
    found = set()
    parts: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        if whole := "".join(parts).strip():
            try:
                found.add(_rewrite(whole))
            except ValueError as error:
                where = f"{path}:{number - len(parts) + 1}"
                raise SetupError(f"{where}: {whole[:80]!r} {error}") from error
        parts.clear()
        if len(found) > MAX_REQUIREMENTS:
            raise SetupError(f"{path} has over {MAX_REQUIREMENTS} requirements.")
    return tuple(sorted(found))


def _rewrite(line: str) -> str:
    hashes = sorted({value.lower() for value in _HASH.findall(line)})
    line = _HASH.sub("", line).strip()
    if len(line) > MAX_LINE:
        raise ValueError(f"is over {MAX_LINE} characters long.")
    if re.search(r"(^|\s)-", line):
        raise ValueError(
            "has a pip option. Give names and versions only: the operator's pip configuration "
            "chooses the index."
        )
    if re.search(r"[/\\@$]|^\.", line) or _ARCHIVE.search(line):
        raise ValueError("is a URL or a path. Give a name and a version, as in `httpx==0.28.1`.")
    try:
        requirement = Requirement(line)
    except (InvalidRequirement, RecursionError) as error:
        raise ValueError(
            "is not a requirement. Write one a line, as in `httpx==0.28.1`."
        ) from error
    requirement.name = canonicalize_name(requirement.name)
    return " --hash=".join([str(requirement), *hashes])
