"""Loads the tools that a configuration names, and binds each to its program and grant."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from toolcell.v1 import record_pb2
from toolcell_runtime import contracts
from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.catalog.grants import (
    granted,
    missing_fallbacks,
    script_loophole,
    unreviewed_matches,
    wanted,
)
from toolcell_runtime.catalog.guards import GuardReview, Guards, review_guards
from toolcell_runtime.catalog.selection import Selection, select
from toolcell_runtime.catalog.tools import Tool, is_built_in
from toolcell_runtime.contracts import Contract, Loaded
from toolcell_runtime.contracts.interface import interface_of
from toolcell_runtime.contracts.lint.handlers import lost_defaults
from toolcell_runtime.contracts.loading import BUILT_IN, Loader
from toolcell_runtime.contracts.protos.folders import tool_folders
from toolcell_runtime.core.caller import SCRIPT_TOOL, runs_any_code
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import SCRIPT_PORT
from toolcell_runtime.egress import Egress
from toolcell_runtime.images import Program
from toolcell_runtime.images.recipe import read_program_files
from toolcell_runtime.sandbox import Spec, check_folder

_NOT_IN_SANDBOX = ("requires_approval", "retries", "fallback", "max_concurrency")


def every_folder(config: CatalogConfig) -> list[Path]:
    """Includes the built-in tools that have no grant. A rule may name those too."""
    return [BUILT_IN, *config.images.optional_tools(), *config.tool_folders]


def load_every_contract(config: CatalogConfig, home: Path) -> Loaded:
    return contracts.load(every_folder(config), home / "cache")


def load_contracts(config: CatalogConfig, home: Path) -> Loaded:
    return _only_wanted(load_every_contract(config, home), config)


def _only_wanted(loaded: Loaded, config: CatalogConfig) -> Loaded:
    kept = [each for each in loaded.contracts if wanted(each, config, built_in=is_built_in(each))]
    # Roles and grants that were written for a user's own run_script must not pass to ours.
    if any(problem.startswith(f"{SCRIPT_TOOL} at ") for problem in loaded.problems):
        kept = [each for each in kept if each.name != SCRIPT_TOOL]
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
    """Every tool's contract: the served version's, or else the one in its folder."""


async def load_tools(
    loader: Loader,
    config: CatalogConfig,
    egress: Egress,
    home: Path,
    private: list[Path],
    progress: Callable[[str], None],
    remembered: Mapping[str, Guards],
    disabled: Collection[str],
    *,
    folders_on_host: bool,
    only_to_list: bool = False,
) -> LoadedTools:
    """Loads the contracts, selects each tool's version, binds it and reviews its guards.

    `private` lists the files that no sandbox may be shown.
    """
    every = await asyncio.to_thread(lambda: loader.load(every_folder(config)))
    loaded = _only_wanted(every, config)
    selection = await select(
        loaded.contracts,
        config.grants,
        config.tool_folders,
        config.images,
        home,
        progress,
        only_to_list,
    )

    def bind_and_review() -> LoadedTools:
        bound, problems = _bind_all(selection, config, egress, private, home, folders_on_host)
        problems = loaded.problems | selection.problems | problems
        notices = selection.notices | _take_folder_problems(problems, served=bound)
        guards = _guards_of(bound, selection.origins)
        review = review_guards(guards, remembered, config, disabled, _folders_of(config))
        tools = _apply_review(bound, review)
        notices = unreviewed_matches(config, tools) | missing_fallbacks(config, tools) | notices
        if SCRIPT_TOOL in tools and (loophole := script_loophole(config, disabled)):
            del tools[SCRIPT_TOOL]
            notices[SCRIPT_TOOL] = loophole
        known = [*every.contracts, *(contract for contract, _ in selection.versions.values())]
        return LoadedTools(
            tools=list(tools.values()),
            problems=problems | review.problems,
            notices=notices | review.still_waiting,
            guards=review.remembered,
            contracts={contract.name: contract for contract in known},
        )

    return await asyncio.to_thread(bind_and_review)


def _bind_all(
    selection: Selection,
    config: CatalogConfig,
    egress: Egress,
    private: list[Path],
    home: Path,
    folders_on_host: bool,
) -> tuple[dict[str, Tool], dict[str, str]]:
    """By name, the tools that can be served, and why each other one cannot."""
    tools, problems = {}, {}
    for name, (contract, program) in selection.versions.items():
        try:
            tool = bind_tool(contract, program, config, egress)
            _check_private(tool, selection.origins.get(name, contract.folder), private)
            if folders_on_host:
                for _, source in tool.spec.folders:
                    check_folder(source, [home, *private])
            tools[name] = tool
        except SetupError as error:
            problems[name] = str(error)
    return tools, problems


def _take_folder_problems(problems: dict[str, str], served: Collection[str]) -> dict[str, str]:
    """Turns the problems of tools that are served from their accepted copies into notices."""
    return {
        name: f"The accepted version is served. In its folder: {problems.pop(name)}"
        for name in problems.keys() & served
    }


def _guards_of(tools: Mapping[str, Tool], origins: Mapping[str, Path]) -> dict[str, Guards]:
    return {
        name: Guards.of(tool.contract, origins.get(name))
        for name, tool in tools.items()
        if not is_built_in(tool.contract)
    }


def _apply_review(bound: Mapping[str, Tool], review: GuardReview) -> dict[str, Tool]:
    tools = {name: tool for name, tool in bound.items() if name not in review.problems}
    for name in review.still_waiting:
        grant = tools[name].grant.model_copy(update={"requires_approval": True})
        tools[name] = replace(tools[name], grant=grant)
    return tools


def _folders_of(config: CatalogConfig) -> set[Path]:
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


def bind_tool(contract: Contract, program: Program, config: CatalogConfig, egress: Egress) -> Tool:
    built_in = is_built_in(contract)
    grant, limits = granted(contract, config, built_in=built_in)
    if problems := lost_defaults(contract):
        raise SetupError("\n".join(problems))
    section = f"servers.{grant.server}" if grant.server else f"grants.{contract.name}"
    network = egress.policy_for(grant, section)
    # How many are kept warm, and whether the grant is pinned, change nothing about a call.
    terms = grant.model_dump(mode="json", exclude={"pin", "min_warm"}, exclude_defaults=True)
    terms |= {"limits": limits.model_dump(), **network.description}
    grant_json = json.dumps(terms, sort_keys=True)
    version = _hash(contract.name, contract.digest, program.code_digest, program.image, grant_json)
    shared_name = shared_version = ""
    if contract.options.server:
        shared_name = f"mcp.{contract.options.server}"
    elif grant.server and contract.options.verbatim and not contract.options.signature:
        shared_name = f"api.{grant.server}"
    if shared_name:
        # An imported server's tools share sandboxes, unless they are granted different things.
        given = {key: value for key, value in terms.items() if key not in _NOT_IN_SANDBOX}
        parts = program.code_digest, program.handler, *program.command, program.image
        shared_version = _hash(shared_name, *parts, json.dumps(given, sort_keys=True))
    ports, environment = network.ports, network.environment
    if built_in and runs_any_code(contract.name):  # A script can run in any of their workspaces.
        ports = tuple(dict.fromkeys((*ports, SCRIPT_PORT)))
    if contract.name == SCRIPT_TOOL:
        environment = (*environment, ("TOOLCELL_SCRIPT_PORT", str(SCRIPT_PORT)))
    spec = Spec(
        tool=shared_name or contract.name,
        version=shared_version or version,
        program=program,
        limits=limits,
        folders=tuple(sorted(grant.folders.items())),
        ports=ports,
        environment=(*sorted(grant.environment.items()), *environment),
        min_warm=grant.min_warm,
        built_in=built_in,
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
        contract.name, version, contract, program, grant, network, spec, grant_json, provenance
    )


def _hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
