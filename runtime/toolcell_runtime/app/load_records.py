"""What the store keeps of a loaded configuration: its settings, tool versions, guards and rules."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from toolcell_runtime.app.config import Config
from toolcell_runtime.app.config_files import stamps
from toolcell_runtime.catalog import Catalog
from toolcell_runtime.catalog.guards import GUARDED_TOOL, Guards
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules.checking import Fit, RuleCheck
from toolcell_runtime.store import Store

_RULE_IN_FORCE = "rule_in_force"


class LoadRecords:
    """Writes only what has changed since the last load."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._settings_digest = ""

    async def guards(self) -> dict[str, Guards]:
        stored = (await self._store.state.all()).get(GUARDED_TOOL, {})
        return {name: Guards.model_validate(record) for name, record in stored.items()}

    async def save_guards(self, before: dict[str, Guards], after: dict[str, Guards]) -> None:
        changed = {
            name: guards.model_dump(mode="json")
            for name, guards in after.items()
            if before.get(name) != guards
        }
        gone = dict.fromkeys(before.keys() - after.keys())
        await self._store.state.update(GUARDED_TOOL, changed | gone, actor="")

    async def save_versions(self, served: Catalog, catalog: Catalog) -> None:
        fresh = [
            tool
            for name, tool in {**catalog.tools, **catalog.file_tools}.items()
            if not (known := served.find(name)) or known.version != tool.version
        ]
        files = [file for tool in fresh for file in tool.contract.records]
        await self._store.ledger.record_versions([tool.record() for tool in fresh], files)

    async def save_settings(self, config: Config, private_files: Iterable[Path]) -> None:
        """The record names secrets and says when their files changed. It never holds one."""
        settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"store"})
        if approvals := settings.get("approvals"):
            # A webhook's URL is often its credential.
            settings["approvals"] = {k: v for k, v in approvals.items() if "webhook" not in k}
        if mirror := config.images.debian_mirror:
            settings["images"]["debian_mirror"] = re.sub(r"//[^/]*@", "//", mirror)
        files = stamps(private_files)
        details = {
            "settings": settings,
            "files_changed_unix_nano": {name: stamp and stamp[2] for name, stamp in files.items()},
        }
        if (digest := hashlib.sha256(repr(details).encode()).hexdigest()) != self._settings_digest:
            await self._store.ledger.record_event("configuration.loaded", "", details)
            self._settings_digest = digest

    async def rules(self, rules: Iterable[Rule]) -> RuleCheck:
        """The last check of those of `rules` that were in force, unedited, when last served.

        With it, a runtime that starts can tell a new rule that is wrong, which it refuses, from a
        tool that changed under an old rule, which it withholds.
        """
        stored, check = (await self._store.state.all()).get(_RULE_IN_FORCE, {}), RuleCheck()
        for rule in rules:
            if record := stored.get(_key(rule)):
                check.fits[rule] = {
                    tool: Fit(never_matches=False, noted=frozenset(noted))
                    for tool, noted in record["tools"].items()
                }
        return check

    async def save_rules(self, check: RuleCheck) -> None:
        """Leaves out the tools that a rule can never match, since they have no rule to escape."""
        state = self._store.state
        stored = (await state.all()).get(_RULE_IN_FORCE, {})
        for rule, fits in check.fits.items():
            tools = {tool: sorted(fit.noted) for tool, fit in fits.items() if not fit.never_matches}
            if stored.get(_key(rule)) != (record := {"name": rule.name, "tools": tools}):
                await state.put(_RULE_IN_FORCE, _key(rule), record, actor="")
        for key in stored.keys() - map(_key, check.fits):
            await state.delete(_RULE_IN_FORCE, key, actor="")


def _key(rule: Rule) -> str:
    return hashlib.sha256(rule.model_dump_json(exclude_defaults=True).encode()).hexdigest()
