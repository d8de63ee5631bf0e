"""The steps of an import: discover the tools, convert them, review, build and install."""

import asyncio
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolcell import configuration, home
from toolcell.v1 import tool_pb2
from toolcell_cli import config_editing, output, tool_versions
from toolcell_cli.add import installing, report
from toolcell_cli.config_editing import Table, merged
from toolcell_runtime import images
from toolcell_runtime.app import config as runtime_config
from toolcell_runtime.app.config import Config
from toolcell_runtime.app.discovery import run_once
from toolcell_runtime.catalog.archive import Archive
from toolcell_runtime.catalog.grants import granted, pin_of
from toolcell_runtime.contracts import Contract, load
from toolcell_runtime.contracts.importing import ImportedTool, to_proto
from toolcell_runtime.contracts.importing.manifest import Manifest, digest_of
from toolcell_runtime.contracts.importing.naming import snake_case
from toolcell_runtime.contracts.loading import BUILT_IN
from toolcell_runtime.contracts.protos.folders import tool_folders
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import Program
from toolcell_runtime.policy.rules.checking import check_rules

_DISCOVERY = "toolcell_discovery"
_DISCOVERY_LIMITS = {"time_seconds": 120, "cpu_seconds": 120}


class Stage:
    """One import in progress. Its files are in `folder` until `install` moves them to `target`."""

    def __init__(self, name: str, target: Path, kind: str, temporary: Path) -> None:
        self.target = target
        self.folder = temporary / "tools" / name
        self.folder.mkdir(parents=True)
        self.config_path = configuration.find() or Path(configuration.FILE_NAME).absolute()
        self._temporary = temporary
        self._kind = kind
        self._snake_name = snake_case(name)
        self._sources: dict[str, str] = {}
        self._values = configuration.read(self.config_path) if self.config_path.exists() else {}
        self.config = self._config_with({})
        self._earlier = Manifest.read(target)
        if target.exists() and (not self._earlier or self._earlier.importer != kind):
            raise output.CommandError(
                f"{target} exists, and `toolcell add {kind}` did not write it. Choose another "
                "name, or another place with --in."
            )
        self._user_files = set[str]()
        if self._earlier:
            self._user_files = {*installing.files_in(target)} - {*self._earlier.files}
        # The code may need them to start. A .proto waits, as only the new tools are to be loaded.
        self._copy_user_files(contracts=False)

    def write(self, files: Mapping[str, str | bytes]) -> None:
        for name, data in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            self._user_files.discard(name)
            path.write_bytes(data.encode() if isinstance(data, str) else data)

    def note_source(self, source: Path) -> None:
        """Has `toolcell check` report when this file is no longer as it was imported."""
        relative = os.path.relpath(source.resolve(), self.target.resolve())
        if relative.startswith(os.pardir):  # Otherwise the copy itself is being imported again.
            self._sources[relative] = digest_of(source)

    def setting(self, section: str, name: str) -> dict[str, Any]:
        """What toolcell.toml now has under [SECTION.NAME]."""
        return dict(self._values.get(section, {}).get(name, {}))

    def secret_path(self, name: str) -> Path:
        return home() / "secrets" / name

    def refuse_to_redirect_credentials(
        self, upstream: str, url: str, given_again: Collection[str] = ()
    ) -> None:
        """Settings are merged, so an upstream's old secrets would go to its new host."""
        old = self.config.upstreams.get(upstream)
        moves = old and urlsplit(old.url)[:2] != urlsplit(url)[:2]
        if old and moves and old.secrets - {*given_again}:
            raise SetupError(
                f"[upstreams.{upstream}] holds a credential for {old.url}, which would be sent to "
                "the new address. Remove that table's credentials, or choose another name."
            )

    def discover(
        self,
        options: tool_pb2.ToolOptions,
        arguments: dict[str, Any],
        *,
        grant: Table | None = None,
        settings: Table | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """Builds the folder's image, and runs the handler or command once in a sandbox."""
        own = merged({"limits": _DISCOVERY_LIMITS}, grant or {}) | {"pin": False}
        changes = merged(settings or {}, {"grants": {_DISCOVERY: own}})
        config = self._config_with(changes, secrets)
        proto = self.folder / f"{_DISCOVERY}.proto"
        proto.write_text(
            to_proto(_DISCOVERY, [ImportedTool(_DISCOVERY, "", {}, None, options)]).text
        )
        try:
            loaded = load([self.folder], home() / "cache")
            if loaded.problems:
                raise SetupError("\n".join(loaded.problems.values()))
            (contract,) = loaded.contracts
            program = self._build(loaded.contracts, config)[_DISCOVERY]
            with output.progress("Discovering") as update:
                update("Looking for its tools, in a sandbox")
                return asyncio.run(run_once(contract, program, arguments, config, home()))
        finally:
            proto.unlink()

    def install(
        self,
        tools: Sequence[ImportedTool],
        *,
        yes: bool,
        grant: Table | None = None,
        settings: Table | None = None,
        secrets: Mapping[str, str] | None = None,
        skipped: Mapping[str, str] | None = None,
    ) -> None:
        """Asks if anything is granted or replaced, and then serves the tools or changes nothing.

        `grant` is each tool's table under [grants], and `settings` the other tables to add.
        """
        secrets, skipped = secrets or {}, dict(skipped or {})
        with output.progress("Reading the present tools"):
            present = load([self.target], home() / "cache").contracts if self._earlier else []
            others = self._other_contracts()
        before = [contract for contract in present if contract.options.verbatim]
        for tool in tools:
            if tool.name in others:
                skipped[tool.name] = (
                    f"there is already a tool of this name, at {others[tool.name].place}"
                )
        with output.progress("Importing") as update:
            update("Writing the contracts")
            contracts = self._convert(tools, before, skipped)
        report.print_skipped(skipped)
        if not contracts:
            raise output.CommandError("No tool could be imported, so nothing was added.")
        self._copy_user_files(contracts=True)
        written = sorted({*installing.files_in(self.folder)} - self._user_files)
        Manifest(importer=self._kind, files=written, sources=self._sources).write(self.folder)

        grants = self._grants(contracts, before, grant or {})
        changes = dict(settings or {}) | ({"grants": grants} if grants else {})
        config = self._config_with(changes, secrets)
        self._check_can_be_served(contracts, others, config)
        replaces = bool(self._earlier) and report.print_changes(
            self.target, self.folder, before, contracts
        )
        grants_more = report.print_grants(self._values, changes, self.config_path)
        grants_more |= report.print_inherited(self._inherited_grants(contracts), self.config_path)
        report.print_secrets([self.secret_path(name) for name in secrets])
        if (replaces or grants_more or secrets) and not yes:
            report.confirm("Go ahead?")

        programs = self._build(contracts, config)
        for contract in contracts:
            is_pinned = self.setting("grants", contract.name).get("pin") is not False
            if contract.name in config.grants and is_pinned:
                pin = pin_of(contract, programs[contract.name]).model_dump()
                grants[contract.name] = {**(grants.get(contract.name) or {}), "pin": pin}
        changes |= {"grants": grants} if grants else {}
        changes |= config_editing.listing(self.target, self.config_path, self.config.tool_folders)
        installing.install(
            self.folder,
            self.target,
            self.config_path,
            changes,
            {self.secret_path(name): value for name, value in secrets.items()},
        )
        tool_versions.wait_for_reload(self.config_path)
        report.print_added(contracts, self.target, self.config_path)

    def _config_with(self, changes: Table, secrets: Mapping[str, str] | None = None) -> Config:
        """The configuration after the changes. New secrets are read from temporary copies."""
        values = merged(self._values, changes)
        copies = {}
        for name, value in (secrets or {}).items():
            copies[str(self.secret_path(name))] = copy = self._temporary / "secrets" / name
            installing.write_secret(copy, value)
        values["secrets"] = {
            name: merged(source, {"file": str(copies[source["file"]])})
            if isinstance(source, dict) and source.get("file") in copies
            else source
            for name, source in values.get("secrets", {}).items()
        }
        return runtime_config.from_values(values, self.config_path)

    def _other_contracts(self) -> dict[str, Contract]:
        folders = [
            folder
            for listed in self.config.tool_folders
            if listed.is_dir()
            for folder in tool_folders(listed)
            if folder.resolve() != self.target.resolve()
        ]
        optional = self.config.images.optional_tools()
        loaded = load([BUILT_IN, *optional, *folders], home() / "cache")
        return {contract.name: contract for contract in loaded.contracts}

    def _convert(
        self, tools: Sequence[ImportedTool], before: list[Contract], skipped: dict[str, str]
    ) -> list[Contract]:
        """Writes the .proto file. A tool that does not load is added to `skipped` and left out."""
        previous = (
            before[0].definitions.files[before[0].method.containing_service.file.name]
            if before
            else None
        )
        if self._earlier and not before and any(self.target.glob("*.proto")):
            raise output.CommandError(
                f"The contract in {self.target} does not load, so its field numbers cannot be "
                "kept. Fix what `toolcell check` reports, or remove the .proto file."
            )
        package = previous.package if previous else f"imported.{self._kind}_{self._snake_name}.v1"
        while wanted := [tool for tool in tools if tool.name not in skipped]:
            conversion = to_proto(package, wanted, previous)
            skipped |= conversion.skipped
            if all(tool.name in skipped for tool in wanted):
                break
            self.write({f"{self._snake_name}.proto": conversion.text})
            loaded = load([self.folder], home() / "cache")
            problems = {name: text.partition(": ")[2] for name, text in loaded.problems.items()}
            for contract in loaded.contracts:
                if invalid := contract.schema_problems():
                    problems[contract.name] = invalid[0]
            if not problems:
                return loaded.contracts
            if not problems.keys() <= {tool.name for tool in wanted}:
                raise SetupError("\n".join(loaded.problems.values()))
            skipped |= problems
        return []

    def _copy_user_files(self, *, contracts: bool) -> None:
        for name in self._user_files:
            if name.endswith(".proto") == contracts:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.target / name, self.folder / name, follow_symlinks=False)

    def _grants(
        self, contracts: list[Contract], before: list[Contract], grant: Table
    ) -> dict[str, Table | None]:
        """Each tool's new grant, and None for that of a tool that is gone, if nobody edited it."""
        written = self._values.get("grants", {})
        names = [contract.name for contract in contracts]
        grants: dict[str, Table | None] = dict.fromkeys(names, grant) if grant else {}
        for gone in {contract.name for contract in before} - set(names):
            if gone in written and written[gone].keys() <= {"pin", *grant}:
                grants[gone] = None
        return grants

    def _inherited_grants(self, contracts: list[Contract]) -> dict[str, Table]:
        """The grants that are there already, and were not given to this version of their tools."""
        inherited: dict[str, Table] = {}
        archive = Archive(home())
        for contract in contracts:
            if not (grant := self.config.grants.get(contract.name)):
                continue
            pin = grant.pin
            if archive.has_pinned_files(contract, pin) if pin else pin is False and self._earlier:
                continue
            inherited[contract.name] = merged(self.setting("grants", contract.name), {"pin": None})
        return inherited

    def _check_can_be_served(
        self, contracts: list[Contract], others: dict[str, Contract], config: Config
    ) -> None:
        unpinned = {
            name: each.model_copy(update={"pin": False}) for name, each in config.grants.items()
        }
        for contract in contracts:
            granted(contract, config.model_copy(update={"grants": unpinned}), built_in=False)
        rules = check_rules(config, others | {each.name: each for each in contracts}, {})
        for contract in contracts:
            if problem := rules.withheld.get(contract.name):
                raise SetupError(f"{problem} Then run this command again.")

    def _build(self, contracts: Sequence[Contract], config: Config) -> dict[str, Program]:
        with output.progress("Building") as update:
            programs = images.build(
                contracts,
                config.images,
                home(),
                lambda step: update(step.replace(f"{_DISCOVERY}: ", "")),
            )
        built = {}
        for name, program in programs.items():
            if isinstance(program, SetupError):
                raise SetupError(str(program).replace(str(self.folder), str(self.target)))
            built[name] = program
        return built
