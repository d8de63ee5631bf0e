"""Keeps the runtime in step with its files. A bad change leaves what was in force in force."""

import asyncio
import hashlib
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path

from toolcell import ConfigError, configuration
from toolcell_runtime import images
from toolcell_runtime.app import config as configs
from toolcell_runtime.app.config import Config
from toolcell_runtime.app.watching import Snapshot, snapshot
from toolcell_runtime.calls import CallRunner
from toolcell_runtime.calls.waiting import end_calls_that_cannot_run
from toolcell_runtime.catalog import Catalog
from toolcell_runtime.catalog.grants import unmatched
from toolcell_runtime.catalog.guards import GUARDED_TOOL, Guards
from toolcell_runtime.catalog.loading import load_tools
from toolcell_runtime.catalog.tools import is_built_in
from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.egress import Egress
from toolcell_runtime.policy.rules.checking import RuleCheck, check_rules

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS = 0.5
_SHARE_OF_A_CORE = 0.003
_RETRY_SECONDS = 10.0
_QUIET_SECONDS = 1.0
_READS = 10
_REMOVAL_SECONDS = 2.0
"""How long a tool must stay gone to count as removed: a folder may be in mid-replacement."""


class Reloader:
    pipeline: CallRunner

    def __init__(self, path: Path | None, config: Config, home: Path, *, shared: bool) -> None:
        """A runtime that is not `shared` serves one command, and ends nobody's waiting calls."""
        self._shared = shared
        self._in_force: object = None
        self._removals_due = float("inf")
        self._disabled: set[str] = set()
        self.catalog = Catalog(self.refresh)
        self._egress = Egress(Config())
        self.problem = ""
        self.missing: dict[str, str] = {}
        """The tools and fields that the configuration names and that do not exist."""
        self._rules = RuleCheck()
        self._path = path
        self._config = self._started_with = config
        self._home = home
        self._seen: Snapshot | None = None
        self._last_read: Snapshot = {}
        self._recorded = ""
        self._retry_at = float("inf")
        self._look_seconds = 0.0
        self._checking: asyncio.Task[None] | None = None

    def mask(self, data: bytes) -> bytes:
        return self._egress.mask(data)

    def private_files(self) -> list[Path]:
        """The configuration, secrets and certificates, which no sandbox may be shown."""
        files = [*self._egress.watched_files(), *self.pipeline.policy.watched_files()]
        return [self._path, *files] if self._path else files

    async def load(self, progress: Callable[[str], None] = log.info) -> None:
        # Looking first means that a file changed during the load is loaded again.
        seen = await asyncio.to_thread(self._look)
        try:
            self._path = self._path or configuration.find()
            config = await self._read()
            # Such as a shell leaves while, or after failing, to write it. All rules would go.
            if self._config.model_fields_set and not config.model_fields_set:
                raise SetupError(f"{self._path} has no settings. If that is meant, restart.")
            await self._apply(config, progress)
        finally:
            self._seen = seen

    async def refresh(self) -> None:
        """Reload if anything has changed. Callers at the same moment share one look."""
        if self._seen is not None:
            if not self._checking or self._checking.done():
                self._checking = asyncio.create_task(self._check())
            await asyncio.shield(self._checking)

    def force(self) -> None:
        self._retry_at = 0

    async def watch(self) -> None:
        try:
            while True:
                pause = self._look_seconds / _SHARE_OF_A_CORE
                await asyncio.sleep(max(pause, _SHORTEST_PAUSE_SECONDS))
                # A tool that is disabled must be remembered, or it could escape by a new name.
                if self._disabled != (
                    now := set(self.pipeline.policy.gate.standing.disabled_tools)
                ):
                    self._disabled = now
                    self.force()
                await self.refresh()
                if time.monotonic() >= self._removals_due:
                    self._removals_due = float("inf")
                    await end_calls_that_cannot_run(self.pipeline, of_removed_tools=True)
        finally:
            if self._checking:
                self._checking.cancel()

    async def _check(self) -> None:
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

    async def _read(self) -> Config:
        """A file that is still being written can parse, without its last rules. So wait it out."""
        paths = [self._path] if self._path else []
        for _ in range(_READS):
            before = snapshot(paths)
            if self._seen is not None and before != self._last_read:
                await asyncio.sleep(_QUIET_SECONDS)
            config = await asyncio.to_thread(configs.load, self._path)
            if snapshot(paths) == before:
                self._last_read = before
                return config
        raise SetupError(f"{self._path} keeps changing.")

    def _look(self) -> Snapshot:
        began = time.thread_time()
        paths = [*self.private_files(), *images.watched_files(self._home, self._config.images)]
        if not self._path and (appeared := configuration.find()):
            paths.append(appeared)
        seen = snapshot([*paths, *self._config.tool_folders])
        self._look_seconds = time.thread_time() - began
        return seen

    async def _apply(self, config: Config, progress: Callable[[str], None]) -> None:
        pipeline = self.pipeline
        # What needs a restart keeps its old value everywhere, the ledger's record included.
        kept = self._changed_since_start(config)
        config = config.model_copy(update=kept)
        egress = Egress(config)
        enforce_policy = self.pipeline.policy.prepare(config)
        private = [*self.private_files(), *egress.watched_files(), *pipeline.store.private_paths]
        stored = (await pipeline.store.state.all()).get(GUARDED_TOOL, {})
        guards = {name: Guards.model_validate(record) for name, record in stored.items()}
        self._disabled = disabled = set(pipeline.policy.gate.standing.disabled_tools)
        loaded = await load_tools(
            config,
            egress,
            self._home,
            private,
            progress,
            guards,
            disabled,
            folders_on_host=config.sandbox.engine == "docker",
        )
        rules = await asyncio.to_thread(
            check_rules, config, loaded.contracts, loaded.problems, self._rules
        )
        if rules.errors:
            raise SetupError("\n".join(rules.errors))
        tools = [tool for tool in loaded.tools if tool.name not in rules.withheld]
        problems = loaded.problems | rules.withheld
        missing = rules.warnings | unmatched(config, loaded.contracts.keys() | problems.keys())
        known = {tool.version for tool in self.catalog.tools.values()}
        fresh = [tool for tool in tools if tool.version not in known]
        files = [file for tool in fresh for file in tool.contract.records]
        await pipeline.store.ledger.record_versions([tool.record() for tool in fresh], files)
        await self._record(config)
        await self._remember(guards, loaded.guards)
        await pipeline.policy.revoke_callers_removed_by(config)

        # No await from here on, so that no call sees half of the change.
        for name, problem in problems.items() - self.catalog.problems.items():
            log.warning("%s is not served: %s", name, problem)
        for name, notice in loaded.notices.items() - self.catalog.notices.items():
            log.warning("%s: %s", name, notice)
        for warning in missing.values():
            log.warning("%s", warning)
        self.missing, self._rules = missing, rules
        self._config, self._egress = config, egress
        enforce_policy()
        self.catalog.replace(tools, problems)
        self.catalog.notices, self.catalog.images = loaded.notices, config.images
        pipeline.admission.configure(config.queue)
        pipeline.workspaces.config = config.workspaces
        pipeline.workspaces.drop_stale(self.catalog.tools)
        tools.sort(key=lambda tool: (tool.name != "run_python", not is_built_in(tool.contract)))
        pipeline.pool.serve([tool.spec for tool in tools])
        sections = " and ".join(f"[{name}]" for name in kept)
        self.problem = f"Restart the runtime to apply {sections}." if kept else ""
        if self.problem:
            log.warning("%s", self.problem)
        await self._review_waiting_calls()

    async def _remember(self, before: dict[str, Guards], after: dict[str, Guards]) -> None:
        state = self.pipeline.store.state
        for name, guards in after.items():
            if before.get(name) != guards:
                await state.put(GUARDED_TOOL, name, guards.model_dump(mode="json"), actor="")
        for name in before.keys() - after.keys():
            await state.delete(GUARDED_TOOL, name, actor="")

    async def _review_waiting_calls(self) -> None:
        """Only after a change here, so that a replica that lags ends no newer replica's calls."""
        versions = {tool.version for tool in self.catalog.tools.values()}
        in_force = self._config, versions, set(self.catalog.problems)
        if self._shared and in_force != self._in_force:
            self._in_force = in_force
            self._removals_due = time.monotonic() + _REMOVAL_SECONDS
            await end_calls_that_cannot_run(self.pipeline, of_removed_tools=False)

    async def _record(self, config: Config) -> None:
        """Secrets are named in the configuration, and their files stamped, but never read here."""
        settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"store"})
        if approvals := settings.get("approvals"):
            # A webhook's URL is often its credential.
            settings["approvals"] = {k: v for k, v in approvals.items() if "webhook" not in k}
        if mirror := config.images.debian_mirror:
            settings["images"]["debian_mirror"] = re.sub(r"//[^/]*@", "//", mirror)
        files = snapshot(file for file in self.private_files() if file != self._path)
        details = {
            "settings": settings,
            "files_changed_unix_nano": {name: stamp and stamp[2] for name, stamp in files.items()},
        }
        if (digest := hashlib.sha256(repr(details).encode()).hexdigest()) != self._recorded:
            await self.pipeline.store.ledger.record_event("configuration.loaded", "", details)
            self._recorded = digest

    def _changed_since_start(self, config: Config) -> dict[str, object]:
        """The sections that are read only at start and that `config` changes, as they were."""
        at_start = {name: getattr(self._started_with, name) for name in configs.READ_AT_START}
        return {name: old for name, old in at_start.items() if getattr(config, name) != old}
