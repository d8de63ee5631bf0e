"""Who may call what, what a tool is granted, and what waits for a person."""

from toolcell_runtime.policy.caller import Caller
from toolcell_runtime.policy.config import Grant, PolicyConfig
from toolcell_runtime.policy.grants import NotGranted, granted, unmatched
from toolcell_runtime.policy.policy import Policy

__all__ = ["Caller", "Grant", "NotGranted", "Policy", "PolicyConfig", "granted", "unmatched"]
