"""The tools that are served: each a contract, a program and a grant, bound into one version."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from toolcell.v1 import record_pb2
from toolcell_runtime import contracts, images
from toolcell_runtime.config import Config
from toolcell_runtime.contracts import Contract, Loaded
from toolcell_runtime.contracts.loading import BUILT_IN, is_ours
from toolcell_runtime.egress import Egress, Plan
from toolcell_runtime.errors import SetupError
from toolcell_runtime.images import Program
from toolcell_runtime.policy import Grant, granted, wanted
from toolcell_runtime.sandbox import Spec, check_folder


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
    by_method: dict[str, Tool] = field(default_factory=dict)
    any_sensitive: bool = False

    def replace(self, tools: list[Tool], problems: dict[str, str]) -> None:
        self.tools = {tool.name: tool for tool in sorted(tools, key=lambda tool: tool.name)}
        self.by_method = {f"/{tool.method}": tool for tool in tools}
        # A tool that is set up but not served still gets calls, and any field may be sensitive.
        self.any_sensitive = bool(problems) or any(tool.contract.has_sensitive for tool in tools)
        self.problems = problems


def is_built_in(contract: Contract) -> bool:
    return is_ours(contract.folder)


def load_contracts(config: Config, home: Path) -> Loaded:
    folders = [BUILT_IN, *config.images.optional_tools(), *config.tool_folders]
    loaded = contracts.load(folders, home / "cache")
    kept = [each for each in loaded.contracts if wanted(each, config, built_in=is_built_in(each))]
    return Loaded(kept, loaded.problems)


async def load_tools(
    config: Config, egress: Egress, home: Path, private: list[Path], progress: Callable[[str], None]
) -> tuple[list[Tool], dict[str, str]]:
    """The tools that can be served, and why each of the others cannot."""
    loaded = await asyncio.to_thread(load_contracts, config, home)
    programs = await images.resolve(loaded.contracts, config.images, home, progress)

    def bind_all() -> tuple[list[Tool], dict[str, str]]:
        tools, problems = [], dict(loaded.problems)
        for contract in loaded.contracts:
            try:
                if isinstance(program := programs[contract.name], SetupError):
                    raise program
                tool = _bind(contract, program, config, egress)
                if config.sandbox.engine == "docker":  # Elsewhere they are not this host's.
                    for _, source in tool.spec.folders:
                        check_folder(source, [home, *private])
                tools.append(tool)
            except SetupError as error:
                problems[contract.name] = str(error)
        return tools, problems

    return await asyncio.to_thread(bind_all)


def _bind(contract: Contract, program: Program, config: Config, egress: Egress) -> Tool:
    built_in = is_built_in(contract)
    grant, limits = granted(contract, program, config, config.limits, built_in=built_in)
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
