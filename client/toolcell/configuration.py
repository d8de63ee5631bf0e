"""Finds and parses toolcell.toml. The runtime and the orchestrator each check their own part."""

import os
import tomllib
from pathlib import Path
from typing import Any

from toolcell.errors import ConfigError
from toolcell.locations import home

FILE_NAME = "toolcell.toml"
MAX_BYTES = 4 * 1024 * 1024


def find() -> Path | None:
    """TOOLCELL_CONFIG, else the file in the current folder, else the one in the state folder."""
    if named := os.environ.get("TOOLCELL_CONFIG"):
        return Path(named).expanduser().absolute()
    candidates = (Path.cwd() / FILE_NAME, home() / FILE_NAME)
    return next((path for path in candidates if path.exists()), None)


def read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None
