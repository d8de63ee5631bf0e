"""Runs an author's code once in a sandbox, so that `toolcell add` can learn what it offers."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolcell import Outcome
from toolcell_runtime.app.config import Config
from toolcell_runtime.catalog.loading import bind_tool
from toolcell_runtime.contracts import Contract
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress import Egress
from toolcell_runtime.images import Program
from toolcell_runtime.sandbox import BrokenTool, open_separate_pool
from toolcell_runtime.sandbox.protocol.sandbox import unprivileged_job

_OUTPUT_CHARACTERS_IN_ERROR = 2000


async def run_once(
    contract: Contract, program: Program, arguments: dict[str, Any], config: Config, home: Path
) -> dict[str, Any]:
    """The tool's result, under the grant and limits that `config` gives it. Raises SetupError."""
    grant = config.grants[contract.name]
    if not (grant.secrets or grant.upstreams):  # Other tools' secrets may be unreadable from here.
        config = config.model_copy(update={"secrets": {}, "upstreams": {}})
    tool = bind_tool(contract, program, config, Egress(config))
    output, broker, limits = bytearray(), tool.egress.open(), tool.spec.limits
    job = unprivileged_job(
        json.dumps(arguments).encode(), limits.time_seconds, limits.output_bytes, output
    )
    async with open_separate_pool(config.sandbox, home, "discovery") as pool:
        try:
            sandbox = await pool.take(tool.spec)
        except BrokenTool as broken:
            raise SetupError(str(broken)) from None
        try:
            ended = await sandbox.run(
                replace(job, secrets=broker.secrets, on_connection=broker.serve)
            )
        finally:
            pool.retire(sandbox)

    def masked(data: bytes) -> str:
        return tool.egress.mask(data).decode(errors="backslashreplace").strip()

    if (outcome := Outcome.from_proto(ended.outcome)) != Outcome.OK:
        lines = [masked(ended.error.encode()) or str(outcome), broker.refusals()]
        if printed := masked(bytes(output))[-_OUTPUT_CHARACTERS_IN_ERROR:]:
            lines += ["Its output ends with:", printed]
        raise SetupError("\n".join(filter(None, lines)))
    try:
        result = json.loads(masked(ended.result))
    except (ValueError, RecursionError):
        result = None
    if not isinstance(result, dict):
        raise SetupError("The sandbox did not answer with a JSON object.")
    return result
