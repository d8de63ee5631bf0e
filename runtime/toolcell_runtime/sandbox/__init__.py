"""Runs each call in a single-use container that was started ahead of it."""

from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.folders import check_folder
from toolcell_runtime.sandbox.lifecycle import open_pool, open_separate_pool
from toolcell_runtime.sandbox.pool.pool import Pool, PoolStatus
from toolcell_runtime.sandbox.pool.tool_pool import ToolStatus
from toolcell_runtime.sandbox.protocol.sandbox import Sandbox
from toolcell_runtime.sandbox.protocol.workspace import TransferFailed, WorkspaceSandbox
from toolcell_runtime.sandbox.spec import (
    BrokenTool,
    Changes,
    ExecutionResult,
    Job,
    Spec,
    Stream,
    Tunnel,
)

__all__ = [
    "BrokenTool",
    "Changes",
    "ExecutionResult",
    "Job",
    "Pool",
    "PoolStatus",
    "Sandbox",
    "SandboxConfig",
    "Spec",
    "Stream",
    "ToolStatus",
    "TransferFailed",
    "Tunnel",
    "WorkspaceSandbox",
    "check_folder",
    "open_pool",
    "open_separate_pool",
]
