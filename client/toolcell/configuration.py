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
    """Whether the file was named, by --config or TOOLCELL_CONFIG, and not merely found."""
    return bool(os.environ.get("TOOLCELL_CONFIG"))


def read(path: Path) -> dict[str, Any]:
    values = _parse(path)
    if path == Path.cwd() / FILE_NAME and not is_named() and not is_trusted(path, home()):
        # The folder may be a stranger's, and this file can hand out any secret, folder and host.
        powers = [f"it sets {key}" for key in values if key != "tool_folders"]
        if (home() / FILE_NAME).exists():
            powers.append("it would replace the one in the state folder")
        if powers:
            raise ConfigError(
                f"{path} is not trusted yet, and {powers[0]}. If it is yours, or you have read it, "
                "run `toolcell trust` once in this folder."
            )
    return values


def trust(path: Path, state: Path) -> None:
    """From now on, obey this file when it is found in the current folder, whatever it says."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    mark = trust_mark(state, path)
    mark.parent.mkdir(exist_ok=True)
    mark.write_bytes(bytes(path))


def is_trusted(path: Path, state: Path) -> bool:
    return path.parent.resolve() == state.resolve() or trust_mark(state, path).exists()


def trust_mark(state: Path, path: Path) -> Path:
    # The folder is resolved and not the file, which could be a link to one that is trusted.
    return state / "trusted" / hashlib.sha256(bytes(path.parent.resolve())).hexdigest()


def note_served(path: Path | None, state: Path) -> None:
    """Say which file the serving runtime obeys, or will once it appears in its folder."""
    _served_note(state).write_bytes(bytes(path or Path.cwd() / FILE_NAME))


def was_last_served(path: Path | None, state: Path) -> bool:
    """Whether `toolcell serve` last ran from this state folder with this file."""
    note = _served_note(state)
    if path is None or not note.exists():
        return False
    return path.resolve() == Path(os.fsdecode(note.read_bytes())).resolve()


def require_served() -> None:
    """Refuse to use the serving runtime in place of the file that was named or is at hand.

    That file's rules, limits and tools would otherwise be ignored without a word.
    """
    mine, note = find(), _served_note(home())
    if not mine or not note.exists():
        return
    if mine == home() / FILE_NAME and not is_named():
        return
    served = Path(os.fsdecode(note.read_bytes()))
    # Agents are no concern of the runtime's.
    if mine.resolve() != served.resolve() and _parse(mine).keys() - {"agents"}:
        source = f"with {served}" if served.exists() else f"in {served.parent}"
        raise ConfigError(
            f"The runtime that is serving was started {source}, so {mine} would not apply. "
            "Stop it, run this command without that file, or set TOOLCELL_HOME to keep two apart."
        )


def _served_note(state: Path) -> Path:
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
