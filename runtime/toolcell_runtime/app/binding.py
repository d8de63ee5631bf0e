"""Binds a state folder to the configuration and the store that it was last served with.

Otherwise a command run in another folder would lift every rule, and a misspelt path would start an
empty store that knows no request_id, revocation or disabled tool.
"""

import json
import os
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from toolcell import ConfigError, configuration
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.app.config import Config, load
from toolcell_runtime.core.atomic import replacing
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store import Store, StoreConfig, schema
from toolcell_runtime.store.drivers import Connection, Driver, Sqlite

FILE_NAME = "served.json"

# Any other key counts as a guard, so that a new one is safe before anybody thinks of it.
_NOT_GUARDS = {"agents", "tool_folders", "images", "queue", "server", "telemetry", "workspaces"}
_SANDBOX_GUARDS = ("engine", "runtime")
_EVENTS = (
    "SELECT event_time, id, data FROM entries WHERE event_time IS NOT NULL"
    " AND (event_time, id) < (?, ?) ORDER BY event_time DESC, id DESC LIMIT 50"
)


@dataclass(frozen=True)
class Binding:
    configuration: str = ""
    """The file, or where one would appear. os.devnull once an operator has chosen to have none."""
    named: bool = False
    """Whether it was named on purpose, and so needs no `toolcell trust`."""
    store_id: str = ""
    store_name: str = ""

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
        with replacing(home / FILE_NAME) as file:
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
    """Refuses a file that was merely found, or none, in place of one with other guards."""
    binding = Binding.of(home)
    if not configuration.is_named() and (lifted := _lifted(binding, path, home)):
        raise _refusal(binding, path, f"its {', '.join(lifted)} would no longer apply")


def check_store(config: StoreConfig, home: Path) -> None:
    """Refuses any other store than the one that was served, before an empty one is made."""
    binding, driver = Binding.of(home), config.driver(home)
    if binding.store_id and (found := _store_id(driver)) != binding.store_id:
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
    if binding.store_id and binding.store_id == _store_id(backup):
        return load(binding.file(home)).store
    return None


async def bind(
    path: Path | None, config: Config, home: Path, store: Store, *, lasting: bool
) -> None:
    """Checks what only the open store can tell, and notes what the state folder now serves.

    A file that is named for one command, and so is not `lasting`, does not displace the guards.
    """
    old, named = Binding.of(home), configuration.is_named()
    if not named and not old.is_to(path):
        # The store may have come from a backup or an earlier release, or its file may be gone.
        served = await store.database.read(_last_served)
        settings = config.model_dump(mode="json", exclude_defaults=True)
        if lifted := sorted(_outline(served) - _outline(settings)):
            raise _refusal(old, path, f"its {', '.join(lifted)} would no longer apply")
        moved = set(served.get("tool_folders", ())) - set(settings.get("tool_folders", ()))
        if moved and await store.ledger.count_pending():
            raise _refusal(old, path, "the calls that wait for approval could lose their tools")
    new = replace(old, store_id=store.id, store_name=store.database.driver.name)
    if lasting or not _lifted(old, path, home):
        file = path or Path.cwd() / configuration.FILE_NAME
        new = replace(new, configuration=str(file), named=named or (old.named and old.is_to(file)))
    if new != old:
        new.save(home)


def adopt(path: Path | None, home: Path) -> None:
    """The next start takes this configuration, or none, and whatever store it names."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    Binding(str(path or os.devnull), named=configuration.is_named()).save(home)


def _lifted(binding: Binding, path: Path | None, home: Path) -> list[str]:
    """The guards of the bound file that `path` drops or changes."""
    if binding.is_to(path) or not (bound := binding.file(home)):
        return []
    new = _guards(configuration.read(path)) if path else {}
    try:
        old = _guards(configuration.read(bound))
    except ConfigError:
        return ["settings"]
    # A [store] of its own could erase bodies, even where the bound file has none.
    return sorted(key for key in {*old, "store"} if old.get(key) != new.get(key))


def _guards(settings: Mapping[str, Any]) -> dict[str, Any]:
    guards = {key: value for key, value in settings.items() if key not in _NOT_GUARDS}
    if isinstance(sandbox := guards.pop("sandbox", None), dict):
        guards |= {f"sandbox.{key}": sandbox.get(key) for key in _SANDBOX_GUARDS}
    return {key: value for key, value in guards.items() if value}


def _outline(settings: Mapping[str, Any]) -> set[str]:
    """Names alone, since another release may have recorded the same values in another form."""
    rules = {f"rule {rule['name']}" for rule in settings.get("rules", ())}
    return rules | (_guards(settings).keys() - {"rules"})


def _last_served(db: Connection) -> Mapping[str, Any]:
    before = 2**63 - 1, 0
    while rows := db.all(_EVENTS, *before):
        for *_, data in rows:
            if (event := Entry.FromString(data).event).kind == "configuration.loaded":
                settings: Mapping[str, Any] = json.loads(event.details_json)["settings"]
                return settings
        before = rows[-1][0], rows[-1][1]
    return {}


def _store_id(driver: Driver) -> str | None:
    if isinstance(driver, Sqlite) and not driver.path.exists():
        return None
    try:
        with closing(driver.connect()) as db:
            return db.value("SELECT id FROM store") if schema.revision(driver, db) else None
    except driver.error as error:
        raise SetupError(f"Cannot open the store ({driver.name}): {error}") from None


def _refusal(binding: Binding, path: Path | None, harm: str) -> SetupError:
    known = Path(binding.configuration).is_file()
    return SetupError(
        f"The store was last served under {binding.configuration if known else 'a configuration'}"
        f", and {f'under {path}' if path else 'with no toolcell.toml'} {harm}. Name that file: "
        f"`toolcell --config {shlex.quote(binding.configuration) if known else 'FILE'} ...`. Or "
        "set TOOLCELL_HOME to keep the two apart. To change over, run `toolcell adopt` here."
    )
