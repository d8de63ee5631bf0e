"""Call tools on a Toolcell runtime."""

from toolcell import installation as _installation  # noqa: F401 (it checks the installation)
from toolcell.async_client import AsyncClient
from toolcell.client import Client
from toolcell.errors import ConfigError, RpcError
from toolcell.locations import home
from toolcell.reports import report
from toolcell.results import Call, Dialect, Event, FileChunk, Outcome, Output, Started, Tool
from toolcell.workspace_files import WorkspaceError
from toolcell.workspaces import AsyncWorkspace, Workspace

__all__ = [
    "AsyncClient",
    "AsyncWorkspace",
    "Call",
    "Client",
    "ConfigError",
    "Dialect",
    "Event",
    "FileChunk",
    "Outcome",
    "Output",
    "RpcError",
    "Started",
    "Tool",
    "Workspace",
    "WorkspaceError",
    "home",
    "report",
]
