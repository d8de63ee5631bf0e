"""Binds a state folder to the configuration and the store that it was last served with.

Otherwise a command run in another folder would lift every rule, and a misspelt path would start an
empty store that knows no request_id, revocation or disabled tool.
"""

import json
import os
import shlex
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from toolcell import ConfigError, configuration
from toolcell_runtime.app.config import Config, load
from toolcell_runtime.app.restrictions import restriction_names, restrictions
from toolcell_runtime.core import atomic
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store import Store, StoreConfig, history
from toolcell_runtime.store.drivers import Driver

FILE_NAME = "served.json"


@dataclass(frozen=True)
class Binding:
    configuration: str = ""
    """The file, or where one would appear. os.devnull once an operator has chosen to have none."""
    named: bool = False
    """Whether it was named on purpose, and so needs no `toolcell trust`."""
    store_id: str = ""
    store_name: str = ""
    emptied_unix_nano: int = 0
    """When an operator adopted an empty file, or none, and so gave up the earlier restrictions."""

    @classmethod
    def of(cls, home: Path) -> Self:
        try:
            return cls(**json.loads((home / FILE_NAME).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(
                f"Cannot read {home / FILE_NAME}: {error}. `toolcell adopt` writes it again."
            ) from None

    def save(self, home: Path) -> None:
        with atomic.replacing(home / FILE_NAME) as file:
            file.write(json.dumps(asdict(self)).encode())

    def file(self, home: Path) -> Path | None:
        """The configuration, if it is still there and may be obeyed."""
        path = Path(self.configuration)
        chosen = self.named or configuration.is_trusted(path, home)
        return path if chosen and path.is_file() else None

    def is_to(self, path: Path | None) -> bool:
        bound = self.configuration and Path(self.configuration).resolve()
        return bound == Path(path or os.devnull).resolve()


def operators_configuration(home: Path) -> Path | None:
    """For a command that runs no tool: the file at hand, else the one that was last served."""
    if path := configuration.find():
        check_configuration(path, home)
    return path or Binding.of(home).file(home)


def check_configuration(path: Path | None, home: Path) -> None:
    """Refuses a file, or the lack of one, that would lift restrictions by accident."""
    binding = Binding.of(home)
    if not configuration.is_named() and (lifted := _lifted(binding, path, home)):
        raise _refusal(binding, path, f"its {', '.join(lifted)} would no longer apply")
    if path and _is_empty(path):
        # A failed write leaves such a file. It names no store, so the default one is meant.
        for served in history.settings_since(StoreConfig().driver(home), binding.emptied_unix_nano):
            if lifted := sorted(restriction_names(served)):
                raise SetupError(
                    f"{path} has no settings, so the store's earlier {', '.join(lifted)} would no "
                    "longer apply. Restore the file. If it is meant to be empty, run "
                    f"`toolcell --config {shlex.quote(str(path))} adopt`."
                )


def check_store(config: StoreConfig, home: Path) -> None:
    """Refuses any other store than the one that was served, before an empty one is made."""
    binding, driver = Binding.of(home), config.driver(home)
    if binding.store_id and (found := history.store_id(driver)) != binding.store_id:
        problem = f"{driver.name} is another store" if found else f"{driver.name} holds no store"
        raise SetupError(
            f"The state folder {home} was last served with the store in {binding.store_name}, but "
            f"{problem}. Its request ids, tokens and disabled tools would be forgotten. Correct "
            "store.url, or restore the store from a backup. To leave it behind, run "
            "`toolcell adopt`."
        )


def original_of(backup: Driver, home: Path) -> StoreConfig | None:
    """The settings of this state folder's store, if `backup` is a copy of it."""
    binding = Binding.of(home)
    if binding.store_id and binding.store_id == history.store_id(backup):
        return load(binding.file(home)).store
    return None


async def bind(
    path: Path | None, config: Config, home: Path, store: Store, *, lasting: bool
) -> None:
    """Checks what only the open store can tell, and notes what the state folder now serves.

    A file that is named for one command, and so is not `lasting`, does not displace the bound one.
    """
    old, named = Binding.of(home), configuration.is_named()
    if not named and not old.is_to(path):
        # The store may have come from a backup or an earlier release, or its file may be gone.
        await _check_against_ledger(old, path, config, store)
    new = replace(old, store_id=store.id, store_name=store.database.driver.name)
    if lasting or not _lifted(old, path, home):
        file = path or Path.cwd() / configuration.FILE_NAME
        new = replace(new, configuration=str(file), named=named or (old.named and old.is_to(file)))
    if new != old:
        new.save(home)


def adopt(path: Path | None, home: Path) -> None:
    """The next start takes this configuration, or none, and whatever store it names."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    emptied = time.time_ns() if path is None or _is_empty(path) else 0
    file, named = str(path or os.devnull), configuration.is_named()
    Binding(file, named, emptied_unix_nano=emptied).save(home)


async def _check_against_ledger(
    binding: Binding, path: Path | None, config: Config, store: Store
) -> None:
    served = await store.database.read(history.last_settings)
    settings = config.model_dump(mode="json", exclude_defaults=True)
    if lifted := sorted(restriction_names(served) - restriction_names(settings)):
        raise _refusal(binding, path, f"its {', '.join(lifted)} would no longer apply")
    drops_tools = any(
        set(served.get(key, ())) - set(settings.get(key, ()))
        for key in ("tool_folders", "grants", "upstreams", "secrets")
    )
    if drops_tools and await store.ledger.count_pending():
        raise _refusal(binding, path, "the calls that wait for approval could lose their tools")


def _is_empty(path: Path) -> bool:
    """Whether it is an ordinary file that holds no settings. /dev/null is named on purpose."""
    return path.is_file() and not configuration.read(path)


def _lifted(binding: Binding, path: Path | None, home: Path) -> list[str]:
    """The restrictions of the bound file that `path` drops or changes."""
    if binding.is_to(path) or not (bound := binding.file(home)):
        return []
    new = restrictions(configuration.read(path)) if path else {}
    try:
        old = restrictions(configuration.read(bound))
    except ConfigError:
        return ["settings"]
    # A [store] of its own could erase bodies, even where the bound file has none.
    return sorted(key for key in {*old, "store"} if old.get(key) != new.get(key))


def _refusal(binding: Binding, path: Path | None, harm: str) -> SetupError:
    earlier = binding.configuration
    change = f"{f'under {path}' if path else 'with no toolcell.toml'} {harm}"
    if Path(earlier).is_file():
        return SetupError(
            f"The store was last served under {earlier}, and {change}. Name that file: "
            f"`toolcell --config {shlex.quote(earlier)} ...`. Or set TOOLCELL_HOME to keep the "
            "two apart. To change over, run `toolcell adopt` here."
        )
    is_gone = earlier not in ("", os.devnull)
    source = f"{earlier}, which is gone" if is_gone else "another configuration"
    return SetupError(
        f"The store was last served under {source}, and {change}. If the project has moved here, "
        "or to change over, run `toolcell adopt` here. Otherwise restore that file, or name it "
        "with `toolcell --config FILE ...`."
    )
