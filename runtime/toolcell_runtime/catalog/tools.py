"""The tools that are served: each a contract, a program and a grant, bound into one version."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from toolcell.v1 import record_pb2
from toolcell_runtime.catalog import continuity
from toolcell_runtime.catalog.config import Grant
from toolcell_runtime.contracts import Contract
from toolcell_runtime.contracts.loading import is_ours
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import not_found
from toolcell_runtime.egress import EgressPolicy
from toolcell_runtime.images import ImagesConfig, Program
from toolcell_runtime.sandbox import Spec


@dataclass(frozen=True, eq=False)
class Tool:
    """One version of a tool, with all that a call to it needs."""

    name: str
    version: str
    contract: Contract
    program: Program
    grant: Grant
    egress: EgressPolicy
    spec: Spec
    grant_json: str
    provenance: record_pb2.Intent
    """The fields that every intent for this version shares."""

    @property
    def method(self) -> str:
        method = self.contract.method
        return f"{method.containing_service.full_name}/{method.name}"

    @property
    def approval_rule(self) -> str:
        """What makes every call of it wait for approval. Empty if nothing does."""
        if self.grant.requires_approval is None:
            return "(contract)" if self.contract.options.requires_approval else ""
        return "(grant)" if self.grant.requires_approval else ""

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


@dataclass(frozen=True, eq=False)
class Catalog:
    """The tools that one configuration serves, and why it does not serve the others."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    """In the order of their names."""
    file_tools: Mapping[str, Tool] = field(default_factory=dict)
    """Those that put, get, list and remove a workspace's files. No list of tools shows them."""
    problems: Mapping[str, str] = field(default_factory=dict)
    """Why each tool or folder that is set up is not served."""
    notices: Mapping[str, str] = field(default_factory=dict)
    """What an operator should know about tools that are served."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """The tools and fields that the configuration names and that do not exist."""
    images: ImagesConfig = field(default_factory=ImagesConfig)

    @cached_property
    def by_method(self) -> dict[str, Tool]:
        return {f"/{tool.method}": tool for tool in self.tools.values()}

    @cached_property
    def any_sensitive(self) -> bool:
        # A tool that is set up but not served still gets calls, and any field may be sensitive.
        return bool(self.problems) or any(t.contract.has_sensitive for t in self.tools.values())

    def find(self, name: str) -> Tool | None:
        return self.tools.get(name) or self.file_tools.get(name)

    def tool_for(self, caller: Caller, name: str) -> Tool:
        """Another caller's tool is refused in the same words as one that does not exist."""
        if not (tool := self.tools.get(name)) or not caller.may_call(name):
            raise not_found("tool", name)
        return tool

    def specs_by_priority(self) -> list[Spec]:
        """In the order in which to keep them warm before any has been called."""
        tools = sorted(
            self.tools.values(), key=lambda t: (t.name != "run_python", not is_built_in(t.contract))
        )
        return list(dict.fromkeys(tool.spec for tool in tools))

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
