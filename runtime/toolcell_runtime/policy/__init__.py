"""Decides who a request is from and whether their call may run. It does no I/O."""

from toolcell_runtime.policy.config import PolicyConfig

__all__ = ["PolicyConfig"]
