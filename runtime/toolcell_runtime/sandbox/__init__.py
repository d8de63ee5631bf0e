"""Single-use containers, started before the call."""

from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.spec import BrokenTool, Ending, Job, Spec, Tunnel

__all__ = ["BrokenTool", "Ending", "Job", "SandboxConfig", "Spec", "Tunnel"]
