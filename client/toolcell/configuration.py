"""Finds and parses toolcell.toml. The runtime and the orchestrator each check their own part."""

import hashlib
import os
import tomllib
from pathlib import Path
from typing import Any

from toolcell.errors import ConfigError
from toolcell.locations import home, socket_folder

FILE_NAME = "toolcell.toml"
MAX_BYTES = 4 * 1024 * 1024


def find() -> Path | None:
    """TOOLCELL_CONFIG, else the file in the current folder, else the one in the state folder."""
    if named := os.environ.get("TOOLCELL_CONFIG"):
        return Path(named).expanduser().absolute()
    candidates = (Path.cwd() / FILE_NAME, home() / FILE_NAME)
    return next((path for path in candidates if path.exists()), None)


def is_named() -> bool:
    """Whether the user chose the file, with --config or TOOLCELL_CONFIG."""
    return bool(os.environ.get("TOOLCELL_CONFIG"))


def read(path: Path) -> dict[str, Any]:
    """Parses the file. One that was only found in the current folder must be trusted first."""
    values = _parse(path)
    if path == Path.cwd() / FILE_NAME and not is_named() and not is_trusted(path, home()):
        # The folder may come from anyone, and this file can grant any secret, folder and host.
        reasons = [f"it sets {key}" for key in values if key != "tool_folders"]
        if (home() / FILE_NAME).exists():
            reasons.append("it would replace the one in the state folder")
        if reasons:
            raise ConfigError(
                f"{path} is not trusted yet, and {reasons[0]}. If it is yours, or you have read "
                "it, run `toolcell trust` once in this folder."
            )
    return values


def trust(path: Path, state: Path) -> None:
    """Trusts this file, and any later edit of it, when it is found in the current folder."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    marker = trust_marker(state, path)
    marker.parent.mkdir(exist_ok=True)
    marker.write_bytes(bytes(path))


def is_trusted(path: Path, state: Path) -> bool:
    return path.parent.resolve() == state.resolve() or trust_marker(state, path).exists()


def trust_marker(state: Path, path: Path) -> Path:
    # The folder is resolved and not the file, which could be a link to one that is trusted.
    return state / "trusted" / hashlib.sha256(bytes(path.parent.resolve())).hexdigest()


def note_served(path: Path | None, state: Path) -> None:
    """Records which file the serving runtime uses, or would use if one were created."""
    _served_config_file(state).write_bytes(bytes(path or Path.cwd() / FILE_NAME))


def was_last_served(path: Path | None, state: Path) -> bool:
    """Whether `toolcell serve` last ran from this state folder with this file."""
    record = _served_config_file(state)
    if path is None or not record.exists():
        return False
    return path.resolve() == Path(os.fsdecode(record.read_bytes())).resolve()


def require_served() -> None:
    """Raises ConfigError if the serving runtime uses another toolcell.toml than this command.

    Otherwise this command's rules, limits and tools would be silently ignored.
    """
    wanted, record = find(), _served_config_file(home())
    if not wanted or not record.exists():
        return
    if wanted == home() / FILE_NAME and not is_named():
        return
    served = Path(os.fsdecode(record.read_bytes()))
    # The runtime does not read [agents], so a file with only that is not ignored.
    if wanted.resolve() != served.resolve() and _parse(wanted).keys() - {"agents"}:
        source = f"with {served}" if served.exists() else f"in {served.parent}"
        raise ConfigError(
            f"The runtime that is serving was started {source}, so {wanted} would not apply. "
            "Stop it, run this command without that file, or set TOOLCELL_HOME to keep two apart."
        )


def _served_config_file(state: Path) -> Path:
    return socket_folder(state) / "runtime.config"


def _parse(path: Path) -> dict[str, Any]:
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
