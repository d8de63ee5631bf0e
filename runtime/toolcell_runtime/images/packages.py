"""Parses a tool's lists of Debian and npm packages. Allows only names and versions."""

import re
from pathlib import Path

from toolcell_runtime.core.errors import SetupError

APT_FILE = "apt-packages.txt"
NPM_FILE = "npm-packages.txt"
MAX_PACKAGES = 200

# apt reads a name that ends in "-" as an order to remove it.
_APT = re.compile(r"[a-z0-9][a-z0-9+.-]{0,99}(?<!-)(=[A-Za-z0-9.+:~-]{1,100})?")
_NPM = re.compile(
    r"(@[a-z0-9][\w.-]{0,99}/)?[A-Za-z0-9][\w.-]{0,99}(@[A-Za-z0-9^~<>=*][\w.^~<>=*|+ -]{0,99})?"
    # npm takes a name that ends like this for a file.
    r"(?<!\.tgz)(?<!\.tar)(?<!\.tar\.gz)",
    re.ASCII,
)


def parse_apt(text: str, path: Path) -> tuple[str, ...]:
    return _parse(text, path, _APT, "a Debian package, such as `git`")


def parse_npm(text: str, path: Path) -> tuple[str, ...]:
    return _parse(text, path, _NPM, "an npm package, such as `@scope/name@1.2.3`")


def _parse(text: str, path: Path, pattern: re.Pattern[str], expected: str) -> tuple[str, ...]:
    found = set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (name := re.sub(r"(^|\s)#.*", "", line).strip()):
            continue
        if not pattern.fullmatch(name):
            raise SetupError(
                f"{path}:{number}: {name[:80]!r} is not the name of {expected}. Write one a line, "
                "with no URL, path or option."
            )
        found.add(name)
    if len(found) > MAX_PACKAGES:
        raise SetupError(f"{path} has over {MAX_PACKAGES} packages.")
    return tuple(sorted(found))
