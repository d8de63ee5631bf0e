"""The tools that are served: each a contract, a program and a grant, bound into one version."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from toolcell.v1 import record_pb2
from toolcell_runtime.catalog import continuity
from toolcell_runtime.catalog.config import Grant
from toolcell_runtime.contracts import Contract
from toolcell_runtime.contracts.loading import is_ours
from toolcell_runtime.egress import EgressPolicy
from toolcell_runtime.images import ImagesConfig, Program
from toolcell_runtime.sandbox import Spec


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    version: str
    contract: Contract
    program: Program
    grant: Grant
    plan: EgressPolicy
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
