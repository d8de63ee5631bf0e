"""The tools that are served: each a contract, a program and a grant, bound into one version."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from toolcell.v1 import record_pb2
from toolcell_runtime import contracts
from toolcell_runtime.config import Config
from toolcell_runtime.contracts import Contract, Loaded
from toolcell_runtime.contracts.folders import tool_folders
from toolcell_runtime.contracts.handler_source import lost_defaults
from toolcell_runtime.contracts.interface import interface_of
from toolcell_runtime.contracts.loading import BUILT_IN, is_ours
from toolcell_runtime.egress import Egress, Plan
from toolcell_runtime.errors import SetupError
from toolcell_runtime.images import ImagesConfig, Program
from toolcell_runtime.images.recipe import read_program_files
from toolcell_runtime.policy import Grant, granted, wanted
from toolcell_runtime.policy.grants import missing_fallbacks, unreached
from toolcell_runtime.sandbox import Spec, check_folder
from toolcell_runtime.versions import continuity
from toolcell_runtime.versions.guards import Guards, review_guards
from toolcell_runtime.versions.selection import select


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    version: str
    contract: Contract
    program: Program
    grant: Grant
    plan: Plan
    spec: Spec
    grant_json: str
    provenance: record_pb2.Intent
    """The fields that every intent for this version shares."""

    @property
    def method(self) -> str:
        method = self.contract.method
        return f"{method.containing_service.full_name}/{method.name}"

    def record(self) -> record_pb2.ToolVersion:
        return record_pb2.ToolVersion(
            version=self.version,
            tool=self.name,
            contract_digest=self.contract.digest,
            code_digest=self.program.code_digest,
            image=self.program.image,
            files=[file.digest for file in self.contract.records],
            grant_json=self.grant_json,
        )


@dataclass
class Catalog:
    """One object for the life of the runtime. A reload replaces what it holds, all at once."""

    refresh: Callable[[], Awaitable[None]]
    """Reloads now if any file has changed."""
    tools: dict[str, Tool] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)
    images: ImagesConfig = field(default_factory=ImagesConfig)
    by_method: dict[str, Tool] = field(default_factory=dict)
    any_sensitive: bool = False

    def replace(self, tools: list[Tool], problems: dict[str, str]) -> None:
        self.tools = {tool.name: tool for tool in sorted(tools, key=lambda tool: tool.name)}
        self.by_method = {f"/{tool.method}": tool for tool in tools}
        # A tool that is set up but not served still gets calls, and any field may be sensitive.
        self.any_sensitive = bool(problems) or any(tool.contract.has_sensitive for tool in tools)
        self.problems = problems

    def may_be_broken(self, name: str) -> bool:
        """Whether a tool that is not served may only be at fault, rather than removed.

        The problem of a folder that does not load is listed under its path.
        """
        return name in self.problems or any(map(os.path.isabs, self.problems))

    async def what_changed(self, before: record_pb2.ToolVersion, tool: Tool) -> list[str]:
        """What keeps a call that was made to `before` from running on `tool`."""
        return await asyncio.to_thread(
            continuity.what_changed,
            before,
            tool.record(),
            tool.program.source,
            self.images,
            built_in=is_built_in(tool.contract),
        )


def is_built_in(contract: Contract) -> bool:
    return is_ours(contract.folder)


def load_every_contract(config: Config, home: Path) -> Loaded:
    """With the built-in tools that have no grant, which a rule may name though none is served."""
    folders = [BUILT_IN, *config.images.optional_tools(), *config.tool_folders]
    return contracts.load(folders, home / "cache")


def load_contracts(config: Config, home: Path) -> Loaded:
    return _only_wanted(load_every_contract(config, home), config)


def _only_wanted(loaded: Loaded, config: Config) -> Loaded:
    kept = [each for each in loaded.contracts if wanted(each, config, built_in=is_built_in(each))]
    return Loaded(kept, loaded.problems)


@dataclass
class LoadedTools:
    tools: list[Tool]
    problems: dict[str, str]
    """Why each tool or folder that is set up is not served."""
    notices: dict[str, str]
    """What an operator should know about tools that are served."""
    guards: dict[str, Guards]
    """What the store should now remember of the guarded tools."""
    contracts: dict[str, Contract]
    """Of every tool that loads: the served version's, or else the one in its folder."""


async def load_tools(
    config: Config,
    egress: Egress,
    home: Path,
    private: list[Path],
    progress: Callable[[str], None],
    remembered: Mapping[str, Guards],
    disabled: Collection[str],
) -> LoadedTools:
    """`private` lists the files that no sandbox may be shown."""
    every = await asyncio.to_thread(load_every_contract, config, home)
    loaded = _only_wanted(every, config)
    selection = await select(
        loaded.contracts, config.grants, config.tool_folders, config.images, home, progress
    )

    def bind_all() -> LoadedTools:
        tools, problems = {}, loaded.problems | selection.problems
        notices = dict(selection.notices)
        for name, (contract, program) in selection.versions.items():
            try:
                tool = _bind(contract, program, config, egress)
                _check_private(tool, selection.origins.get(name, contract.folder), private)
                if config.sandbox.engine == "docker":  # Elsewhere they are not this host's.
                    for _, source in tool.spec.folders:
                        check_folder(source, [home, *private])
                tools[name] = tool
            except SetupError as error:
                problems[name] = str(error)
        for name in tools.keys() & problems.keys():  # It is served from its accepted copy.
            notices[name] = f"The accepted version is served. In its folder: {problems.pop(name)}"

        guards = {
            name: Guards.of(tool.contract, selection.origins.get(name))
            for name, tool in tools.items()
            if not is_built_in(tool.contract)
        }
        review = review_guards(guards, remembered, config, disabled, _folders_of(config))
        for name in review.problems:
            del tools[name]
        for name in review.still_waiting:
            grant = tools[name].grant.model_copy(update={"requires_approval": True})
            tools[name] = replace(tools[name], grant=grant)
        notices = (
            unreached(config, tools)
            | missing_fallbacks(config, tools)
            | notices
            | review.still_waiting
        )
        problems |= review.problems
        known = {each.name: each for each in every.contracts}
        known |= {name: contract for name, (contract, _) in selection.versions.items()}
        return LoadedTools(list(tools.values()), problems, notices, review.remembered, known)

    return await asyncio.to_thread(bind_all)


def _folders_of(config: Config) -> set[Path]:
    folders = set()
    for named in config.tool_folders:
        with contextlib.suppress(SetupError, OSError):  # Loading has reported it.
            folders.update(tool_folders(named))
    return folders


def _check_private(tool: Tool, folder: Path, private: list[Path]) -> None:
    """A secret, key or store kept in a tool's folder would be sent along with its code."""
    root = folder.resolve()
    inside = [file.relative_to(root) for file in map(Path.resolve, private) if root in file.parents]
    if not inside:
        return
    for name in read_program_files(tool.contract.folder, tool.contract.options):
        if any(Path(name).is_relative_to(file) for file in inside):
            raise SetupError(
                f"{folder / name} is a secret or another private file of Toolcell's, and would be "
                f"sent to {tool.name} with its code. Move it out of the tool's folder."
            )


def _bind(contract: Contract, program: Program, config: Config, egress: Egress) -> Tool:
    built_in = is_built_in(contract)
    grant, limits = granted(contract, config, config.limits, built_in=built_in)
    if problems := lost_defaults(contract):
        raise SetupError("\n".join(problems))
    plan = egress.plan(grant)
    # How many are kept warm, and whether the grant is pinned, change nothing about a call.
    terms = grant.model_dump(mode="json", exclude={"pin", "min_warm"}, exclude_defaults=True)
    terms |= {"limits": limits.model_dump(), **plan.description}
    grant_json = json.dumps(terms, sort_keys=True)
    parts = [contract.name, contract.digest, program.code_digest, program.image, grant_json]
    version = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
    spec = Spec(
        tool=contract.name,
        version=version,
        program=program,
        limits=limits,
        folders=tuple(sorted(grant.folders.items())),
        ports=plan.ports,
        environment=(*sorted(grant.environment.items()), *plan.environment),
        min_warm=grant.min_warm,
        interface=interface_of(contract.request, contract.response),
    )
    provenance = record_pb2.Intent(
        tool_version=version,
        contract_digest=contract.digest,
        code_digest=program.code_digest,
        image=program.image,
        limits=limits.to_proto(),
    )
    return Tool(
        contract.name, version, contract, program, grant, plan, spec, grant_json, provenance
    )
