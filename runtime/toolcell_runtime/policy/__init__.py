"""Who may call what, what a tool is granted, and what waits for a person."""

from toolcell_runtime.policy.caller import Caller
from toolcell_runtime.policy.config import Grant, PolicyConfig
from toolcell_runtime.policy.grants import granted, unmatched, wanted
from toolcell_runtime.policy.identity import REVOKED
from toolcell_runtime.policy.policy import Policy

__all__ = ["REVOKED", "Caller", "Grant", "Policy", "PolicyConfig", "granted", "unmatched", "wanted"]
