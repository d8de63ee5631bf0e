"""Puts an import's folder, secrets and configuration in place: all of them, or none."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from toolcell import configuration, home
from toolcell_cli import config_editing
from toolcell_runtime.contracts.importing.manifest import FILE_NAME
from toolcell_runtime.core.atomic import replacing


def install(
    folder: Path,
    target: Path,
    config: Path,
    changes: config_editing.Table,
    secrets: Mapping[Path, str],
) -> None:
    text = config_editing.edited(config, changes)
    target = target.resolve()
    with ExitStack() as cleanup, ExitStack() as undo:
        for parent in reversed(target.parents):
            if not parent.exists():
                parent.mkdir()
                undo.callback(parent.rmdir)
        # Beside the target, so that a rename can swap them. Hidden folders are not served.
        beside = Path(tempfile.mkdtemp(prefix=".toolcell-add-", dir=target.parent))
        for stack in (cleanup, undo):
            stack.callback(shutil.rmtree, beside, ignore_errors=True)
        shutil.copytree(folder, beside / "new", symlinks=True)
        for path, value in secrets.items():
            if path.exists():
                undo.callback(path.write_bytes, path.read_bytes())
            else:
                undo.callback(path.unlink, missing_ok=True)
            write_secret(path, value)
        if target.exists():
            undo.callback(target.rename(beside / "old").rename, target)
        undo.callback((beside / "new").rename(target).rename, beside / "new")
        if changes:
            # The user has seen all that the file grants: it was trusted, or granted nothing.
            if not config.exists() or changes.keys() != {"tool_folders"}:
                configuration.trust(config, home())
            config_editing.write(config, text)
        undo.pop_all()


def write_secret(path: Path, value: str) -> None:
    """Only the user can read it."""
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if path.exists():
        path.chmod(0o600)
    with replacing(path, 0o600) as file:
        file.write(value.encode())


def files_in(folder: Path) -> list[str]:
    """Leaves out the manifest and Python's caches."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (path.relative_to(folder).as_posix() for path in paths)
    return sorted(name for name in names if name != FILE_NAME and "__pycache__" not in name)
