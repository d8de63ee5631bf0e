"""Keeps the runtime in step with its files. A bad change leaves the last good one in force."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from toolcell import ConfigError
from toolcell_runtime.app.config import READ_AT_START, Config
from toolcell_runtime.app.config_files import ConfigFiles, Stamps
from toolcell_runtime.app.load_records import LoadRecords
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot, Upcoming
from toolcell_runtime.calls.webhook import WebhookSettings
from toolcell_runtime.catalog import Catalog
from toolcell_runtime.catalog.grants import unmatched
from toolcell_runtime.catalog.guards import Guards
from toolcell_runtime.catalog.loading import LoadedTools, every_folder, load_tools
from toolcell_runtime.contracts.loading import Loader
from toolcell_runtime.core.caller import WORKSPACE_FILE_TOOLS
from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.credentials.tokens import TokenIssuer
from toolcell_runtime.egress import Egress
from toolcell_runtime.policy import Policy
from toolcell_runtime.policy.rules.checking import RuleCheck, check_rules
from toolcell_runtime.store import Store

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5
_SHARE_OF_A_CORE = 0.003
_RETRY_SECONDS = 10.0
_SLOW_LOAD_SECONDS = 2.0


def snapshot_of(config: Config) -> Snapshot:
    """With no tools yet. Raises SetupError if a rule or the webhook is not valid."""
    webhook = WebhookSettings.of(config.approvals)
    return Snapshot(config, Policy.of(config, config.grants), Catalog(), webhook)


class Reloader:
    """Watches the files, builds a snapshot from them when they change, and puts it in force.

    A runtime that is not `shared` serves one command, so the store does not remember its rules.
    """

    def __init__(
        self, files: ConfigFiles, live: LiveSnapshot, store: Store, *, shared: bool
    ) -> None:
        self.problem = ""
        """Why the files are not all in force. Empty if they are."""
        self._files = files
        self._live = live
        self._store = store
        self._shared = shared
        self._records = LoadRecords(store)
        self._loader = Loader(files.home / "cache")
        self._started_with = files.config
        self._latest = files.config
        """toolcell.toml as it was last read, whether or not it is in force."""
        self._rules: RuleCheck | None = None
        self._seen: Stamps | None = None
        self._retry_at = float("inf")
        self._next_look_at = 0.0
        self._forced = asyncio.Event()
        self._reloading: asyncio.Task[None] | None = None
        live.reload_if_changed = self._reload_if_changed
        live.subscribe(self._on_change)

    async def load(self, progress: Callable[[str], None] = log.info) -> None:
        # Looking first means that a file which changes during the load is loaded again.
        seen = await asyncio.to_thread(self._look)
        try:
            await self._apply(await self._files.read(), progress)
        finally:
            self._seen = seen

    async def load_only_to_list(self) -> None:
        """Loads tools that have no image and so cannot run. The store keeps nothing of them."""
        config, guards = self._files.config, await self._records.guards()
        loaded = await self._load_tools(config, Egress(config), guards, log.info, only_to_list=True)
        in_force = await self._records.rules(config.rules)
        rules = check_rules(config, loaded.contracts, loaded.problems, in_force)
        self._live.replace(replace(self._live.current, catalog=_catalog(config, loaded, rules)))

    def force(self) -> None:
        """Reload now, whether or not a file has changed."""
        self._retry_at = 0
        self._forced.set()

    def on_sighup(self) -> None:
        self._files.note_finished()
        self.force()

    async def watch(self) -> None:
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PAUSE_SECONDS):
                        await self._forced.wait()
                self._forced.clear()
                if await self._is_look_due():
                    await self._reload_if_changed()
        finally:
            if self._reloading:
                self._reloading.cancel()

    async def _is_look_due(self) -> bool:
        """Large tool folders are looked at less often, but a change of settings never waits."""
        if time.monotonic() >= min(self._next_look_at, self._retry_at):
            return True
        try:
            settings = await asyncio.to_thread(self._files.look_at_settings)
        except (ConfigError, OSError):
            return True  # The whole look reports it.
        return not settings.items() <= (self._seen or {}).items()

    async def _reload_if_changed(self) -> None:
        """Those who ask at the same moment share one look at the files."""
        if self._seen is not None:
            if not self._reloading or self._reloading.done():
                self._reloading = asyncio.create_task(self._try_reload())
            await asyncio.shield(self._reloading)

    async def _try_reload(self) -> None:
        try:
            if time.monotonic() < self._retry_at:
                if await asyncio.to_thread(self._look) == self._seen:
                    return
                await asyncio.sleep(0.05)  # An editor may be part-way through saving.
            self._retry_at = float("inf")
            await self.load()
        except Exception as error:
            expected = isinstance(error, ConfigError | RequestError | SetupError)
            if str(error) != self.problem:
                log.error("The change is not in force: %s", error, exc_info=not expected)
            self.problem = str(error)
            # The cause may lie outside the watched files: the engine, the store, a missing secret.
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _look(self) -> Stamps:
        began = time.thread_time()
        seen = self._files.look()
        self._next_look_at = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_A_CORE
        return seen

    def _on_change(self, old: Snapshot, new: Snapshot) -> None:
        # Loading remembers a disabled tool's guards, so that it cannot escape under a new name.
        if old.policy.access.disabled_tools != new.policy.access.disabled_tools:
            self.force()

    async def _apply(self, config: Config, progress: Callable[[str], None]) -> None:
        self._latest = as_read = config
        # What needs a restart keeps its old value everywhere, the ledger's record included.
        at_start = {name: getattr(self._started_with, name) for name in READ_AT_START}
        kept = {name: old for name, old in at_start.items() if getattr(config, name) != old}
        config = config.model_copy(update=kept)
        new, egress = snapshot_of(config), Egress(config)
        use_certificates = self._files.ports.prepare(config.server)
        guards = await self._records.guards()
        meanwhile = TaskSet()
        if self._rules:  # Else nothing is served yet.
            meanwhile.start(self._restrict_early())
        try:
            loaded = await self._load_tools(config, egress, guards, progress)
        finally:
            await meanwhile.cancel()
        in_force = self._rules or await self._records.rules(config.rules)
        rules = await asyncio.to_thread(
            check_rules, config, loaded.contracts, loaded.problems, in_force
        )
        catalog = _catalog(config, loaded, rules)
        await self._records.save_versions(self._live.current.catalog, catalog)
        others = [file for file in self._files.private() if file != self._files.path]
        await self._records.save_settings(config, others)
        await self._records.save_guards(guards, loaded.guards)
        if self._shared and rules != self._rules:
            await self._records.save_rules(rules)
        # A caller that neither configuration has may be new on another replica.
        if removed := self._files.config.callers.keys() - config.callers.keys():
            await TokenIssuer(self._store.state).suspend_removed(removed.__contains__)

        _log_news(self._live.current.catalog, catalog)
        self._files.config, self._files.egress, self._rules = config, egress, rules
        use_certificates()
        # An edit that was made during this load goes on restricting until its own load ends.
        upcoming = self._live.current.upcoming if self._latest != as_read else None
        self._live.replace(replace(new, catalog=catalog, upcoming=upcoming))
        sections = " and ".join(f"[{name}]" for name in kept)
        self.problem = f"Restart the runtime to apply {sections}." if kept else ""
        if self.problem:
            log.warning("%s", self.problem)

    async def _load_tools(
        self,
        config: Config,
        egress: Egress,
        guards: dict[str, Guards],
        progress: Callable[[str], None],
        only_to_list: bool = False,
    ) -> LoadedTools:
        private = [*self._files.private(), *egress.watched_files(), *self._store.private_paths]
        disabled = self._live.current.policy.access.disabled_tools
        return await load_tools(
            self._loader,
            config,
            egress,
            self._files.home,
            private,
            progress,
            guards,
            disabled,
            folders_on_host=config.sandbox.capabilities.host_folders,
            only_to_list=only_to_list,
        )

    async def _restrict_early(self) -> None:
        """Runs beside a load, which takes minutes if it builds an image. It follows later edits."""
        await asyncio.sleep(_SLOW_LOAD_SECONDS)
        checked = None
        while True:
            # The reload that reads the file reports what is wrong with it.
            with suppress(ConfigError, OSError, SetupError):
                if (seen := await asyncio.to_thread(self._files.look_at_settings)) != checked:
                    self._latest = config = await self._files.read()
                    checked = seen
                    upcoming = await asyncio.to_thread(self._upcoming, config)
                    self._live.replace(replace(self._live.current, upcoming=upcoming))
            await asyncio.sleep(_PAUSE_SECONDS)

    def _upcoming(self, config: Config) -> Upcoming:
        """Raises SetupError for a bad rule."""
        policy, loaded = snapshot_of(config).policy, self._loader.load(every_folder(config))
        contracts = {contract.name: contract for contract in loaded.contracts}
        if errors := check_rules(config, contracts, loaded.problems, self._rules).errors:
            raise SetupError(errors[0])
        grants = config.grants.items()
        return Upcoming(policy, frozenset(name for name, each in grants if each.requires_approval))


def _catalog(config: Config, loaded: LoadedTools, rules: RuleCheck) -> Catalog:
    """Leaves out each tool that no longer fits its rules. Raises SetupError for a bad rule."""
    if rules.errors:
        raise SetupError("\n".join(rules.errors))
    in_order = sorted(loaded.tools, key=lambda tool: tool.name)
    tools = {tool.name: tool for tool in in_order if tool.name not in rules.withheld}
    file_tools = {name: tools.pop(name) for name in WORKSPACE_FILE_TOOLS & tools.keys()}
    problems = loaded.problems | rules.withheld
    return Catalog(
        tools=tools,
        file_tools=file_tools,
        problems=problems,
        notices=loaded.notices,
        missing=rules.warnings | unmatched(config, loaded.contracts.keys() | problems.keys()),
        images=config.images,
    )


def _log_news(old: Catalog, new: Catalog) -> None:
    for name, problem in new.problems.items() - old.problems.items():
        log.warning("%s is not served: %s", name, problem)
    for name, notice in new.notices.items() - old.notices.items():
        log.warning("%s: %s", name, notice)
    for warning in new.missing.values():
        log.warning("%s", warning)
