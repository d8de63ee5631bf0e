"""Refuses to load when `toolcell` and `toolcell-client` are installed at different versions.

Both distributions hold this package, so whichever came last has overwritten the other's files.
"""

import os
import sys
from contextlib import suppress


def _installed_versions() -> dict[str, str]:
    # This reads folder names because importing importlib.metadata would slow every command.
    versions: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.startswith("toolcell") and entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    versions.setdefault(name, version)
    return versions


_versions = _installed_versions()
_whole, _client = _versions.get("toolcell"), _versions.get("toolcell_client")
if _whole and _client and _whole != _client:
    raise ImportError(
        f"toolcell {_whole} and toolcell-client {_client} are both installed, and they share "
        "files. Run `pip uninstall toolcell toolcell-client`, then install only one: toolcell "
        "includes the client."
    )
