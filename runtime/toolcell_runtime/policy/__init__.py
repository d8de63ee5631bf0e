"""Who may call what, what a tool is granted, and what waits for a person."""

from toolcell_runtime.policy.caller import Caller

__all__ = ["Caller"]
