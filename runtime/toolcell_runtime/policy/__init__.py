"""Decides who a request is from and whether their call may run. It does no I/O."""

from toolcell_runtime.policy.config import PolicyConfig
from toolcell_runtime.policy.policy import Policy

__all__ = ["Policy", "PolicyConfig"]
